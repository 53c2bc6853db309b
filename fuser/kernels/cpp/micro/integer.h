// The int8 and int16 modes. A group's dot products are summed as integers, then scaled once.
//
// One micro-kernel serves both algorithms: it reads its codes from a Source, which is either the tile
// itself (stream) or a panel that holds one code per byte.
#pragma once

#include "micro/quantize.h"

namespace fuser {
namespace {

constexpr int kIntegerPanelDepth = 768;

template <int Bits, int Group>
struct PackedSource : TileReader<Bits, Group> {
  using TileReader<Bits, Group>::TileReader;
  static constexpr int kGroup = Group;
  static constexpr bool kWholeBytes = Bits == 8;

  // Four codes of each column, one per byte.
  FUSER_INLINE Words codes(int step, int vector) const {
    constexpr int kStepsPerWord = 8 / Bits;
    const Words word = this->word(step / kStepsPerWord, vector);
    return word >> step % kStepsPerWord * Bits & 0x01010101u * ((1u << Bits) - 1);
  }
};

template <int Group>
struct PanelGroup {
  Words codes[Group / 4][kVectors];
  Affine affine;
};

template <bool WholeBytes, int Group>
class PanelSource {
 public:
  static constexpr int kGroup = Group;
  static constexpr bool kWholeBytes = WholeBytes;

  FUSER_INLINE explicit PanelSource(const Span& span)
      : group_(reinterpret_cast<const PanelGroup<Group>*>(span.panel)), upcoming_(span.upcoming) {}

  FUSER_INLINE Words codes(int step, int vector) const { return group_->codes[step][vector]; }
  FUSER_INLINE const Affine& affine() const { return group_->affine; }
  FUSER_INLINE void prefetch_ahead() const { prefetch<kPanelPrefetchLines, kToL2>(upcoming_); }

  FUSER_INLINE void next() {
    ++group_;
    upcoming_ += kPanelPrefetchLines * kCacheLine;
  }

 private:
  const PanelGroup<Group>* group_;
  uintptr_t upcoming_;
};

template <int Bits, int Group>
void unpack_codes(const Span& span, uint8_t* panel) {
  PackedSource<Bits, Group> tile(span);
  auto* group = reinterpret_cast<PanelGroup<Group>*>(panel);
  for (int64_t left = span.groups; left > 0; --left, ++group, tile.next()) {
    FUSER_UNROLL
    for (int step = 0; step < Group / 4; ++step) {
      FUSER_UNROLL
      for (int v = 0; v < kVectors; ++v) group->codes[step][v] = tile.codes(step, v);
    }
    const Affine affine = tile.affine();
    FUSER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      group->affine.scale[v] = affine.scale[v];
      group->affine.zero[v] = affine.zero[v];
    }
  }
}

template <class Source, int Planes>
struct Integer {
  using Record = Quantized<Source::kGroup, Planes>;
  using Sums = Ints[Planes][kVectors];  // of one row

  static FUSER_INLINE void add_step(const Words (&codes)[kVectors], const Record& record, int step,
                                    Sums& sums) {
    FUSER_UNROLL
    for (int p = 0; p < Planes; ++p) {
      const Words values = splat_word(load<uint32_t>(record.planes[p] + 4 * step));
      FUSER_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Ints& sum = sums[p][v];
        sum = Source::kWholeBytes ? dot_bytes(sum, codes[v], values) : dot_small(sum, codes[v], values);
        pin(sum);
      }
    }
  }

  static FUSER_INLINE Ints join_planes(const Sums& sums, int vector) {
    const auto scaled = [](Ints sum, int16_t factor) {
      return Source::kWholeBytes ? sum * factor : widen(sum, factor);
    };
    const Ints last = scaled(sums[Planes - 1][vector], 1);
    return Planes == 2 ? scaled(sums[0][vector], kPlaneRatio) + last : last;
  }

  template <int Rows>
  struct Micro {
    static void multiply(const Span& span, const uint8_t* records, float* strip) {
      Source source(span);
      Totals<Rows, Rows == 1> totals(strip);
      const auto* record = reinterpret_cast<const Record*>(records);
      for (int64_t left = span.groups; left > 0; --left, record += Rows, source.next()) {
        source.prefetch_ahead();
        Sums sums[Rows] = {};
        FUSER_UNROLL
        for (int step = 0; step < Source::kGroup / 4; ++step) {
          Words codes[kVectors];
          FUSER_UNROLL
          for (int v = 0; v < kVectors; ++v) codes[v] = source.codes(step, v);
          FUSER_UNROLL
          for (int r = 0; r < Rows; ++r) add_step(codes, record[r], step, sums[r]);
        }

        const Affine& affine = source.affine();
        FUSER_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Floats negated_sum = splat(record[r].negated_sum), scale = splat(record[r].scale);
          FUSER_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Floats zero = Source::kWholeBytes ? affine.zero[v] - float(kByteBias) : affine.zero[v];
            const Floats centred = fma(zero, negated_sum, to_floats(join_planes(sums[r], v)));
            totals.add(r, v, centred * scale, affine.scale[v]);
          }
        }
      }
      totals.finish();
    }
  };
};

// A row of int16 takes the registers of two rows of int8.
template <int Bits, int Group, int Planes>
Kernel integer_kernel_of(Algorithm algorithm) {
  using Stream = Integer<PackedSource<Bits, Group>, Planes>;
  using Panel = Integer<PanelSource<Bits == 8, Group>, Planes>;
  Kernel kernel = kernel_reading<Quantizer<Bits, Group, Planes>>();
  if (algorithm == Algorithm::kStream) {
    set_rows<Stream::template Micro, (Bits == 8 ? kByteRows : kIntegerStreamRows) / Planes>(kernel);
  } else {
    constexpr int kWanted = kIntegerPanelDepth / Group, kFitting = kPanelBytes / sizeof(PanelGroup<Group>);
    kernel.panel_groups = kWanted < kFitting ? kWanted : kFitting;
    kernel.unpack = unpack_codes<Bits, Group>;
    set_rows<Panel::template Micro, (Bits == 8 ? kByteRows : kIntegerPanelRows) / Planes>(kernel);
  }
  return kernel;
}

template <int Bits, int Planes>
Kernel integer_kernel_by_group(const Layout& layout, Algorithm algorithm) {
  return layout.block_size == 16 ? integer_kernel_of<Bits, 16, Planes>(algorithm)
                                 : integer_kernel_of<Bits, 32, Planes>(algorithm);
}

template <int Planes>
Kernel integer_kernel_by_bits(const Layout& layout, Algorithm algorithm) {
  if (layout.bits == 2) return integer_kernel_by_group<2, Planes>(layout, algorithm);
  if (layout.bits == 4) return integer_kernel_by_group<4, Planes>(layout, algorithm);
  return integer_kernel_by_group<8, Planes>(layout, algorithm);
}

inline Kernel integer_kernel(const Layout& layout, Accuracy accuracy, Algorithm algorithm) {
  return accuracy == Accuracy::kInt16 ? integer_kernel_by_bits<2>(layout, algorithm)
                                      : integer_kernel_by_bits<1>(layout, algorithm);
}

}  // namespace
}  // namespace fuser
