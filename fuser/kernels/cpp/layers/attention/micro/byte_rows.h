// The rows of an int8 cache, as kernel.h describes them.
#pragma once

#include "simd/arrays.h"
#include "simd/lanes.h"
#include "simd/math.h"

namespace fuser {
namespace {

// In the last bits of its sum with this, a float has the nearest integer.
constexpr float kToInteger = 0x1.8p23f;
constexpr float kLeastScale = 0x1p-100f;

FUSER_INLINE float as_float(uint32_t bits) { return load<float>(&bits); }

// The largest magnitude, or infinity if there is a NaN. `size` is a multiple of kLanes.
FUSER_INLINE float peak_of(const float* x, int64_t size) {
  // As integers, NaN sorts above Inf, and Inf above the rest.
  Ints most{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Ints bits = Ints(magnitude(load<Floats>(x + i)));
    most = bits > most ? bits : most;
  }
  return as_float(lesser(max_lane(most), 0x7F800000));
}

template <int Distance>
struct Partner {
  static constexpr int source(int lane) { return lane ^ Distance; }
};

template <int Distance = 1>
FUSER_INLINE Floats spread_in_lanes(Floats x, int64_t block) {
  if constexpr (Distance < kLanes) {
    if (Distance >= block) return x;
    const Floats signs = (lane_numbers() & Distance) != 0 ? splat(-1) : splat(1);
    return spread_in_lanes<2 * Distance>(fma(x, signs, shuffle<Partner<Distance>>(x, x, AllLanes{})), block);
  }
  return x;
}

inline void spread(float* x, int64_t size) {
  const int64_t block = size & -size;
  const float factor = 1 / __builtin_sqrtf(float(block));
  for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA {
    put(into(x), i, spread_in_lanes(get(floats(x), i, n) * factor, block), n);
  });
  for (int64_t distance = kLanes; distance < block; distance *= 2) {
    for (int64_t i = 0; i < size; i += kLanes) {
      if (i & distance) continue;
      const Floats a = load<Floats>(x + i), b = load<Floats>(x + i + distance);
      store(x + i, a + b), store(x + i + distance, a - b);
    }
  }
}

inline void write_byte_row(float* x, int64_t size, uint8_t* row) {
  using Codes = uint8_t __attribute__((vector_size(kLanes)));
  const int64_t padded = (size + kLanes - 1) / kLanes * kLanes;
  spread(x, size);
  for (int64_t i = size; i < padded; ++i) x[i] = 0;
  const float least = greater(peak_of(x, padded) / 127, kLeastScale);
  const uint16_t bits = uint16_t((load<uint32_t>(&least) + 0xFFFF) >> 16);
  const float scale = as_float(uint32_t(bits) << 16);
  for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA {
    const Floats ratios = scale < kInfinity ? load<Floats>(x + i) / scale : Floats{};
    const Codes codes = __builtin_convertvector(Words(ratios + kToInteger), Codes);
    __builtin_memcpy(row + i, &codes, n);
  });
  store(row + size, bits);
}

FUSER_INLINE float scale_of(const uint8_t* row, int64_t size) {
  return as_float(uint32_t(load<uint16_t>(row + size)) << 16);
}

// One position of any type, as floats. That of an int8 cache stays spread.
FUSER_INLINE void read_row(const Positions& positions, int64_t key, float* y) {
  const Reals row = from(positions.rows, key * positions.stride);
  if (row.type != ElementType::kInt8) return convert(row, into(y), positions.size);
  const uint8_t* codes = address_of(row, 0);
  const float scale = scale_of(codes, positions.size);
  int64_t i = 0;
  for (; i + kLanes <= positions.size; i += kLanes)
    store(y + i, to_floats((load_bytes(codes + i) ^ 0x80) - 0x80) * scale);
  for (; i < positions.size; ++i) y[i] = int8_t(codes[i]) * scale;
}

}  // namespace
}  // namespace fuser
