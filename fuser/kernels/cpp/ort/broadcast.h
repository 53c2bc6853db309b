// Inputs that broadcast: rotary tables and masks.
#pragma once

#include "ort/tensor.h"
#include "rotary/kernel.h"

namespace fuser::ort {

// The size of an axis on which two meet. Whether both fit it is the caller's to check.
inline int64_t broadcast_size(int64_t a, int64_t b) { return a == 1 ? b : a; }

// How far `tensor` advances for a step along each axis of `target` but the last: 0 where it broadcasts.
// Refuses a tensor that would enlarge `target`. The last axis is the caller's to check.
inline Shape broadcast_strides(const Tensor& tensor, const Shape& target) {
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

inline int64_t even_width(const char* name, int64_t width) {
  if (width % 2) throw Error(name + (" must be even, got " + std::to_string(width)));
  return width;
}

// Checks the tables of `rotary` for rows of `size` features, and gives it back with `per_feature` set.
inline Rotary with_tables(Rotary rotary, const Tensor& cos, const Tensor& sin, int64_t size) {
  in_range("the rotary width", rotary.width, 2, size);
  if (cos.shape.rank == 0 || (cos.shape.last() != rotary.width && cos.shape.last() != rotary.width / 2)) {
    cos.refuse(std::to_string(rotary.width / 2) + " or " + std::to_string(rotary.width) +
               " in its last axis");
  }
  if (sin.shape.rank != cos.shape.rank || sin.shape.last() != cos.shape.last() || sin.type != cos.type)
    sin.refuse("of the type, the rank and the last axis of cos");
  rotary.per_feature = cos.shape.last() == rotary.width;
  return rotary;
}

}  // namespace fuser::ort
