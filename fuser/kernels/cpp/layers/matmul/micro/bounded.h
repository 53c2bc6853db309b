// The int8 panel kernel for AVX2 without VNNI, for codes whose norm is known: 8-bit codes that claim one,
// and all of 5 or 6 bits.
//
// vpmaddubsw gives sums of 16 bits, and widening one costs as much as making it. Here eight are added first,
// so each half of a lane sums 16 products. Every 32 activations take the finest step at which that is exact:
//
//   - At 8 bits, two neighbours add up to 128 at most. Times 255, vpmaddubsw then never saturates.
//   - The norm of a half's 16, times Layout::code_norm, fits 16 bits. By Cauchy-Schwarz, so does their
//     product with the centred codes. A sum starts from the centring, and may wrap around on its way there.
//
// The step is a whole multiple of the record's scale. Widening multiplies by that for nothing, so the parts
// of a record are summed as integers, and an outlier still coarsens only its 31 neighbours.
#pragma once

#include "layers/matmul/micro/integer.h"
#include "simd/math.h"

namespace fuser {
namespace {

// Codes of a larger norm would leave the activations too few levels.
constexpr int kLargestUsefulNorm = 300;

template <int Group>
struct BoundedRecord {
  static constexpr int kGroup = Group, kPart = 32, kParts = Group / kPart;

  uint8_t levels[kParts][kPart];
  uint32_t centring[kParts], multiple[kParts];  // one for each half of a lane
  float scale, negated_sum;                     // the sum is of the values that the levels stand for
};

template <int Bits, int Group>
struct BoundedQuantizer : BoundedRecord<Group> {
  static constexpr int kParts = BoundedRecord<Group>::kParts, kCentre = 1 << (Bits - 1);
  // The steps of `scale` in the largest magnitude. No multiple exceeds 2^11, so no sum exceeds 2^29.
  static constexpr float kUnits = kLargestByte * 256;

  // The parts' numbers are computed side by side, one in each lane of half a vector.
  FUSER_INLINE bool write(const Activations<Group>& group, const Kernel& kernel) {
    const float range = range_of(group);
    if (range == 0) return false;
    if constexpr (Bits < 8 && kParts == 1) return write_one_part(group.values, range), true;
    const float to_units = kUnits / range;
    // Rounding moves each of 16 values by a half at most, and so their norm by 2.
    const float norm = 32767.0f / float(Bits == 8 ? kernel.code_norm : 4 * kCentre) - 2.01f;
    Ints found[4] = {};
    FUSER_UNROLL
    for (int part = 0; part < kParts; ++part)
      found[part] = Ints(squared_steps(group.values + 4 * part, to_units, 1 / (norm * norm)));
    const __m128i squares =
        across(found, [](__m256i a, __m256i b) FUSER_LAMBDA { return _mm256_max_epi32(a, b); });
    const Quad steps = Quad(_mm_cvttps_epi32(_mm_sqrt_ps(__m128(squares)))) + 1;
    const __m128 factors = to_units / _mm_cvtepi32_ps(__m128i(steps));
    FUSER_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const __m256i bytes = rounded(group.values + 4 * part, factors[part]);
      store(this->levels[part], bytes);
      found[part] = Ints(_mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes));
    }
    const __m128i sums =
        across(found, [](__m256i a, __m256i b) FUSER_LAMBDA { return _mm256_add_epi16(a, b); });
    const Quad centrings = Quad(_mm_mullo_epi16(sums, _mm_set1_epi16(-kCentre))),
               multiples = steps | steps << 16;
    __builtin_memcpy(this->centring, &centrings, sizeof(this->centring));
    __builtin_memcpy(this->multiple, &multiples, sizeof(this->multiple));
    const Quad totals = Quad(_mm_madd_epi16(sums, __m128i(multiples)));
    this->scale = range * (1 / kUnits);
    this->negated_sum = float(totals[0] + totals[1] + totals[2] + totals[3]) * -this->scale;
    return true;
  }

 private:
  using Quad = int32_t __attribute__((vector_size(16)));

  // Narrow codes seldom need a coarser step than the finest, so that is tried first. A half's sum of
  // magnitudes bounds its product.
  FUSER_INLINE void write_one_part(const Floats* values, float range) {
    constexpr int kMost = 32767 / kCentre;
    __m256i bytes = rounded(values, kLargestByte / range);
    if constexpr (16 * kLargestByte > kMost) {
      const uint32_t sizes = halves(_mm256_abs_epi8(bytes));
      if (const int most = int(greater(sizes >> 16, sizes & 0xFFFF)); most > kMost) {
        range *= float(most + 8) / (kMost - 8);  // rounding moves a sum by 8 at most
        bytes = rounded(values, kLargestByte / range);
      }
    }
    store(this->levels[0], bytes);
    const uint32_t sums = halves(bytes);
    const int low = int16_t(sums), high = int16_t(sums >> 16);
    this->centring[0] = uint16_t(low * -kCentre) | uint32_t(high * -kCentre) << 16;
    this->multiple[0] = 0x00010001;
    this->scale = range * (1.0f / kLargestByte);
    this->negated_sum = float(low + high) * -this->scale;
  }

