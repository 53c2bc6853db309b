// Reading a tile, group by group. Include one instruction set's header from simd/ first.
#pragma once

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

template <int Bits, int Group>
class TileReader {
 public:
  static constexpr int kWords = Group * Bits / 32;
  static constexpr int kGroupBytes = kWords * kWordRowBytes;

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

  FUSER_INLINE Words word(int index, int vector) const { return load<Words>(words_at(index, vector)); }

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
    prefetch<kWords + 1, kToL1>(ahead);
    if (trailer_bytes_ > kCacheLine) prefetch<1, kToL1>(ahead + (kWords + 1) * kCacheLine);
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
