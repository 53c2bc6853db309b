#include "ort/tensor.h"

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

Reals Tensor::reals() const {
  if (type != kFloat && type != kFloat16) throw Error(name + std::string(" must be float32 or float16"));
  return {data, type == kFloat16};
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

}  // namespace fuser::ort
