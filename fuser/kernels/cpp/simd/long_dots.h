// Integer dot products that run over many words with one scale, each in the form that suits the instruction
// set. A word of `row` is the same in all lanes, and each lane has its own word of `x`.
//
//   kPerWord          the codes in a word
//   kRowBias          what is added to a word of `row`, of signed codes, before it is stored
//   add               add(sums, row, x) for each word. With kShort, add_stored leaves `x` in memory
//   total, negated    of SignedDots: its sums as one number, and with their signs turned
//
// SignedDots has signed codes in `x`. With kShort, it adds up the first two and the last two codes of its
// words apart, in 16 bits that wrap. Those two sums must end in range, and the magnitudes of such a pair of
// codes in `x` may add up to 128.
//
// WeightDots has unsigned ones, up to kMostWeight, and those of `row` go up to kMostCode. It adds up 64.
#pragma once

#ifndef FUSER_SLOW_TABLES  // without an instruction for them, floats are faster
#define FUSER_LONG_DOTS

namespace fuser {
namespace {

#ifdef FUSER_SHORT_DOTS

// A register tile leaves room for only some of `x`, and the compiler would rather spill the sums.
#define FUSER_ADD(name, code, place)                                        \
  static FUSER_INLINE void name(Ints& sums, Words row, const Words& x) {    \
    Ints pairs;                                                             \
    __asm__ volatile(code : "+x"(sums), "=&x"(pairs) : "x"(row), place(x)); \
  }
#define FUSER_ADDS(times, plus)                                   \
  FUSER_ADD(add, times " %3, %2, %1\n\t" plus " %1, %0, %0", "x") \
  FUSER_ADD(add_stored, times " %3, %2, %1\n\t" plus " %1, %0, %0", "m")

struct SignedDots {
  static constexpr int kPerWord = 4;
  static constexpr uint32_t kRowBias = 0x80808080;
  static constexpr bool kShort = true;

  FUSER_ADDS("vpmaddubsw", "vpaddw")
  static FUSER_INLINE Ints negated(Ints sums) { return Ints(_mm256_sub_epi16(__m256i{}, __m256i(sums))); }
  static FUSER_INLINE Ints total(Ints sums) { return widen(sums, 1); }
};

// Bytes would have to be widened after each word, and then take as long as these.
struct WeightDots {
  static constexpr int kPerWord = 2, kMostWeight = 8191, kMostCode = 4095;
  static constexpr uint32_t kRowBias = 0;

  FUSER_ADDS("vpmaddwd", "vpaddd")
};

#else

struct SignedDots {
  static constexpr int kPerWord = 4;
  static constexpr uint32_t kRowBias = (128 - kByteBias) * 0x01010101u;
  static constexpr bool kShort = false;

  static FUSER_INLINE void add(Ints& sums, Words row, Words x) { sums = dot_small(sums, row, x), pin(sums); }
  static FUSER_INLINE Ints negated(Ints sums) { return -sums; }
  static FUSER_INLINE Ints total(Ints sums) { return sums; }
};

struct WeightDots {
  static constexpr int kPerWord = 4, kMostWeight = 255, kMostCode = 127;
  static constexpr uint32_t kRowBias = kByteBias * 0x01010101u;

  static FUSER_INLINE void add(Ints& sums, Words row, Words x) {
#ifdef __ARM_NEON
    sums = Ints(vdotq_u32(uint32x4_t(sums), uint8x16_t(x), uint8x16_t(row)));
#else
    sums = dot_bytes(sums, x, row);
#endif
    pin(sums);
  }
};

#endif

}  // namespace
}  // namespace fuser

#endif
