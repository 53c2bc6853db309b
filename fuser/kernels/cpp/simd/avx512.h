// The vector operations in AVX-512 with VNNI. One vector spans a tile.
#pragma once

// GCC 12 mistakes the deliberately undefined operands inside these intrinsics for uninitialized ones.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>

#define FUSER_LANES 16
#define FUSER_MASKED_MEMORY
#include "simd/vector.h"

namespace fuser {
namespace {

// Of 32 registers, a row's sums take one for each tile. A panel is two tiles wide, so that each number that
// is loaded serves two multiplications.
constexpr int kPanelTiles = 2;
constexpr int kExactStreamRows = 8;
constexpr int kExactPanelRows = 12;
constexpr int kIntegerStreamRows = 8;
constexpr int kIntegerPanelRows = 6;
constexpr int kRegisters = 32;
constexpr int kQueryVectors = 4;
constexpr int kByteRows = 6;
constexpr bool kWideSmallDots = true;
constexpr int kByteBias = 0;

FUSER_INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
FUSER_INLINE Words splat_word(uint32_t x) { return Words(_mm512_set1_epi32(int32_t(x))); }
FUSER_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

template <class Vector>
FUSER_INLINE void pin(Vector& x) {
  __asm__ volatile("" : "+v"(x));
}

FUSER_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

FUSER_INLINE Floats load_halves(const uint8_t* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
FUSER_INLINE __m256i to_halves(Floats x) { return _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
FUSER_INLINE void store_halves(uint8_t* to, Floats x) { store(to, to_halves(x)); }
FUSER_INLINE Words load_shorts(const uint8_t* from) {
  return Words(_mm512_cvtepu16_epi32(load<__m256i>(from)));
}
FUSER_INLINE Ints load_bytes(const uint8_t* from) { return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from))); }

FUSER_INLINE Floats load_some(Reals array, int count) {
  const auto mask = __mmask16((1u << count) - 1);
  return array.type == ElementType::kFloat16 ? _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(mask, array.data))
                                             : _mm512_maskz_loadu_ps(mask, array.data);
}

FUSER_INLINE void store_some(Results array, Floats x, int count) {
  const auto mask = __mmask16((1u << count) - 1);
  array.type == ElementType::kFloat16 ? _mm256_mask_storeu_epi16(array.data, mask, to_halves(x))
                                      : _mm512_mask_storeu_ps(array.data, mask, x);
}

FUSER_INLINE int32_t max_lane(Ints x) { return _mm512_reduce_max_epi32(__m512i(x)); }
FUSER_INLINE float sum_lanes(Floats x) { return _mm512_reduce_add_ps(x); }

FUSER_INLINE Bytes16 narrow(const Ints* values, Bytes16 order) {
  return Bytes16(_mm_shuffle_epi8(_mm512_cvtepi32_epi8(__m512i(values[0])), __m128i(order)));
}

// GCC copies the sums to another register and back around the intrinsic. Without it, Clang loads the operands
// as floats, which AMD's processors are slow to hand to an integer instruction.
FUSER_INLINE Ints dot_bytes(Ints sums, Words codes, Words values) {
#ifdef __clang__
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(values)));
#else
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(values));
  return sums;
#endif
}

FUSER_INLINE Ints dot_shorts(Ints sums, Words a, Words b) {
  return sums + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

FUSER_INLINE Ints dot_small(Ints sums, Words codes, Words values) { return dot_bytes(sums, codes, values); }
FUSER_INLINE Ints widen(Ints sums, int16_t factor) { return sums * factor; }

class ByteTable {
 public:
  FUSER_INLINE explicit ByteTable(const uint8_t* from)
      : bytes_(_mm512_broadcast_i32x4(load<__m128i>(from))) {}
  FUSER_INLINE Words look_up(Words codes) const { return Words(_mm512_shuffle_epi8(bytes_, __m512i(codes))); }

 private:
  __m512i bytes_;
};

// The table is one vector, and a permutation reads only the lowest four bits of each lane.
class LevelTable {
 public:
  static constexpr bool kInPairs = false;

  FUSER_INLINE explicit LevelTable(const float* levels) : levels_(load<Floats>(levels)) {}

  template <class Take>
  FUSER_INLINE void expand(const uint8_t* words, Take take) const {
    const Words word = load<Words>(words);
    FUSER_UNROLL
    for (int i = 0; i < 8; ++i) take(i, Floats(_mm512_permutexvar_ps(__m512i(word >> 4 * i), levels_)));
  }

 private:
  Floats levels_;
};

}  // namespace
}  // namespace fuser
