// A node before it runs: its attributes, and the shapes that it declares.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "ort/api.h"

namespace fuser::ort {

// Checked access to a node's attributes. One of the wrong type is an error, even where it has a default.
class Attributes {
 public:
  explicit Attributes(const KernelInfo* info) : info_(info) {}

  bool has(const char* name) const;
  int64_t integer(const char* name) const;
  float real(const char* name) const;
  std::vector<int64_t> integers(const char* name) const;
  std::vector<float> reals(const char* name) const;
  // The position in `choices` of a string attribute's value.
  int choice(const char* name, std::initializer_list<const char*> choices) const;

  float real(const char* name, float otherwise) const { return has(name) ? real(name) : otherwise; }
  // An integer from 0 to `most`, which is 0 when it is left out.
  int64_t up_to(const char* name, int64_t most) const {
    return has(name) ? in_range(name, integer(name), 0, most) : 0;
  }
  bool flag(const char* name) const { return up_to(name, 1) == 1; }

  size_t output_count() const;
  std::string node_name() const;

 private:
  const KernelInfo* info_;
};

// A negative size is unknown, and may then have a name.
struct Dimension {
  int64_t size = -1;
  std::string name = {};
};

struct Inferred {
  OnnxType type;
  std::vector<Dimension> dims;
};

// Shape inference. It declines where it cannot be sure: creating or running the kernel reports what is wrong.
class Inference {
 public:
  explicit Inference(InferContext* context) : context_(context) {}

  // Empty if the attribute is absent or of another type.
  std::vector<int64_t> integers(const char* name) const { return attribute(name, kIntsAttribute); }
  // 0 if the attribute is absent, of another type, or too large or small for a dimension.
  int64_t integer(const char* name) const;

  bool has_input(size_t index) const { return declared(index); }
  // Nothing if the input is absent, a scalar or of unknown rank: onnxruntime shows the last two alike.
  std::optional<Inferred> input(size_t index) const;
  // Does nothing if the node lacks this output, or if onnxruntime is too old to tell.
  void declare(size_t output, Inferred value) const;

 private:
  std::vector<int64_t> attribute(const char* name, AttributeType type) const;
  const TypeAndShape* declared(size_t input) const;

  InferContext* context_;
};

}  // namespace fuser::ort
