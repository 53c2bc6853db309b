// Reading a tile, group by group. Include one instruction set's header from simd/ first.
#pragma once

#include <type_traits>

#include "layers/matmul/kernel.h"
#include "simd/arrays.h"

namespace fuser {
namespace {

constexpr int kVectors = kTileN / kLanes;  // across a tile

// How far a stream kernel's prefetches run ahead. Processors with wide vectors keep more lines in flight.
constexpr int kStreamPrefetchBytes = kLanes == 16 ? 8192 : 2560;
// A wide panel serves fewer bands of rows, so each must prefetch more of the next one.
constexpr int kPanelPrefetchLines = kPanelTiles == 2 ? 5 : 2;
constexpr int prefetch_lines(int group) { return kPanelPrefetchLines * greater(1, group / 32); }
constexpr int kPanelVectors = kPanelTiles * kVectors;
constexpr int kWordRowBytes = 4 * kTileN;  // one word of each column

FUSER_INLINE Floats load_scales(const uint8_t* values, int vector, ScaleType type) {
  if (type == ScaleType::kFloat32) return load<Floats>(values + vector * kVectorBytes);
  values += vector * (kVectorBytes / 2);
  return type == ScaleType::kFloat16 ? load_halves(values) : Floats(load_shorts(values) << 16);
}

// What turns a group's codes into weights: (code - zero) * scale.
struct Affine {
  Floats scale[kVectors];
  Floats zero[kVectors];
};

// Codes of 3, 5 or 6 bits, in the runs that tiled.py describes. A step is four codes, one in each byte.
template <int Bits>
struct SplitCodes {
  static constexpr int kRun = Bits % 2 ? 32 : 16, kWords = kRun * Bits / 32, kSteps = kRun / 4;
  static constexpr int kPerByte = 8 / Bits, kSpare = 8 % Bits, kWhole = kWords * kPerByte;

  // `word` gives the stored words by their number. Above a code, a byte holds other bits if `has_others`.
  template <class Read>
  static FUSER_INLINE auto step(int index, Read word) {
    const int first = index / kSteps * kWords, place = index % kSteps;
    if (!has_others(index)) {
      decltype(word(0)) codes{};
      FUSER_UNROLL
      for (int w = 0; w < kWords; ++w) {
        // Where the word's spare bits begin, counted from the code's first.
        const int at = w * kSpare - (place - kWhole) * Bits;
        const int low = greater(at, 0), high = lesser(at + kSpare, Bits);
        if (low < high)
          codes |= word(first + w) >> (8 - kSpare - at) & 0x01010101u * ((1u << high) - (1u << low));
      }
      return codes;
    }
    return word(first + place / kPerByte) >> place % kPerByte * Bits;
  }

  static constexpr bool has_others(int index) { return index % kSteps < kWhole; }
};

constexpr bool is_split(int bits) { return 8 % bits != 0; }

// The bits from one code to the next, in the words that a TileReader gives.
constexpr int spacing(int bits) { return is_split(bits) ? 8 : bits; }

// Calls `take` with the layout's width and the group that its kernels take, as constants.
template <class Take>
auto with_format(const Layout& layout, Take take) {
  const auto with_group = [&](auto bits) {
    if constexpr (bits.value % 2 == 0) {
      if (layout.block_size == 16) return take(bits, std::integral_constant<int, 16>());
    }
    return take(bits, std::integral_constant<int, 32>());
  };
  switch (layout.bits) {
    case 2:
      return with_group(std::integral_constant<int, 2>());
    case 3:
      return with_group(std::integral_constant<int, 3>());
    case 4:
      return with_group(std::integral_constant<int, 4>());
    case 5:
      return with_group(std::integral_constant<int, 5>());
    case 6:
      return with_group(std::integral_constant<int, 6>());
    default:
      return with_group(std::integral_constant<int, 8>());
  }
}

template <int Bits, int Group>
class TileReader {
 public:
  static constexpr int kSpacing = spacing(Bits), kWords = Group * kSpacing / 32;
  static constexpr int kGroupBytes = Group * Bits * kTileN / 8, kLines = kGroupBytes / kCacheLine;

  FUSER_INLINE explicit TileReader(const Span& span)
      : codes_(span.codes),
        trailer_(span.trailer),
        code_bytes_(span.layout->code_bytes),
        trailer_bytes_(span.layout->trailer_bytes),
        zero_point_(span.layout->zero_point),
        scale_type_(span.layout->scale_type) {}

  FUSER_INLINE const uint8_t* words_at(int index, int vector) const {
    return codes_ + index * kWordRowBytes + vector * kVectorBytes;
  }

