// One run of a node: its inputs, its outputs and the session's threads.
#pragma once

#include <optional>

#include "core/parallel.h"
#include "ort/tensor.h"

namespace fuser::ort {

// An input or output of an operator. onnxruntime refuses a node whose types differ, unless they are kAnyType.
struct Parameter {
  const char* name;
  ElementType type;
  Presence presence = kRequired;
};

class Call {
 public:
  Call(KernelContext* context, const Parameter* inputs);

  Tensor input(size_t index) const;
  std::optional<Tensor> optional_input(size_t index) const;
  // An optional input of float32 or float16, which must have the shape `wanted` if it is there.
  Reals optional_reals(size_t index, const Shape& wanted) const;

  const Value* output(size_t index, const Shape& shape) const;
  // Null if the node leaves this output out.
  const Value* optional_output(size_t index, const Shape& shape) const;
  Results results(size_t index, const Shape& shape, ElementType type) const;

  Executor executor() const;

 private:
  KernelContext* context_;
  const Parameter* inputs_;
  size_t input_count_ = 0;
};

}  // namespace fuser::ort
