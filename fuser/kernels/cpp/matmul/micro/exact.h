// The exact mode: float32 activations, products and sums.
#pragma once

#include "matmul/micro/rows.h"

namespace fuser {
namespace {

// Few rows. A code is masked where it lies in its word and converted, so it comes out too large by a
// power of two; its activation was divided by that. The zero point meets only the group's sum.
template <int Bits, int Group>
struct ExactStream {
  static constexpr int kPerWord = 32 / Bits;
  static constexpr int kMasks = Bits == 8 ? 2 : 4;  // codes taken between two shifts

  struct Record {
    static constexpr int kGroup = Group;
    float values[Group];
    float negated_sum;

    FUSER_INLINE bool write(const Activations<Group>& group) {
      Floats shrink{}, sum{};
      FUSER_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) shrink[lane] = 1.0f / float(1 << lane % kMasks * Bits);
      FUSER_UNROLL
      for (int i = 0; i < group.kCount; ++i) {
        sum += group.values[i];
        store(values + i * kLanes, group.values[i] * shrink);
      }
      negated_sum = -sum_lanes(sum);
      return group.magnitude_bits() <= kLargestOrdinary;
    }
  };

  template <int Rows>
  struct Micro {
    // Independent sums per column, to cover the latency of an FMA when rows do not.
    static constexpr int kChains = Rows == 1 && kVectors == 2 ? 3 : 1;

    static void multiply(const Span& span, const uint8_t* records, float* strip) {
      TileReader<Bits, Group> tile(span);
      Totals<Rows, false> totals(strip);
      const auto* record = reinterpret_cast<const Record*>(records);
      for (int64_t left = span.groups; left > 0; --left, record += Rows, tile.next()) {
        tile.prefetch_ahead();
        Floats sums[kChains][Rows][kVectors] = {};
        FUSER_UNROLL
        for (int w = 0; w < tile.kWords; ++w) add_word(tile, w, record, sums);

        const Affine affine = tile.affine();
        FUSER_UNROLL
        for (int r = 0; r < Rows; ++r) {
          FUSER_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            Floats sum = fma(affine.zero[v], splat(record[r].negated_sum), sums[0][r][v]);
            FUSER_UNROLL
            for (int chain = 1; chain < kChains; ++chain) sum += sums[chain][r][v];
            totals.add(r, v, sum, affine.scale[v]);
          }
        }
      }
    }

    static FUSER_INLINE void add_word(const TileReader<Bits, Group>& tile, int index, const Record* record,
                                      Floats (&sums)[kChains][Rows][kVectors]) {
      Words words[kVectors];
      FUSER_UNROLL
      for (int v = 0; v < kVectors; ++v) words[v] = tile.word(index, v);
      FUSER_UNROLL
      for (int i = 0; i < kPerWord; ++i) {
        const int step = index * kPerWord + i;
        const uint32_t mask = ((1u << Bits) - 1) << i % kMasks * Bits;
        Floats codes[kVectors];
        FUSER_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if (i > 0 && i % kMasks == 0) words[v] >>= kMasks * Bits;
          codes[v] = to_floats(Ints(words[v] & mask));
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

// Many rows: dequantize a panel once, then a plain float GEMM. NaN and Inf come out as IEEE has them.
struct ExactPanel {
  static constexpr int kDepth = 256;
  static_assert(kDepth * kTileN * sizeof(float) <= kPanelBytes);

  struct Record {
    static constexpr int kGroup = 16;
    float values[kGroup];

    FUSER_INLINE bool write(const Activations<kGroup>& group) {
      FUSER_UNROLL
      for (int i = 0; i < group.kCount; ++i) store(values + i * kLanes, group.values[i]);
      return true;
    }
  };

  template <int Bits>
  static void unpack(const Span& span, uint8_t* panel) {
    TileReader<Bits, Record::kGroup> tile(span);
    for (int64_t left = span.groups; left > 0; --left, tile.next()) {
      const Affine affine = tile.affine();
      for (int w = 0; w < tile.kWords; ++w) {
        Words words[kVectors];
        FUSER_UNROLL
        for (int v = 0; v < kVectors; ++v) words[v] = tile.word(w, v);
        FUSER_UNROLL
        for (int shift = 0; shift < 32; shift += Bits) {
          FUSER_UNROLL
          for (int v = 0; v < kVectors; ++v, panel += kVectorBytes) {
            const Floats codes = to_floats(Ints(words[v] >> shift & ((1u << Bits) - 1)));
            store(panel, (codes - affine.zero[v]) * affine.scale[v]);
          }
        }
      }
    }
  }

  template <int Rows>
  struct Micro {
    static void multiply(const Span& span, const uint8_t* records, float* strip) {
      const auto* record = reinterpret_cast<const Record*>(records);
      const uint8_t* panel = span.panel;
      uintptr_t upcoming = span.upcoming;
      Floats sums[Rows][kVectors] = {};
      for (int64_t left = span.groups; left > 0; --left, record += Rows) {
        prefetch<kPanelPrefetchLines, kToL2>(upcoming);
        upcoming += kPanelPrefetchLines * kCacheLine;
        FUSER_UNROLL
        for (int step = 0; step < Record::kGroup; ++step) {
          Floats weights[kVectors];
          FUSER_UNROLL
          for (int v = 0; v < kVectors; ++v, panel += kVectorBytes) weights[v] = load<Floats>(panel);
          FUSER_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const Floats value = splat(record[r].values[step]);
            FUSER_UNROLL
            for (int v = 0; v < kVectors; ++v) accumulate(sums[r][v], weights[v], value);
          }
        }
      }
      FUSER_UNROLL
      for (int r = 0; r < Rows; ++r) {
        FUSER_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          float* total = strip + r * kStripStride + v * kLanes;
          store(total, load<Floats>(total) + sums[r][v]);
        }
      }
    }
  };

  template <int Bits>
  static Kernel kernel() {
    Kernel kernel = kernel_reading<Record>();
    kernel.panel_groups = kDepth / Record::kGroup;
    kernel.unpack = unpack<Bits>;
    set_rows<Micro, kExactPanelRows>(kernel);
    return kernel;
  }
};

template <int Bits>
Kernel exact_kernel_of(const Layout& layout, Algorithm algorithm) {
  if (algorithm == Algorithm::kPanel) return ExactPanel::kernel<Bits>();
  return layout.block_size == 16 ? ExactStream<Bits, 16>::kernel() : ExactStream<Bits, 32>::kernel();
}

inline Kernel exact_kernel(const Layout& layout, Algorithm algorithm) {
  if (layout.bits == 2) return exact_kernel_of<2>(layout, algorithm);
  return layout.bits == 4 ? exact_kernel_of<4>(layout, algorithm) : exact_kernel_of<8>(layout, algorithm);
}

}  // namespace
}  // namespace fuser
