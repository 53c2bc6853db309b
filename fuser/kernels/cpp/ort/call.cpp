#include "ort/call.h"

namespace fuser::ort {

Call::Call(KernelContext* context, const Parameter* inputs) : context_(context), inputs_(inputs) {
  check(KernelContext_GetInputCount(context, &input_count_));
}

std::optional<Tensor> Call::optional_input(size_t index) const {
  const Value* value = nullptr;
  if (index < input_count_) check(KernelContext_GetInput(context_, index, &value));
  if (!value) return std::nullopt;
  const Parameter& declared = inputs_[index];
  const Tensor tensor = describe(value, declared.name);
  if (declared.type != kAnyType && tensor.type != declared.type) {
    throw Error(declared.name + std::string(" has the wrong element type"));
  }
  return tensor;
}

Tensor Call::input(size_t index) const {
  if (const auto tensor = optional_input(index)) return *tensor;
  throw Error(inputs_[index].name + std::string(" is missing"));
}

Reals Call::optional_reals(size_t index, const Shape& wanted) const {
  const std::optional<Tensor> tensor = optional_input(index);
  return tensor ? tensor->reals(wanted) : Reals{};
}

const Value* Call::optional_output(size_t index, const Shape& shape) const {
  size_t count = 0;
  Value* value = nullptr;
  check(KernelContext_GetOutputCount(context_, &count));
  if (index < count) check(KernelContext_GetOutput(context_, index, shape.dims.data(), shape.rank, &value));
  return value;
}

const Value* Call::output(size_t index, const Shape& shape) const {
  if (const Value* value = optional_output(index, shape)) return value;
  throw Error("output " + std::to_string(index) + " has no name");
}

Results Call::results(size_t index, const Shape& shape, ElementType type) const {
  return {data_of(output(index, shape)), type == kFloat16};
}

Executor Call::executor() const {
  const auto run = [](void* context, void (*task)(void*, size_t), void* data, size_t count) {
    check(KernelContext_ParallelFor(static_cast<KernelContext*>(context), task, count, 0, data));
  };
  return {run, context_};
}

}  // namespace fuser::ort
