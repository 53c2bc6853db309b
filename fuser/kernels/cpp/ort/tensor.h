// A tensor of onnxruntime's, with checks that name it in their errors.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string>

#include "core/reals.h"
#include "ort/api.h"

namespace fuser::ort {

struct Shape {
  static constexpr size_t kMaxRank = 64;
  size_t rank = 0;
  std::array<int64_t, kMaxRank + 1> dims;  // a Gather's result has one more axis than its indices

  Shape() {}
  Shape(std::initializer_list<int64_t> sizes);

  bool operator==(const Shape& other) const;
  bool operator!=(const Shape& other) const { return !(*this == other); }
  int64_t operator[](size_t axis) const { return dims[axis]; }
  int64_t last() const { return dims[rank - 1]; }

  // The product of the first `axes` dimensions.
  int64_t count(size_t axes) const;
  int64_t count() const { return count(rank); }
  // The product of all dimensions but the last.
  int64_t rows() const { return count(rank - 1); }
  std::string text() const;
};

struct Tensor {
  const char* name;
  ElementType type;
  Shape shape;
  void* data;

  [[noreturn]] void refuse(const std::string& wanted) const;
  // The values of a tensor of float32 or float16.
  Reals reals() const;
  // The same, of a tensor that must have the shape `wanted`.
  Reals reals(const Shape& wanted) const;
};

Tensor describe(const Value* value, const char* name);
void* data_of(const Value* value);

}  // namespace fuser::ort
