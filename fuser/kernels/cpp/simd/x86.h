// The vector operations in AVX2, FMA and F16C. With FUSER_DPBUSD defined, dot products use that VNNI
// intrinsic.
#pragma once

#include <immintrin.h>

#define FUSER_LANES 8
#ifndef FUSER_DPBUSD
#define FUSER_SHORT_DOTS
#endif
#include "simd/vector.h"

namespace fuser {
namespace {

// Of 16 registers, a row's sums take two.
constexpr int kPanelTiles = 1;
constexpr int kExactStreamRows = 4;
constexpr int kExactPanelRows = 6;
constexpr int kIntegerStreamRows = 4;
constexpr int kIntegerPanelRows = 6;
constexpr int kRegisters = 16;
constexpr int kQueryVectors = 3;
constexpr int kByteRows = 4;

FUSER_INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
FUSER_INLINE Words splat_word(uint32_t x) { return Words(_mm256_set1_epi32(int32_t(x))); }
FUSER_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// Left to itself, GCC reorders the long chains of a register tile and then spills them.
template <class Vector>
FUSER_INLINE void pin(Vector& x) {
  __asm__ volatile("" : "+x"(x));
}

FUSER_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

FUSER_INLINE Floats load_halves(const uint8_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

FUSER_INLINE void store_halves(uint8_t* to, Floats x) {
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

FUSER_INLINE Words load_shorts(const uint8_t* from) {
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}

FUSER_INLINE Ints load_bytes(const uint8_t* from) {
  return Ints(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i_u*>(from))));
}

FUSER_INLINE __m128i low_lanes(Ints x) { return _mm256_castsi256_si128(__m256i(x)); }
FUSER_INLINE __m128i high_lanes(Ints x) { return _mm256_extracti128_si256(__m256i(x), 1); }

FUSER_INLINE int32_t max_lane(Ints x) {
  __m128i most = _mm_max_epi32(low_lanes(x), high_lanes(x));
  most = _mm_max_epi32(most, _mm_shuffle_epi32(most, 0x4E));
  return _mm_cvtsi128_si32(_mm_max_epi32(most, _mm_shuffle_epi32(most, 0xB1)));
}

FUSER_INLINE float sum_lanes(Floats x) {
  __m128 sum = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  sum += _mm_movehl_ps(sum, sum);
  return _mm_cvtss_f32(sum + _mm_movehdup_ps(sum));
}

FUSER_INLINE Bytes16 narrow(const Ints* values, Bytes16 order) {
  const __m128i first = _mm_packs_epi32(low_lanes(values[0]), high_lanes(values[0]));
  const __m128i second = _mm_packs_epi32(low_lanes(values[1]), high_lanes(values[1]));
  return Bytes16(_mm_shuffle_epi8(_mm_packs_epi16(first, second), __m128i(order)));
}

FUSER_INLINE Words shuffle_bytes(Words x, Words order) {
  return Words(_mm256_shuffle_epi8(__m256i(x), __m256i(order)));
}

FUSER_INLINE Words zip_bytes(Words a, Words b, int half) {
  return Words(half ? _mm256_unpackhi_epi8(__m256i(a), __m256i(b))
                    : _mm256_unpacklo_epi8(__m256i(a), __m256i(b)));
}

FUSER_INLINE Words zip_shorts(Words a, Words b, int half) {
  return Words(half ? _mm256_unpackhi_epi16(__m256i(a), __m256i(b))
                    : _mm256_unpacklo_epi16(__m256i(a), __m256i(b)));
}

struct ByteTable {
  Words bytes;

  ByteTable() = default;
  FUSER_INLINE explicit ByteTable(const uint8_t* from)
      : bytes(Words(_mm256_broadcastsi128_si256(load<__m128i>(from)))) {}
  FUSER_INLINE Words look_up(Words codes) const { return shuffle_bytes(bytes, codes); }
};

FUSER_INLINE Ints dot_shorts(Ints sums, Words a, Words b) {
  return sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

#ifdef FUSER_DPBUSD

constexpr bool kWideSmallDots = true;
constexpr int kByteBias = 0;

FUSER_INLINE Ints dot_bytes(Ints sums, Words codes, Words values) {
  return Ints(FUSER_DPBUSD(__m256i(sums), __m256i(codes), __m256i(values)));
}

FUSER_INLINE Ints dot_small(Ints sums, Words codes, Words values) { return dot_bytes(sums, codes, values); }
FUSER_INLINE Ints widen(Ints sums, int16_t factor) { return sums * factor; }

#else

constexpr bool kWideSmallDots = false;
constexpr int kByteBias = 128;

// The sums are pairs of int16, which hold 8 x 2 x 15 x 127.
FUSER_INLINE Ints dot_small(Ints pairs, Words codes, Words values) {
  return Ints(_mm256_add_epi16(__m256i(pairs), _mm256_maddubs_epi16(__m256i(codes), __m256i(values))));
}

FUSER_INLINE Ints widen(Ints pairs, int16_t factor) {
  return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(factor)));
}

// 2 x 255 x 127 would saturate. Centred, with its sign moved to the value, a code is at most 128.
FUSER_INLINE Ints dot_bytes(Ints sums, Words codes, Words values) {
  const __m256i centred = __m256i(codes ^ 0x80808080);
  const __m256i flipped = _mm256_sign_epi8(__m256i(values), centred);
  return sums + widen(Ints(_mm256_maddubs_epi16(_mm256_abs_epi8(centred), flipped)), 1);
}

#endif

}  // namespace
}  // namespace fuser

#include "simd/byte_planes.h"
