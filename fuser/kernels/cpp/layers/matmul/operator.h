// What the operators on a tiled weight share.
#pragma once

#include "layers/matmul/gemm.h"
#include "ort/definition.h"

namespace fuser::ort {

// The attributes that describe the weight.
struct TiledWeight {
  Layout layout;
  std::vector<int64_t> widths;     // N: the columns of each member
  int64_t columns = 0, tiles = 0;  // of all members together

  explicit TiledWeight(const Attributes& attributes);

  // The bytes of `weight`, which must be as many as the attributes say.
  const uint8_t* bytes(const Tensor& weight) const;
  // Refuses a node that has not one output for each member.
  void expect_outputs(size_t outputs) const;
};

// Indices as Gather takes them: int32 or int64, and counted from the end if negative.
class Indices {
 public:
  // If `strict`, refuses the tensor unless each of its values names one of `limit` things.
  Indices(const Tensor& tensor, int64_t limit, bool strict = true)
      : bytes_(static_cast<const uint8_t*>(tensor.data)), wide_(tensor.type == kInt64), limit_(limit) {
    if (!wide_ && tensor.type != kInt32) throw Error("indices must be int32 or int64");
    for (int64_t i = 0, count = tensor.shape.count(); strict && i < count; ++i)
      in_range("an index", stored(i), -limit, limit - 1);
  }

  bool names_one(int64_t i) const { return -limit_ <= stored(i) && stored(i) < limit_; }

  // From 0. It stays in range even if the caller's buffer changes during the run.
  int64_t operator[](int64_t i) const { return (stored(i) % limit_ + limit_) % limit_; }

 private:
  int64_t stored(int64_t i) const {
    return wide_ ? load<int64_t>(bytes_ + 8 * i) : load<int32_t>(bytes_ + 4 * i);
  }

  const uint8_t* bytes_;
  bool wide_;
  int64_t limit_;
};

// A node with weights of several layouts has the attributes of each under a prefix.
Layout layout_of(const Attributes& attributes, const std::string& prefix = "");

inline Accuracy accuracy_of(const Attributes& attributes, const std::string& prefix = "") {
  return Accuracy(attributes.choice((prefix + "accuracy").c_str(), {"exact", "int16", "int8"}));
}

inline Activation activation_of(const Attributes& attributes) {
  if (!attributes.has("function")) return {};
  return {Nonlinearity(attributes.choice("function", {"silu", "gelu", "gelu_tanh", "relu", "relu2", "none"})),
          attributes.real("alpha", 1),
          attributes.has("code_norm") && accuracy_of(attributes) == Accuracy::kInt8};
}

// Each of these is a file operator_*.cpp.
Definitions conv_operators();
Definitions gather_operators();
Definitions stack_operators();

}  // namespace fuser::ort
