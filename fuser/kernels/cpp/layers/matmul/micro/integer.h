// The int8 and int16 modes. A group's dot products are summed as integers, then scaled once.
//
// One micro-kernel serves both algorithms, as it reads its codes from any Source in sources.h.
#pragma once

#include "layers/matmul/micro/quantize.h"
#include "layers/matmul/micro/sources.h"

namespace fuser {
namespace {

constexpr int kIntegerPanelDepth = 768;

template <class Source, int Planes>
struct Integer {
  using Record = Quantized<4 * Source::kSteps, Planes>;
  static constexpr int kWidth = Source::kWidth;
  static constexpr bool kCentresLate = centres_after_scaling(Source::kWide, Planes);
  using Sums = Ints[Planes][kWidth];  // of one row
  using Codes = Words[kWidth][Source::kAtOnce];

  static FUSER_INLINE void add_step(const Codes& codes, const Record& record, int step, Sums& sums) {
    FUSER_UNROLL
    for (int p = 0; p < Planes; ++p) {
      Words values[Source::kAtOnce];
      FUSER_UNROLL
      for (int i = 0; i < Source::kAtOnce; ++i)
        values[i] = splat_word(load<uint32_t>(record.planes[p] + 4 * (step + i)));
      FUSER_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        sums[p][v] = Source::dot(sums[p][v], codes[v], values);
        pin(sums[p][v]);
      }
    }
  }

  static FUSER_INLINE Ints centring(const Record& record) {
    return Ints(splat_word(uint32_t(record.centring)));
  }

  static FUSER_INLINE Ints join_planes(const Sums& sums, const Record& record, int vector) {
    Ints last = Source::times(sums[Planes - 1][vector], 1);
    if (!Source::kWide && !kCentresLate) last += centring(record);
    return Planes == 2 ? Source::times(sums[0][vector], kPlaneRatio) + last : last;
  }

  // Where the codes lie close to their zero point, the two terms nearly cancel. So a sum that a float would
  // round meets the whole part of the zero point as an integer.
  static FUSER_INLINE Floats less_zero_point(Ints sum, Floats zero, Floats negated_sum,
                                             const Record& record) {
    if constexpr (Source::outgrows_floats(Planes)) {
      const Floats whole = nearest_within(zero, -128, 255);
      sum += to_ints(whole) * int32_t(record.negated_sum);
      zero -= whole;
    }
    return fma(zero, negated_sum, to_floats(sum));
  }

  template <int Rows>
  struct Micro {
    static void multiply(const Span& span, const uint8_t* records, float* strip) {
      Source source(span);
      Totals<Rows, kWidth, Rows == 1 || (Planes + 1) * Rows * kWidth + 8 <= kRegisters> totals(strip);
      const bool centred = Source::is_centred(span.layout->zero_point);
      const auto* record = reinterpret_cast<const Record*>(records);
      for (int64_t left = span.groups; left > 0; --left, record += Rows, source.next()) {
        source.prefetch_ahead();
        Sums sums[Rows] = {};
        if constexpr (Source::kWide) {
          FUSER_UNROLL
          for (int r = 0; r < Rows; ++r) {
            FUSER_UNROLL
            for (int v = 0; v < kWidth; ++v) sums[r][Planes - 1][v] = centring(record[r]);
          }
        }
        FUSER_UNROLL
        for (int step = 0; step < Source::kSteps; step += Source::kAtOnce) {
          Codes codes;
          FUSER_UNROLL
          for (int v = 0; v < kWidth; ++v) {
            FUSER_UNROLL
            for (int i = 0; i < Source::kAtOnce; ++i) codes[v][i] = source.codes(step + i, v);
          }
          FUSER_UNROLL
          for (int r = 0; r < Rows; ++r) add_step(codes, record[r], step, sums[r]);
        }

        // Stage by stage over the whole tile: one long chain per sum would clog the scheduler.
        Ints whole[Rows][kWidth];
        Floats dots[Rows][kWidth];
        stage(whole, [&](int r, int v) FUSER_LAMBDA { return join_planes(sums[r], record[r], v); });
        if (centred) {
          stage(dots, [&](int r, int v) FUSER_LAMBDA { return to_floats(whole[r][v]); });
        } else {
          Floats zeros[kWidth];
          FUSER_UNROLL
          for (int v = 0; v < kWidth; ++v) zeros[v] = source.zero(v);
          FUSER_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const Floats sum = splat(record[r].negated_sum);
            stage_row(dots[r], [&](int v) FUSER_LAMBDA {
              return less_zero_point(whole[r][v], zeros[v], sum, record[r]);
            });
          }
        }
        // A row's numbers are read before its vectors: Clang would read them again after each pin.
        FUSER_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Floats scale = splat(record[r].scale), centring = splat(record[r].scaled_centring);
          stage_row(dots[r], [&](int v) FUSER_LAMBDA {
            return kCentresLate ? fma(dots[r][v], scale, centring) : dots[r][v] * scale;
          });
        }
        FUSER_UNROLL
        for (int v = 0; v < kWidth; ++v) {
          const Floats scale = source.scale(v);
          FUSER_UNROLL
          for (int r = 0; r < Rows; ++r) totals.add(r, v, dots[r][v], scale);
        }
      }
      totals.finish();
    }

