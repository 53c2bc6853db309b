// The exact mode: float32 activations, products and sums.
#pragma once

#include "layers/matmul/micro/codebook.h"
#include "layers/matmul/micro/exact_stream.h"

namespace fuser {
namespace {

// Many rows: dequantize a panel once, then a plain float GEMM. NaN and Inf come out as IEEE has them.
struct ExactPanel {
  static constexpr int kStepBytes = kPanelVectors * kVectorBytes;
  static constexpr int kDepth = lesser(256, kPanelBytes / kStepBytes);

  using Record = FloatRecord<16, true>;

  template <int Bits>
  static void unpack(const Span& span, int slot, uint8_t* panel) {
    panel += slot * kVectors * kVectorBytes;
    TileReader<Bits, Record::kGroup> tile(span);
    for (int64_t left = span.groups; left > 0; --left, tile.next()) {
      const Affine affine = tile.affine();
      FUSER_UNROLL
      for (int w = 0; w < tile.kWords; ++w) {
        Words words[kVectors];
        FUSER_UNROLL
        for (int v = 0; v < kVectors; ++v) words[v] = tile.word(w, v);
        FUSER_UNROLL
        for (int shift = 0; shift < 32; shift += tile.kSpacing, panel += kStepBytes) {
          FUSER_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Floats codes = to_floats(Ints(words[v] >> shift & ((1u << Bits) - 1)));
            store(panel + v * kVectorBytes, (codes - affine.zero[v]) * affine.scale[v]);
          }
        }
      }
    }
  }

  static void unpack_levels(const Span& span, int slot, uint8_t* panel) {
    panel += slot * kVectors * kVectorBytes;
    TileReader<4, Record::kGroup> tile(span);
    const LevelTable table(span.layout->codebook.levels);
    for (int64_t left = span.groups; left > 0; --left, tile.next(), panel += Record::kGroup * kStepBytes) {
      for (int v = 0; v < kVectors; ++v) {
        const Floats scale = tile.scale(v);
        for (int w = 0; w < tile.kWords; ++w) {
          table.expand(tile.words_at(w, v), [&](int step, Floats levels) FUSER_LAMBDA {
            store(panel + (8 * w + step) * kStepBytes + v * kVectorBytes, levels * scale);
          });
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
      Floats sums[Rows][kPanelVectors] = {};
      for (int64_t left = span.groups; left > 0; --left, record += Rows) {
        prefetch<kPanelPrefetchLines, kToL2>(upcoming);
        upcoming += kPanelPrefetchLines * kCacheLine;
        FUSER_UNROLL
        for (int step = 0; step < Record::kGroup; ++step) {
          Floats weights[kPanelVectors];
          FUSER_UNROLL
          for (int v = 0; v < kPanelVectors; ++v, panel += kVectorBytes) weights[v] = load<Floats>(panel);
          FUSER_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const Floats value = splat(record[r].values[step]);
            FUSER_UNROLL
            for (int v = 0; v < kPanelVectors; ++v) accumulate(sums[r][v], weights[v], value);
          }
        }
      }
      FUSER_UNROLL
      for (int r = 0; r < Rows; ++r) {
        FUSER_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          float* total = strip + r * kStripStride + v * kLanes;
          store(total, load<Floats>(total) + sums[r][v]);
        }
      }
    }
  };

  static Kernel kernel(decltype(Kernel::unpack) unpack) {
    Kernel kernel = kernel_reading<Record>();
    kernel.panel_groups = kDepth / Record::kGroup;
    kernel.tiles = kPanelTiles;
    kernel.unpack = unpack;
    set_rows<Micro, kExactPanelRows>(kernel);
    return kernel;
  }
};

inline Kernel exact_codebook_kernel(const Layout& layout, Algorithm algorithm) {
  if (algorithm == Algorithm::kPanel) return ExactPanel::kernel(ExactPanel::unpack_levels);
  return layout.block_size == 16 ? CodebookStream<16>::kernel() : CodebookStream<32>::kernel();
}

inline Kernel exact_kernel(const Layout& layout, Algorithm algorithm) {
  if (layout.codebook.used) return exact_codebook_kernel(layout, algorithm);
  return with_format(layout, [&](auto bits, auto group) {
    return algorithm == Algorithm::kPanel ? ExactPanel::kernel(ExactPanel::unpack<bits.value>)
                                          : ExactStream<bits.value, group.value>::kernel();
  });
}

}  // namespace
}  // namespace fuser
