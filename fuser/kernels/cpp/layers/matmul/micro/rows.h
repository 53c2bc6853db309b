// Turning rows of activations into records.
#pragma once

#include "layers/matmul/micro/tile.h"

namespace fuser {
namespace {

// The bits of 2^100. Below it, no sum of codes times activations overflows before it is scaled.
constexpr int32_t kLargestOrdinary = (127 + 100) << 23;

// To the nearest whole number, for magnitudes below 2^22.
FUSER_INLINE Floats round_small(Floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

// The nearest whole number from `least` to `most`. NaN gives `least`.
FUSER_INLINE Floats nearest_within(Floats x, float least, float most) {
  return round_small(x > least ? (x < most ? x : splat(most)) : splat(least));
}

// One group of one row, as floats.
template <int Group>
struct Activations {
  static constexpr int kCount = Group / kLanes;
  Floats values[kCount];

  // The bits of the largest magnitude. As integers, NaN sorts above Inf, and Inf above the rest.
  FUSER_INLINE int32_t magnitude_bits() const {
    Ints most = Ints(values[0]) & 0x7FFFFFFF;
    FUSER_UNROLL
    for (int i = 1; i < kCount; ++i) {
      const Ints next = Ints(values[i]) & 0x7FFFFFFF;
      most = next > most ? next : most;
    }
    return max_lane(most);
  }
};

// Activations as they are. Unless `Any`, a group that is not finite, or near overflow, is declined.
template <int Group, bool Any>
struct FloatRecord {
  static constexpr int kGroup = Group;
  float values[Group];

  FUSER_INLINE bool write(const Activations<Group>& group, const Kernel&) {
    FUSER_UNROLL
    for (int i = 0; i < group.kCount; ++i) store(values + i * kLanes, group.values[i]);
    return Any || group.magnitude_bits() <= kLargestOrdinary;
  }
};

// Has Record::write turn each group of a row into a record; the last group is padded with zeros.
template <class Record>
bool prepare_row(const Kernel& kernel, Reals row, int64_t k, uint8_t* records, int64_t stride) {
  constexpr int kGroup = Record::kGroup;
  float padded[kGroup];
  for (int64_t start = 0; start < k; start += kGroup, records += stride) {
    Reals values = from(row, start);
    if (k - start < kGroup) {
      __builtin_memset(padded, 0, sizeof(padded));
      convert(values, into(padded), k - start);
      values = floats(padded);
    }
    Activations<kGroup> group;
    FUSER_UNROLL
    for (int i = 0; i < group.kCount; ++i) group.values[i] = get(values, i * kLanes);
    if (!reinterpret_cast<Record*>(records)->write(group, kernel)) return false;
  }
  return true;
}

template <class Record>
Kernel kernel_reading() {
  Kernel kernel{};
  kernel.tiles = 1;
  kernel.prefetch_lines = prefetch_lines(Record::kGroup);
  kernel.group = Record::kGroup;
  kernel.record_bytes = sizeof(Record);
  kernel.prepare = prepare_row<Record>;
  return kernel;
}

}  // namespace
}  // namespace fuser