    template <class Vector, class Step>
    static FUSER_INLINE void stage(Vector (&results)[Rows][kWidth], Step step) {
      FUSER_UNROLL
      for (int r = 0; r < Rows; ++r) stage_row(results[r], [&](int v) FUSER_LAMBDA { return step(r, v); });
    }

    template <class Vector, class Step>
    static FUSER_INLINE void stage_row(Vector (&results)[kWidth], Step step) {
      FUSER_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        results[v] = step(v);
        pin(results[v]);
      }
    }
  };
};

// Completes `kernel` as one that unpacks panels from a Tile.
template <class Tile>
void set_unpacking(Kernel& kernel) {
  constexpr int kFitting = kPanelBytes / sizeof(PanelGroup<Tile::kSteps>);
  const int wanted = kIntegerPanelDepth / kernel.group;
  kernel.panel_groups = wanted < kFitting ? wanted : kFitting;
  kernel.tiles = kPanelTiles;
  kernel.unpack = unpack_codes<Tile>;
}

template <class Tile, class Dots, int Planes, int Rows>
void set_panel(Kernel& kernel) {
  set_unpacking<Tile>(kernel);
  set_rows<Integer<PanelSource<Dots>, Planes>::template Micro, Rows>(kernel);
}

// A row of int16 takes the registers of two rows of int8.
template <class Tile, int Planes>
Kernel integer_stream() {
  Kernel kernel = kernel_reading<Quantizer<Tile::kSpacing, Tile::kBits, Tile::kGroup, Planes>>();
  constexpr int kRows = Tile::kBits == 8 ? kByteRows : kIntegerStreamRows;
  set_rows<Integer<Tile, Planes>::template Micro, kRows / Planes>(kernel);
  return kernel;
}

// Its inner loop is that for 4 bits or for 8, whatever the width.
template <class Tile, int Planes>
Kernel integer_panel() {
  constexpr int Bits = Tile::kBits, Group = Tile::kGroup;
  if constexpr (Bits < 8 && (Tile::kAtOnce == 2 || Tile::outgrows_floats(Planes))) {
    return integer_panel<WidenedSource<Bits, Group>, Planes>();
  } else {
    constexpr bool kBytes = Bits == 8;
    Kernel kernel = kernel_reading<Quantizer<Tile::kSpacing, Bits, Group, Planes>>();
    set_panel<Tile, ByteDots<kBytes ? 8 : 4, Group>, Planes,
              (kBytes ? kByteRows : kIntegerPanelRows) / Planes>(kernel);
    return kernel;
  }
}

template <class Tile, int Planes>
Kernel integer_kernel_of(Algorithm algorithm) {
  return algorithm == Algorithm::kStream ? integer_stream<Tile, Planes>() : integer_panel<Tile, Planes>();
}

template <int Planes>
Kernel integer_kernel_by_bits(const Layout& layout, Algorithm algorithm) {
  if (layout.codebook.used) {
    return layout.block_size == 16 ? integer_kernel_of<CodebookSource<16>, Planes>(algorithm)
                                   : integer_kernel_of<CodebookSource<32>, Planes>(algorithm);
  }
  return with_format(layout, [&](auto bits, auto group) {
    return integer_kernel_of<PackedSource<bits.value, group.value>, Planes>(algorithm);
  });
}

// The int8 panel kernel for 8-bit codes with a norm, where a dot product has 32 bits: a group may be longer.
template <int Group>
Kernel long_kernel() {
  Kernel kernel = kernel_reading<Quantizer<8, 8, Group, 1>>();
  set_panel<BiasedSource<Group>, ByteDots<4, Group>, 1, kIntegerPanelRows>(kernel);
  return kernel;
}

inline bool sums_longer(const Layout& layout, Accuracy accuracy, Algorithm algorithm) {
  return layout.code_norm && accuracy == Accuracy::kInt8 && algorithm == Algorithm::kPanel;
}

inline Kernel integer_kernel(const Layout& layout, Accuracy accuracy, Algorithm algorithm) {
  if constexpr (kWideSmallDots) {
    if (sums_longer(layout, accuracy, algorithm))
      return layout.block_size == 32 ? long_kernel<32>() : long_kernel<64>();
  }
  return accuracy == Accuracy::kInt16 ? integer_kernel_by_bits<2>(layout, algorithm)
                                      : integer_kernel_by_bits<1>(layout, algorithm);
}

}  // namespace
}  // namespace fuser
