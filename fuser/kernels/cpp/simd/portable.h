// The vector operations in the compiler's generic vectors alone: any processor runs them.
#pragma once

#define FUSER_LANES 4
#define FUSER_SLOW_TABLES
#include "simd/vector.h"

namespace fuser {
namespace {

constexpr int kPanelTiles = 1;
constexpr int kExactStreamRows = 2;
constexpr int kExactPanelRows = 2;
constexpr int kIntegerStreamRows = 2;
constexpr int kIntegerPanelRows = 2;
constexpr int kRegisters = 16;
constexpr int kQueryVectors = 2;
constexpr int kByteRows = 2;
constexpr bool kWideSmallDots = false;
constexpr int kByteBias = 128;

// Copies of a loop over lanes in every kernel would be much of the time that a build takes.
#define FUSER_OUT_OF_LINE inline __attribute__((noinline))

using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(kVectorBytes)));

FUSER_INLINE Floats splat(float x) { return Floats{x, x, x, x}; }
FUSER_INLINE Words splat_word(uint32_t x) { return Words{x, x, x, x}; }
FUSER_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
FUSER_INLINE void accumulate(Floats& sum, Floats a, Floats b) { sum += a * b; }

template <class Vector>
FUSER_INLINE void pin(Vector&) {}

FUSER_OUT_OF_LINE Floats load_halves(const uint8_t* from) {
  Floats x{};
  for (int i = 0; i < kLanes; ++i) x[i] = from_half(load<uint16_t>(from + 2 * i));
  return x;
}

FUSER_OUT_OF_LINE void store_halves(uint8_t* to, Floats x) {
  for (int i = 0; i < kLanes; ++i) store(to + 2 * i, to_half(x[i]));
}

FUSER_INLINE Words load_shorts(const uint8_t* from) {
  return Words{load<uint16_t>(from), load<uint16_t>(from + 2), load<uint16_t>(from + 4),
               load<uint16_t>(from + 6)};
}

FUSER_INLINE Ints load_bytes(const uint8_t* from) { return Ints{from[0], from[1], from[2], from[3]}; }

FUSER_INLINE int32_t max_lane(Ints x) {
  const int32_t left = x[0] > x[1] ? x[0] : x[1], right = x[2] > x[3] ? x[2] : x[3];
  return left > right ? left : right;
}

FUSER_INLINE float sum_lanes(Floats x) { return (x[0] + x[1]) + (x[2] + x[3]); }

FUSER_OUT_OF_LINE Bytes16 narrow(const Ints* values, Bytes16 order) {
  Bytes16 bytes{};
  for (int i = 0; i < 16; ++i) bytes[i] = uint8_t(values[order[i] / kLanes][order[i] % kLanes]);
  return bytes;
}

FUSER_INLINE Shorts even_bytes(Words x) { return Shorts(UnsignedShorts(x) << 8) >> 8; }
FUSER_INLINE Shorts odd_bytes(Words x) { return Shorts(x) >> 8; }

FUSER_INLINE Ints widen(Ints pairs, int16_t factor) {
  return ((Ints(Words(pairs) << 16) >> 16) + (pairs >> 16)) * factor;
}

FUSER_INLINE Ints dot_shorts(Ints sums, Words a, Words b) {
  return sums + (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
}

FUSER_INLINE Ints dot_small(Ints pairs, Words codes, Words values) {
  const Shorts even = Shorts(codes) & 0xFF;
  return Ints(Shorts(pairs) + even * even_bytes(values) + odd_bytes(codes) * odd_bytes(values));
}

FUSER_INLINE Ints dot_bytes(Ints sums, Words codes, Words values) {
  const Words centred = codes ^ 0x80808080;
  const Shorts pairs = even_bytes(centred) * even_bytes(values) + odd_bytes(centred) * odd_bytes(values);
  return sums + widen(Ints(pairs), 1);
}

}  // namespace
}  // namespace fuser

#include "simd/memory_tables.h"
