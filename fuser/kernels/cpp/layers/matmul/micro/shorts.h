// The int16 panel kernel for AVX2 without VNNI: real int16 activations against codes of 16 bits.
//
// It takes as many multiplies as two planes of int8 do, but half the registers per row, and nothing to join
// afterwards. Integer zero points are subtracted once, as the panel is unpacked.
#pragma once

#include "layers/matmul/micro/integer.h"

namespace fuser {
namespace {

using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));

template <int Group>
struct ShortDots {
  static constexpr int kGroup = Group, kSteps = Group / 2, kAtOnce = 1;
  static constexpr bool kWide = true;
  static constexpr bool outgrows_floats(int) { return true; }

  static FUSER_INLINE Ints dot(Ints sums, const Words* codes, const Words* values) {
    return dot_shorts(sums, *codes, *values);
  }

  static FUSER_INLINE Ints times(Ints sums, int16_t factor) { return sums * factor; }
  static FUSER_INLINE bool is_centred(ZeroPoint kind) { return kind != ZeroPoint::kFloat; }
};

template <int Bits, int Group>
class ShortTile : public TileReader<Bits, Group>, public ShortDots<Group> {
 public:
  FUSER_INLINE explicit ShortTile(const Span& span)
      : TileReader<Bits, Group>(span), centred_(this->is_centred(span.layout->zero_point)) {}

  // Two codes of each column, from the two halves of a word.
  FUSER_INLINE Words codes(int step, int vector) {
    if (step == 0) {
      const Words zero = centred_ ? Words(to_ints(this->zero(vector))) : Words{};
      zeros_[vector] = Shorts(zero | zero << 16);
    }
    constexpr int kStepsPerWord = 16 / spacing(Bits);
    const Words pair =
        this->template fields<16>(step / kStepsPerWord, vector, step % kStepsPerWord * spacing(Bits));
    return Words(Shorts(pair) - zeros_[vector]);
  }

 private:
  bool centred_;
  Shorts zeros_[kVectors] = {};
};

template <int Bits, int Group>
struct ShortQuantizer : Quantized<2 * Group, 1> {
  static constexpr int kGroup = Group;
  static constexpr float kLargest = kLargestByte * kPlaneRatio;  // the levels of two planes

  FUSER_INLINE bool write(const Activations<Group>& group, const Kernel&) {
    const float range = range_of(group);
    if (range == 0) return false;
    const Floats inverse = splat(kLargest / range);
    Floats sum{};
    FUSER_UNROLL
    for (int i = 0; i < group.kCount; i += 2) {
      const Floats first = round_small(group.values[i] * inverse);
      const Floats second = round_small(group.values[i + 1] * inverse);
      sum += first + second;
      store(this->planes[0] + i * kVectorBytes / 2,
            paired(__m256i(to_ints(first)), __m256i(to_ints(second))));
    }
    this->scale = range * (1 / kLargest);
    this->negated_sum = -sum_lanes(sum);
    this->centring = 0;
    return true;
  }

  // Sixteen values in the order of ShortTile's codes: at 4 bits, 0 4, 1 5, 2 6, 3 7.
  static FUSER_INLINE Words paired(__m256i first, __m256i second) {
    if (Bits == 8) {
      first = _mm256_permute4x64_epi64(first, 0xD8);
      second = _mm256_permute4x64_epi64(second, 0xD8);
    }
    const __m256i low = Bits == 2 ? first : _mm256_permute2x128_si256(first, second, 0x20);
    const __m256i high = Bits == 2 ? second : _mm256_permute2x128_si256(first, second, 0x31);
    return (Words(low) & 0xFFFF) | Words(high) << 16;
  }
};

template <int Bits, int Group>
Kernel short_kernel_of() {
  Kernel kernel = kernel_reading<ShortQuantizer<spacing(Bits), Group>>();
  set_panel<ShortTile<Bits, Group>, ShortDots<Group>, 1, kIntegerPanelRows>(kernel);
  return kernel;
}

inline Kernel short_kernel(const Layout& layout) {
  return with_format(layout,
                     [](auto bits, auto group) { return short_kernel_of<bits.value, group.value>(); });
}

}  // namespace
}  // namespace fuser
