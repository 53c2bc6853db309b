// Where an integer kernel reads its codes: the tile itself, or a panel that holds one code per byte.
#pragma once

#include "layers/matmul/micro/quantize.h"

namespace fuser {
namespace {

// How a group's codes of up to `Bits`, one per byte, meet int8 activations.
template <int Bits, int Group>
struct ByteDots {
  static constexpr int kGroup = Group, kSteps = Group / 4;
  // Whether a lane's sum is one number of 32 bits from the start.
  static constexpr bool kWide = has_wide_sums(Bits);
  // The steps that `dot` takes at once. Codes of 5 or 6 bits fill sums of 16 bits in two.
  static constexpr int kAtOnce = Bits > 4 && Bits < 8 && !kWideSmallDots ? 2 : 1;
  // Whether a group's sum can have more digits than a float.
  static constexpr bool outgrows_floats(int planes) { return Bits > 4 && planes == 2; }

  static FUSER_INLINE Ints dot(Ints sums, const Words* codes, const Words* values) {
    if constexpr (kAtOnce == 2)
      return sums + widen(dot_small(dot_small(Ints{}, codes[0], values[0]), codes[1], values[1]), 1);
    return Bits == 8 ? dot_bytes(sums, *codes, *values) : dot_small(sums, *codes, *values);
  }

  static FUSER_INLINE Ints times(Ints sums, int16_t factor) {
    return kWide ? sums * factor : widen(sums, factor);
  }

  // Whether the records' `centring` is all that the zero point asks for.
  static FUSER_INLINE bool is_centred(ZeroPoint kind) { return kind == ZeroPoint::kNone; }
};

template <int Bits, int Group>
struct PackedSource : TileReader<Bits, Group>, ByteDots<Bits, Group> {
  using TileReader<Bits, Group>::TileReader;

  static constexpr int kWidth = kVectors;
  static constexpr int kBits = Bits;  // of a code as codes() gives it

  // It is relative to the default zero point, which the records' `centring` takes care of.
  FUSER_INLINE Floats zero(int vector) const {
    return TileReader<Bits, Group>::zero(vector) - float(1 << (Bits - 1));
  }

  // Four codes of each column, one per byte.
  FUSER_INLINE Words codes(int step, int vector) const {
    constexpr int kStepsPerWord = 8 / spacing(Bits);
    return this->template fields<8>(step / kStepsPerWord, vector, step % kStepsPerWord * Bits);
  }
};

// Narrower codes as the 8-bit codes of the same weights.
template <int Bits, int Group>
struct WidenedSource : PackedSource<Bits, Group> {
  using PackedSource<Bits, Group>::PackedSource;

  static constexpr int kBits = 8;

  FUSER_INLINE Words codes(int step, int vector) const {
    return PackedSource<Bits, Group>::codes(step, vector) + 0x01010101u * (128 - (1u << (Bits - 1)));
  }
};

// 8-bit codes as dot_small takes them, where its sums are wide.
template <int Group>
struct BiasedSource : PackedSource<8, Group> {
  using PackedSource<8, Group>::PackedSource;

  FUSER_INLINE Words codes(int step, int vector) const {
    return this->word(step, vector) ^ 0x01010101u * kByteBias;
  }
};

// 4-bit codes of a codebook of whole levels, as the 8-bit codes that they stand for.
template <int Group>
class CodebookSource : public TileReader<4, Group>, public ByteDots<8, Group> {
 public:
  static constexpr int kWidth = kVectors;
  static constexpr int kBits = 8;

  FUSER_INLINE explicit CodebookSource(const Span& span)
      : TileReader<4, Group>(span), table_(span.layout->codebook.bytes) {}

  FUSER_INLINE Floats zero(int) const { return Floats{}; }

  FUSER_INLINE Words codes(int step, int vector) const {
    return table_.look_up(this->word(step / 2, vector) >> step % 2 * 4 & 0x0F0F0F0F);
  }

 private:
  ByteTable table_;
};

template <int Steps>
struct PanelGroup {
  Words codes[Steps][kPanelVectors];
  Floats scale[kPanelVectors], zero[kPanelVectors];
};

template <class Dots>
class PanelSource : public Dots {
 public:
  using Group = PanelGroup<Dots::kSteps>;
  static constexpr int kWidth = kPanelVectors, kLines = prefetch_lines(Dots::kGroup);

  FUSER_INLINE explicit PanelSource(const Span& span)
      : group_(reinterpret_cast<const Group*>(span.panel)), upcoming_(span.upcoming) {}

  FUSER_INLINE Words codes(int step, int vector) const { return group_->codes[step][vector]; }
  FUSER_INLINE Floats scale(int vector) const { return group_->scale[vector]; }
  FUSER_INLINE Floats zero(int vector) const { return group_->zero[vector]; }
  FUSER_INLINE void prefetch_ahead() const { prefetch<kLines, kToL2>(upcoming_); }

  FUSER_INLINE void next() {
    ++group_;
    upcoming_ += kLines * kCacheLine;
  }

 private:
  const Group* group_;
  uintptr_t upcoming_;
};

template <class Tile>
void unpack_codes(const Span& span, int slot, uint8_t* panel) {
  Tile tile(span);
  auto* group = reinterpret_cast<PanelGroup<Tile::kSteps>*>(panel);
  for (int64_t left = span.groups; left > 0; --left, ++group, tile.next()) {
    FUSER_UNROLL
    for (int step = 0; step < Tile::kSteps; ++step) {
      FUSER_UNROLL
      for (int v = 0; v < kVectors; ++v) group->codes[step][slot * kVectors + v] = tile.codes(step, v);
    }
    FUSER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      group->scale[slot * kVectors + v] = tile.scale(v);
      group->zero[slot * kVectors + v] = tile.zero(v);
    }
  }
}

}  // namespace
}  // namespace fuser