  // The sum of each half's 16 bytes.
  static FUSER_INLINE uint32_t halves(__m256i bytes) {
    const Ints pairs = Ints(_mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes));
    __m128i sums = _mm_add_epi16(low_lanes(pairs), high_lanes(pairs));
    sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0x4E));
    return _mm_cvtsi128_si32(_mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0xB1)));
  }

  static FUSER_INLINE Floats neighbours(Floats x) { return _mm256_permute_ps(x, 0xB1); }

  // The largest lane is the square of the finest step that a part allows.
  static FUSER_INLINE Floats squared_steps(const Floats* values, float to_units, float per_square) {
    Floats most{}, squares{};
    FUSER_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Floats x = values[i] * to_units, square = x * x, pair = x + neighbours(x);
      most = larger(most, Bits == 8 ? larger(square, pair * pair) : square);
      squares += square;
    }
    squares += neighbours(squares);
    squares += Floats(_mm256_permute2f128_ps(squares, squares, 1));
    return larger(most * (1.0f / (kLargestByte * kLargestByte)), squares * per_square);
  }

  static FUSER_INLINE __m256i rounded(const Floats* values, float factor) {
    __m256i whole[4];
    FUSER_UNROLL
    for (int i = 0; i < 4; ++i) whole[i] = _mm256_cvtps_epi32(values[i] * factor);
    const __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]), _mm256_packs_epi32(whole[2], whole[3]));
    return _mm256_permutevar8x32_epi32(bytes, __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7}));
  }

  // Lane i of the result is all lanes of x[i], joined.
  template <class Join>
  static FUSER_INLINE __m128i across(const Ints (&x)[4], Join join) {
    const auto halved = [&](Ints a, Ints b) FUSER_LAMBDA {
      return join(_mm256_unpacklo_epi32(__m256i(a), __m256i(b)),
                  _mm256_unpackhi_epi32(__m256i(a), __m256i(b)));
    };
    const __m256i first = halved(x[0], x[1]), second = halved(x[2], x[3]);
    const __m256i all = join(_mm256_unpacklo_epi64(first, second), _mm256_unpackhi_epi64(first, second));
    return low_lanes(Ints(join(all, _mm256_permute2x128_si256(all, all, 1))));
  }
};

template <int Group>
struct Bounded {
  using Record = BoundedRecord<Group>;
  using Source = PanelSource<ByteDots<8, Group>>;
  static constexpr int kSteps = Record::kPart / 4;

  template <int Rows>
  struct Micro {
    using Sums = Ints[Rows][kVectors];

    static void multiply(const Span& span, const uint8_t* records, float* strip) {
      Source source(span);
      Totals<Rows, kVectors, false> totals(strip);
      const bool centred = Source::is_centred(span.layout->zero_point);
      const auto* record = reinterpret_cast<const Record*>(records);
      for (int64_t left = span.groups; left > 0; --left, record += Rows, source.next()) {
        source.prefetch_ahead();
        Sums sums, earlier;
        FUSER_UNROLL
        for (int part = 0; part < Record::kParts; ++part) {
          dot(source, record, part, sums);
          if (part > 0) each(sums, [&](int r, int v) FUSER_LAMBDA { return sums[r][v] + earlier[r][v]; });
          if (part + 1 == Record::kParts) break;
          each(sums, [&](int r, int v) FUSER_LAMBDA { return earlier[r][v] = sums[r][v]; });
          leave_in_memory(earlier);
        }
        Floats dots[Rows][kVectors];
        each(dots, [&](int r, int v) FUSER_LAMBDA { return to_floats(sums[r][v]); });
        each(dots, [&](int r, int v) FUSER_LAMBDA { return dots[r][v] * record[r].scale; });
        if (!centred) {
          each(dots, [&](int r, int v) FUSER_LAMBDA {
            return fma(source.zero(v), splat(record[r].negated_sum), dots[r][v]);
          });
        }
        FUSER_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Floats scale = source.scale(v);
          FUSER_UNROLL
          for (int r = 0; r < Rows; ++r) totals.add(r, v, dots[r][v], scale);
        }
      }
    }

    static FUSER_INLINE void dot(const Source& source, const Record* record, int part, Sums& sums) {
      FUSER_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        Words codes[kVectors];
        FUSER_UNROLL
        for (int v = 0; v < kVectors; ++v) codes[v] = source.codes(part * kSteps + step, v);
        each(sums, [&](int r, int v) FUSER_LAMBDA {
          const Ints before = step ? sums[r][v] : Ints(splat_word(record[r].centring[part]));
          return dot_small(before, codes[v], splat_word(load<uint32_t>(record[r].levels[part] + 4 * step)));
        });
      }
      each(sums, [&](int r, int v) FUSER_LAMBDA {
        return Ints(_mm256_madd_epi16(__m256i(sums[r][v]), __m256i(splat_word(record[r].multiple[part]))));
      });
    }

    template <class Vector, class Step>
    static FUSER_INLINE void each(Vector (&results)[Rows][kVectors], Step step) {
      FUSER_UNROLL
      for (int r = 0; r < Rows; ++r) {
        Vector row[kVectors];
        FUSER_UNROLL
        for (int v = 0; v < kVectors; ++v) row[v] = step(r, v);
        FUSER_UNROLL
        for (int v = 0; v < kVectors; ++v) pin(row[v]), results[r][v] = row[v];
      }
    }
  };

  static Kernel kernel(const Layout& layout) {
    return (layout.bits == 5 ? kernel_of<5> : layout.bits == 6 ? kernel_of<6> : kernel_of<8>)(layout);
  }

  template <int Bits>
  static Kernel kernel_of(const Layout& layout) {
    Kernel kernel = kernel_reading<BoundedQuantizer<Bits, Group>>();
    kernel.code_norm = layout.code_norm;
    set_unpacking<PackedSource<Bits, Group>>(kernel);
    set_rows<Micro, kIntegerPanelRows>(kernel);
    return kernel;
  }
};

}  // namespace
}  // namespace fuser
