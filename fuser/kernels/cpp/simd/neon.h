// The vector operations in AArch64 NEON with the dot product extension.
#pragma once

#include <arm_neon.h>

#define FUSER_LANES 4
#include "simd/vector.h"

namespace fuser {
namespace {

// Of 32 registers, a row's sums take four.
constexpr int kPanelTiles = 1;
constexpr int kExactStreamRows = 4;
constexpr int kExactPanelRows = 6;
constexpr int kIntegerStreamRows = 4;
constexpr int kIntegerPanelRows = 6;
constexpr int kRegisters = 32;
constexpr int kQueryVectors = 4;
constexpr int kByteRows = 4;
constexpr bool kWideSmallDots = true;
constexpr int kByteBias = 128;  // sdot multiplies signed by signed

FUSER_INLINE Floats splat(float x) { return Floats(vdupq_n_f32(x)); }
FUSER_INLINE Words splat_word(uint32_t x) { return Words(vdupq_n_u32(x)); }

FUSER_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

template <class Vector>
FUSER_INLINE void pin(Vector& x) {
  __asm__ volatile("" : "+w"(x));
}

FUSER_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
  sum = fma(a, b, sum);
  __asm__ volatile("" : "+w"(sum));
}

FUSER_INLINE Floats load_halves(const uint8_t* from) {
  return Floats(vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))));
}

FUSER_INLINE void store_halves(uint8_t* to, Floats x) {
  vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(float32x4_t(x))));
}

FUSER_INLINE Words load_shorts(const uint8_t* from) {
  return Words(vmovl_u16(vreinterpret_u16_u8(vld1_u8(from))));
}

FUSER_INLINE Ints load_bytes(const uint8_t* from) {
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
}

FUSER_INLINE int32_t max_lane(Ints x) { return vmaxvq_s32(int32x4_t(x)); }
FUSER_INLINE float sum_lanes(Floats x) { return vaddvq_f32(float32x4_t(x)); }

FUSER_INLINE Bytes16 narrow(const Ints* values, Bytes16 order) {
  const uint8x16x4_t table{
      {uint8x16_t(values[0]), uint8x16_t(values[1]), uint8x16_t(values[2]), uint8x16_t(values[3])}};
  return Bytes16(vqtbl4q_u8(table, uint8x16_t(order * 4)));
}

FUSER_INLINE Ints dot_small(Ints sums, Words codes, Words values) {
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(codes), int8x16_t(values)));
}

FUSER_INLINE Ints dot_bytes(Ints sums, Words codes, Words values) {
  return dot_small(sums, codes ^ 0x80808080, values);
}

FUSER_INLINE Ints dot_shorts(Ints sums, Words a, Words b) {
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return sums + Ints(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}

FUSER_INLINE Ints widen(Ints sums, int16_t factor) { return sums * factor; }

FUSER_INLINE Words shuffle_bytes(Words x, Words order) {
  return Words(vqtbl1q_u8(uint8x16_t(x), uint8x16_t(order)));
}

FUSER_INLINE Words zip_bytes(Words a, Words b, int half) {
  return Words(half ? vzip2q_u8(uint8x16_t(a), uint8x16_t(b)) : vzip1q_u8(uint8x16_t(a), uint8x16_t(b)));
}

FUSER_INLINE Words zip_shorts(Words a, Words b, int half) {
  return Words(half ? vzip2q_u16(uint16x8_t(a), uint16x8_t(b)) : vzip1q_u16(uint16x8_t(a), uint16x8_t(b)));
}

struct ByteTable {
  Words bytes;

  ByteTable() = default;
  FUSER_INLINE explicit ByteTable(const uint8_t* from) : bytes(load<Words>(from)) {}
  FUSER_INLINE Words look_up(Words codes) const { return shuffle_bytes(bytes, codes); }
};

}  // namespace
}  // namespace fuser

#include "simd/byte_planes.h"
