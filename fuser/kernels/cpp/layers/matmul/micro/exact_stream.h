// The exact mode for few rows.
#pragma once

#include "layers/matmul/micro/rows.h"

namespace fuser {
namespace {

// A code is masked where it lies in its word, under an exponent that makes its lowest bit worth 1.
// That float is a power of two plus the code, so one subtraction leaves the code less its zero point. Taking
// the zero point from a group's sum instead would cancel where the codes lie close to it.
template <int Bits, int Group>
struct ExactStream {
  static constexpr int kSpacing = spacing(Bits), kPerWord = 32 / kSpacing;
  static constexpr int kMasks = kSpacing == 8 ? 2 : 4;  // codes taken between two shifts

  struct Record : FloatRecord<Group, false> {
    float negated_sum;

    FUSER_INLINE bool write(const Activations<Group>& group, const Kernel& kernel) {
      Floats sum{};
      FUSER_UNROLL
      for (int i = 0; i < group.kCount; ++i) sum += group.values[i];
      negated_sum = -sum_lanes(sum);
      return FloatRecord<Group, false>::write(group, kernel);
    }
  };

  using Masks = Words[kMasks];
  // Each mask's power of two, plus the code nearest to the zero point. What is left of the zero point is no
  // larger than any code's distance from it, and can meet the group's sum.
  using Offsets = Floats[kMasks][kVectors];

  template <int Rows>
  struct Micro {
    // Independent sums per column, to cover the latency of an FMA when rows do not.
    static constexpr int kChains = kVectors > 2 ? 1 : greater(1, (kVectors == 1 ? 6 : 4) / (Rows * kVectors));

    static void multiply(const Span& span, const uint8_t* records, float* strip) {
      TileReader<Bits, Group> tile(span);
      Totals<Rows, kVectors, kVectors == 1> totals(strip);
      Masks masks;
      Offsets offsets = {};
      Floats rest[kVectors] = {};
      FUSER_UNROLL
      for (int i = 0; i < kMasks; ++i)
        masks[i] = splat_word(((1u << Bits) - 1) << i * kSpacing | (127 + 23 - i * kSpacing) << 23);
      const ZeroPoint zero_point = span.layout->zero_point;
      const auto* record = reinterpret_cast<const Record*>(records);
      for (int64_t left = span.groups; left > 0; --left, record += Rows, tile.next()) {
        tile.prefetch_ahead();
        if (zero_point != ZeroPoint::kNone || left == span.groups) {
          FUSER_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Floats zero = tile.zero(v);
            const Floats whole =
                zero_point == ZeroPoint::kFloat ? nearest_within(zero, 0, (1 << Bits) - 1) : zero;
            rest[v] = zero - whole;
            FUSER_UNROLL
            for (int i = 0; i < kMasks; ++i) offsets[i][v] = whole + float(1 << (23 - i * kSpacing));
          }
        }
        Floats sums[kChains][Rows][kVectors] = {};
        FUSER_UNROLL
        for (int w = 0; w < tile.kWords; ++w) add_word(tile, w, masks, offsets, record, sums);

        Floats scales[kVectors];
        FUSER_UNROLL
        for (int v = 0; v < kVectors; ++v) scales[v] = tile.scale(v);
        FUSER_UNROLL
        for (int r = 0; r < Rows; ++r) {
          FUSER_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            Floats sum = fma(rest[v], splat(record[r].negated_sum), sums[0][r][v]);
            FUSER_UNROLL
            for (int chain = 1; chain < kChains; ++chain) sum += sums[chain][r][v];
            totals.add(r, v, sum, scales[v]);
          }
        }
      }
      totals.finish();
    }

    static FUSER_INLINE void add_word(const TileReader<Bits, Group>& tile, int index, Masks& masks,
                                      Offsets& offsets, const Record* record,
                                      Floats (&sums)[kChains][Rows][kVectors]) {
      Words words[kVectors] = {};
      FUSER_UNROLL
      for (int i = 0; i < kPerWord; ++i) {
        const int step = index * kPerWord + i;
        if (kVectors > 1 && i % kMasks == 0) leave_in_memory(offsets);
        if (kVectors > 1 && Rows > 2 && i % kMasks == 0) leave_in_memory(masks);
        Floats codes[kVectors];
        FUSER_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if (i % kMasks == 0) {
            words[v] = tile.word(index, v) >> i * kSpacing | 0x7F800000;
            pin(words[v]);
          }
          codes[v] = Floats(words[v] & masks[i % kMasks]) - offsets[i % kMasks][v];
        }
        FUSER_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Floats value = splat(record[r].values[step]);
          FUSER_UNROLL
          for (int v = 0; v < kVectors; ++v) accumulate(sums[step % kChains][r][v], codes[v], value);
        }
      }
    }
  };

  static Kernel kernel() {
    Kernel kernel = kernel_reading<Record>();
    set_rows<Micro, kExactStreamRows>(kernel);
    return kernel;
  }
};

}  // namespace
}  // namespace fuser
