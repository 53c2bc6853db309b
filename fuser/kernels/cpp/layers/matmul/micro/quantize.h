// Activations as one or two planes of int8, with a scale per group.
//
//   int8:   value = scale * plane 0
//   int16:  value = scale * (254 * plane 0 + plane 1), where plane 1 is what rounding left over
//
// No plane holds -128, so a value's sign can be flipped. Groups are at most 32 long whatever the block
// size: an outlier coarsens only its 31 neighbours, and sums of nibbles fit 16 bits.
#pragma once

#include "layers/matmul/micro/rows.h"

namespace fuser {
namespace {

constexpr int kLargestByte = 127;
constexpr int16_t kPlaneRatio = 2 * kLargestByte;
// The bits of 2^-110. Below it, the step between a group's levels would be a subnormal number.
constexpr int32_t kSmallestRange = (127 - 110) << 23;

// One shift and mask takes four codes from a word, a byte apart. The activations are put in that order,
// so that the weights need no shuffling: at 4 bits, 0 2 4 6, then 1 3 5 7.
template <int Bits>
FUSER_INLINE Bytes16 extraction_order() {
  if (Bits == 2) return Bytes16{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  if (Bits == 4) return Bytes16{0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
  return Bytes16{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
}

template <int Bytes, int Planes>
struct Quantized {
  uint8_t planes[Planes][Bytes];
  float scale;
  float negated_sum;  // of the values before scaling: a whole number, held exactly
  // What the default zero point adds to a dot product: before it is scaled, or else after.
  union {
    int32_t centring;
    float scaled_centring;
  };
};

// Whether a group's products with such codes are summed in 32 bits.
constexpr bool has_wide_sums(int bits) { return bits > 4 || kWideSmallDots; }

// Where a sum cannot start from the centring, adding it as an integer takes one more operation. Only int16
// needs that precision.
constexpr bool centres_after_scaling(bool wide_sums, int planes) { return !wide_sums && planes == 1; }

// The magnitude that a group's largest level stands for. 0 if integers cannot carry the group.
template <int Group>
FUSER_INLINE float range_of(const Activations<Group>& group) {
  const int32_t most = group.magnitude_bits();
  const int32_t bits = most == 0                                          ? kSmallestRange
                       : most < kSmallestRange || most > kLargestOrdinary ? 0
                                                                          : most;
  return load<float>(&bits);
}

// For codes of `Bits`, which lie `Spacing` bits apart in the tile's words.
template <int Spacing, int Bits, int Group, int Planes>
struct Quantizer : Quantized<Group, Planes> {
  static constexpr int kGroup = Group;

  FUSER_INLINE bool write(const Activations<Group>& group, const Kernel&) {
    const float range = range_of(group);
    if (range == 0) return false;
    const Floats inverse = splat(kLargestByte / range);

    Ints levels[Planes][Group / kLanes];
    Floats sum{};
    FUSER_UNROLL
    for (int i = 0; i < group.kCount; ++i) {
      const Floats scaled = group.values[i] * inverse, coarse = round_small(scaled);
      levels[0][i] = to_ints(coarse);
      if constexpr (Planes == 2) {
        const Floats fine = round_small((scaled - coarse) * float(kPlaneRatio));
        levels[1][i] = to_ints(fine);
        sum += fma(coarse, splat(kPlaneRatio), fine);
      } else {
        sum += coarse;
      }
    }
    FUSER_UNROLL
    for (int p = 0; p < Planes; ++p) {
      FUSER_UNROLL
      for (int i = 0; i < Group; i += 16) {
        store(this->planes[p] + i, narrow(levels[p] + i / kLanes, extraction_order<Spacing>()));
      }
    }
    this->scale = range * (1.0f / (Planes == 2 ? kLargestByte * kPlaneRatio : kLargestByte));
    this->negated_sum = -sum_lanes(sum);
    const float centring = this->negated_sum * float((1 << (Bits - 1)) - (Bits == 8 ? kByteBias : 0));
    if constexpr (centres_after_scaling(has_wide_sums(Bits), Planes)) {
      this->scaled_centring = centring * this->scale;
    } else {
      this->centring = int32_t(centring);
    }
    return true;
  }
};

}  // namespace
}  // namespace fuser
