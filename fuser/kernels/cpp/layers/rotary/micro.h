// The kernel of kernel.h.
#pragma once

#include "simd/arrays.h"
#include "simd/lanes.h"

namespace fuser {
namespace {

// The two features of `count` pairs, from the pair `index` on.
FUSER_INLINE Pair get_pairs(const Rotary& rotary, bool neighbours, Reals array, int64_t index, int count) {
  if (!neighbours) return {get(array, index, count), get(array, index + rotary.width / 2, count)};
  if (2 * count <= kLanes) return unzip(get(array, 2 * index, 2 * count), Floats{});
  return unzip(get(array, 2 * index), get(array, 2 * index + kLanes, 2 * count - kLanes));
}

FUSER_INLINE void put_pairs(const Rotary& rotary, Results array, int64_t index, Pair pairs, int count) {
  if (!rotary.writes_neighbours) {
    put(array, index, pairs.first, count);
    put(array, index + rotary.width / 2, pairs.second, count);
    return;
  }
  const Pair mixed = zip(pairs.first, pairs.second);
  put(array, 2 * index, mixed.first, lesser(2 * count, kLanes));
  if (2 * count > kLanes) put(array, 2 * index + kLanes, mixed.second, 2 * count - kLanes);
}

FUSER_INLINE Pair get_table(const Rotary& rotary, Reals table, int64_t index, int count) {
  if (rotary.per_feature) return get_pairs(rotary, rotary.writes_neighbours, table, index, count);
  const Floats shared = get(table, index, count);
  return {shared, shared};
}

inline void rotate(const Rotary& given, Reals x, Reals cos, Reals sin, Results y, int64_t size) {
  const Rotary rotary = given;
  const int64_t rest = size - rotary.width, passed = rotary.at_end ? 0 : rotary.width;
  convert(from(x, passed), from(y, passed), rest);
  if (rotary.at_end) x = from(x, rest), y = from(y, rest);
  for_vectors(rotary.width / 2, [&](int64_t i, int n) FUSER_LAMBDA {
    const Pair v = get_pairs(rotary, rotary.reads_neighbours, x, i, n), c = get_table(rotary, cos, i, n),
               s = get_table(rotary, sin, i, n);
    put_pairs(rotary, y, i,
              {v.first * c.first - v.second * s.first, v.second * c.second + v.first * s.second}, n);
  });
}

inline RotaryKernels rotary_kernels() { return {rotate}; }

}  // namespace
}  // namespace fuser
