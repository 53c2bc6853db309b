// The checks of a rotary's attributes and tables, which attention makes too.
#pragma once

#include "layers/rotary/rotary.h"
#include "ort/definition.h"

namespace fuser::ort {

// From the attribute `interleaved`, and that of the width, which has this name. Without it, the width is 0.
inline Pairing rotary_of(const Attributes& attributes, const char* name) {
  const int64_t width =
      attributes.has(name) ? in_range(name, attributes.integer(name), -kMaxDimension, kMaxDimension) : 0;
  if (width % 2) throw Error(name + (" must be even, got " + std::to_string(width)));
  const int64_t pairs = attributes.up_to("interleaved", 3);
  if (pairs == 3 && width % 4) throw Error(name + (" must be a multiple of 4, got " + std::to_string(width)));
  return {{width < 0 ? -width : width, width < 0, pairs == 1 || pairs == 2, pairs == 1, false}, pairs == 3};
}

// Checks the tables of `rotary` for rows of `size` features, and gives it back with `per_feature` set.
inline Pairing with_tables(Pairing rotary, const Tensor& cos, const Tensor& sin, int64_t size) {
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
