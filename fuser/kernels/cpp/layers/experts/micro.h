// The kernels of kernel.h.
#pragma once

#include "layers/activation/micro.h"
#include "layers/experts/kernel.h"
#include "layers/matmul/micro/rows.h"

namespace fuser {
namespace {

// A tile of floats is a panel already, so the two algorithms differ only in what they prefetch.
template <ElementType Type, bool Streams>
struct FloatTiles {
  using Record = FloatRecord<kFloatGroup, true>;
  static constexpr int kGroupLines = bytes_of(Type, kFloatGroup* kTileN) / kCacheLine;
  // Two dozen rows prefetch all of the next span.
  static constexpr int kLines = Streams ? kGroupLines : greater(1, kGroupLines* kExactPanelRows / 24);

  template <int Rows>
  struct Micro {
    static void multiply(const Span& span, const uint8_t* records, float* strip) {
      const auto* record = reinterpret_cast<const Record*>(records);
      Reals tile{span.codes, Type};
      uintptr_t ahead =
          Streams ? reinterpret_cast<uintptr_t>(span.codes) + kStreamPrefetchBytes : span.upcoming;
      Floats sums[Rows][kVectors] = {};
      for (int64_t left = span.groups; left > 0; --left, record += Rows) {
        FUSER_UNROLL
        for (int step = 0; step < kFloatGroup; ++step) {
          if (step % (kFloatGroup / kLines) == 0) {
            prefetch<1, Streams ? kToL1 : kToL2>(ahead);
            ahead += kCacheLine;
          }
          // A group has a line of records for each row, which would all be missed at its first step.
          if (!Streams && step < Rows)
            prefetch<1, kToL1>(reinterpret_cast<uintptr_t>(record + Rows) + step * sizeof(Record));
          Floats weights[kVectors];
          FUSER_UNROLL
          for (int v = 0; v < kVectors; ++v) weights[v] = get(tile, step * kTileN + v * kLanes);
          FUSER_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const Floats value = splat(record[r].values[step]);
            FUSER_UNROLL
            for (int v = 0; v < kVectors; ++v) accumulate(sums[r][v], weights[v], value);
          }
        }
        tile.data = address_of(tile, kFloatGroup * kTileN);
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

  static Kernel kernel() {
    Kernel kernel = kernel_reading<Record>();
    if (!Streams) {
      kernel.prefetch_lines = kLines;
      kernel.panel_groups = 256 / kFloatGroup;
      kernel.unpack = [](const Span&, int, uint8_t*) {};
    }
    set_rows<Micro, kExactPanelRows>(kernel);
    return kernel;
  }
};

inline Kernel float_kernel(ElementType type, Algorithm algorithm) {
  Kernel kernel;
  with_element_type(type, [&](auto known) {
    constexpr ElementType Type = decltype(known)::value;
    kernel = algorithm == Algorithm::kStream ? FloatTiles<Type, true>::kernel()
                                             : FloatTiles<Type, false>::kernel();
  });
  return kernel;
}

FUSER_INLINE Floats value_of(Biased product, float factor, int64_t index, int count) {
  const Floats x = get(floats(product.sums), index, count) * factor;
  return product.bias ? x + get(floats(product.bias), index, count) : x;
}

// NaN stays.
FUSER_INLINE Floats clipped(Floats x, Limits limits) {
  return larger(splat(limits.least), x > limits.most ? splat(limits.most) : x);
}

inline void apply_gating(const Gating& given, Biased gate, Biased up, float factor, float* inner,
                         int64_t size) {
  const Gating gating = given;  // a copy cannot be overwritten by the results, and so stays in registers
  with_function(gating.activation, [&](auto function) FUSER_LAMBDA {
    for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA {
      Floats y = function(clipped(value_of(gate, factor, i, n), gating.gate));
      if (up.sums) y *= clipped(value_of(up, factor, i, n), gating.up) + gating.up_offset;
      put(into(inner), i, y, n);
    });
  });
}

inline void add_weighted(Biased result, float weight, float* totals, int64_t size) {
  for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA {
    put(into(totals), i, fma(value_of(result, 1, i, n), splat(weight), get(floats(totals), i, n)), n);
  });
}

inline ExpertsKernels experts_kernels() { return {float_kernel, apply_gating, add_weighted}; }

}  // namespace
}  // namespace fuser
