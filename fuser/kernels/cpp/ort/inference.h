// Shape inference. It declines where it cannot be sure: creating or running the kernel reports what is wrong.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ort/api.h"

namespace fuser::ort {

// A negative size is unknown, and may then have a name.
struct Dimension {
  int64_t size = -1;
  std::string name = {};
};

struct Inferred {
  OnnxType type;
  std::vector<Dimension> dims;
};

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
