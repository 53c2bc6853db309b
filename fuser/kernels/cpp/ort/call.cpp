#include "ort/call.h"

namespace fuser::ort {

using std::to_string;

Shape::Shape(std::initializer_list<int64_t> sizes) : rank(sizes.size()) {
  std::copy(sizes.begin(), sizes.end(), dims.begin());
}

bool Shape::operator==(const Shape& other) const {
  return std::equal(dims.begin(), dims.begin() + rank, other.dims.begin(), other.dims.begin() + other.rank);
}

int64_t Shape::count(size_t axes) const {
  int64_t product = 1;
  for (size_t axis = 0; axis < axes; ++axis) {
    if (__builtin_mul_overflow(product, dims[axis], &product))
      throw Error("shape " + text() + " is too large");
  }
  return product;
}

std::string Shape::text() const {
  std::string text;
  for (size_t axis = 0; axis < rank; ++axis) text += (axis ? ", " : "") + to_string(dims[axis]);
  return "[" + text + "]";
}

void Tensor::refuse(const std::string& wanted) const {
  throw Error(name + (" must be " + wanted) + ", got shape " + shape.text());
}

Results Tensor::array() const {
  if (type != kFloat && type != kFloat16) throw Error(name + std::string(" must be float32 or float16"));
  return {data, type == kFloat16 ? ElementType::kFloat16 : ElementType::kFloat32};
}

Reals Tensor::reals(const Shape& wanted) const {
  if (shape != wanted) refuse(wanted.text());
  return reals();
}

void* data_of(const Value* value) {
  void* data = nullptr;
  check(GetTensorMutableData(value, &data));
  return data;
}

Tensor describe(const Value* value, const char* name) {
  TypeAndShape* raw = nullptr;
  check(GetTensorTypeAndShape(value, &raw));
  const OwnedTypeAndShape info(raw);
  Tensor tensor;
  tensor.name = name;
  check(GetTensorElementType(raw, &tensor.type));
  check(GetDimensionsCount(raw, &tensor.shape.rank));
  in_range("a tensor's rank", int64_t(tensor.shape.rank), 0, Shape::kMaxRank);
  check(GetDimensions(raw, tensor.shape.dims.data(), tensor.shape.rank));
  tensor.data = data_of(value);
  return tensor;
}

Shape broadcast_strides(const Tensor& tensor, const Shape& target) {
  const Shape& shape = tensor.shape;
  const auto refuse = [&] { tensor.refuse("able to broadcast to " + target.text()); };
  if (shape.rank == 0 || shape.rank > target.rank) refuse();
  Shape strides;
  strides.rank = target.rank - 1;
  int64_t stride = shape.count() ? shape.last() : 0;
  for (size_t back = 2; back <= target.rank; ++back) {
    const int64_t size = back <= shape.rank ? shape[shape.rank - back] : 1;
    if (size != 1 && size != target[target.rank - back]) refuse();
    strides.dims[target.rank - back] = size == 1 ? 0 : stride;
    stride *= size;
  }
  return strides;
}

Call::Call(KernelContext* context, const Parameter* inputs) : context_(context), inputs_(inputs) {
  check(KernelContext_GetInputCount(context, &input_count_));
}

std::optional<Tensor> Call::optional_input(size_t index) const {
  if (index < kRemembered && is_described_[index]) return described_[index];
  const Value* value = nullptr;
  if (index < input_count_) check(KernelContext_GetInput(context_, index, &value));
  if (!value) return std::nullopt;
  const Parameter& declared = inputs_[index];
  const Tensor tensor = describe(value, declared.name);
  if (declared.type != kAnyType && tensor.type != declared.type) {
    throw Error(declared.name + std::string(" has the wrong element type"));
  }
  if (index < kRemembered) described_[index] = tensor, is_described_[index] = true;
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
  return {data_of(output(index, shape)), type};
}

Executor Call::executor() const {
  const auto run = [](void* context, void (*task)(void*, size_t), void* data, size_t count) {
    check(KernelContext_ParallelFor(static_cast<KernelContext*>(context), task, count, 0, data));
  };
  return {run, context_};
}

}  // namespace fuser::ort