  // Codes that lie kSpacing apart. Other bits may lie between them.
  FUSER_INLINE Words word(int index, int vector) const {
    if constexpr (!is_split(Bits)) {
      return load<Words>(words_at(index, vector));
    } else {
      const auto step = [&](int number, int back) FUSER_LAMBDA {
        return SplitCodes<Bits>::step(
            number, [&](int w) FUSER_LAMBDA { return load<Words>(words_at(w, vector) - back); });
      };
      const bool second_half = Group < SplitCodes<Bits>::kRun && (trailer_ - codes_) % (2 * kGroupBytes);
      return second_half ? step(index + kWords, kGroupBytes) : step(index, 0);
    }
  }

  // The codes of that word which begin `shift` bits into each `Field`, with nothing else.
  template <int Field>
  FUSER_INLINE Words fields(int index, int vector, int shift) const {
    if constexpr (is_split(Bits) && Field == 8) {
      if (!SplitCodes<Bits>::has_others(index)) return word(index, vector);
    }
    return word(index, vector) >> shift & 0xFFFFFFFFu / ((1u << Field) - 1) * ((1u << Bits) - 1);
  }

  FUSER_INLINE Floats scale(int vector) const { return load_scales(trailer_, vector, scale_type_); }

  FUSER_INLINE Floats zero(int vector) const {
    const uint8_t* zeros = trailer_ + (scale_type_ == ScaleType::kFloat32 ? 4 : 2) * kTileN;
    return zero_point_ == ZeroPoint::kNone     ? splat(1 << (Bits - 1))
           : zero_point_ == ZeroPoint::kPacked ? to_floats(load_bytes(zeros + vector * kLanes))
                                               : load_scales(zeros, vector, scale_type_);
  }

  FUSER_INLINE Affine affine() const {
    Affine result;
    FUSER_UNROLL
    for (int v = 0; v < kVectors; ++v) result.scale[v] = scale(v), result.zero[v] = zero(v);
    return result;
  }

  // The lines of the codes, and one or two for the trailer.
  FUSER_INLINE void prefetch_ahead() const {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(codes_) + kStreamPrefetchBytes;
    prefetch<kLines + 1, kToL1>(ahead);
    if (trailer_bytes_ > kCacheLine) prefetch<1, kToL1>(ahead + (kLines + 1) * kCacheLine);
  }

  FUSER_INLINE void next() {
    codes_ += kGroupBytes;
    if (codes_ == trailer_) {
      codes_ += trailer_bytes_;
      trailer_ = reinterpret_cast<const uint8_t*>(reinterpret_cast<uintptr_t>(codes_) + code_bytes_);
    }
  }

 private:
  const uint8_t* codes_;
  const uint8_t* trailer_;
  int64_t code_bytes_;
  int64_t trailer_bytes_;
  ZeroPoint zero_point_;
  ScaleType scale_type_;
};

// Has the compiler forget what it knows of `value`, so that it reads it from memory and spares the registers.
template <class Value>
FUSER_INLINE void leave_in_memory(Value& value) {
  __asm__ volatile("" : "+m"(value));
}

// The running sums of a register tile. Those of few rows stay in registers, as a trip through memory
// would take longer than a group does; the rest are updated where they lie, to spare the registers.
template <int Rows, int Vectors, bool InRegisters>
class Totals {
 public:
  FUSER_INLINE explicit Totals(float* strip) : strip_(strip) {}

  FUSER_INLINE void add(int row, int vector, Floats value, Floats scale) {
    if constexpr (InRegisters) {
      held_[row][vector] = fma(value, scale, held_[row][vector]);
    } else {
      __asm__ volatile("" : "+r"(strip_));  // or GCC keeps a second copy of the sums on the stack
      store(at(row, vector), fma(value, scale, load<Floats>(at(row, vector))));
    }
  }

  FUSER_INLINE void finish() {
    if constexpr (InRegisters) {
      FUSER_UNROLL
      for (int r = 0; r < Rows; ++r) {
        FUSER_UNROLL
        for (int v = 0; v < Vectors; ++v) store(at(r, v), load<Floats>(at(r, v)) + held_[r][v]);
      }
    }
  }

 private:
  FUSER_INLINE float* at(int row, int vector) const { return strip_ + row * kStripStride + vector * kLanes; }

  float* strip_;
  Floats held_[InRegisters ? Rows : 1][Vectors] = {};
};

// Completes `kernel` with Micro<1>::multiply to Micro<Rows>::multiply.
template <template <int> class Micro, int Rows>
void set_rows(Kernel& kernel) {
  static_assert(Rows <= kMaxRows);
  if constexpr (Rows > 1) set_rows<Micro, Rows - 1>(kernel);
  kernel.multiply[Rows - 1] = Micro<Rows>::multiply;
  kernel.rows = Rows;
}

}  // namespace
}  // namespace fuser
