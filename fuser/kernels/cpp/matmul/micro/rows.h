// Rows of activations in, rows of results out.
#pragma once

#include "matmul/micro/tile.h"

namespace fuser {
namespace {

// The bits of 2^100. Below it, no sum of codes times activations overflows before it is scaled.
constexpr int32_t kLargestOrdinary = (127 + 100) << 23;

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

// Has Record::write turn each group of a row into a record; the last group is padded with zeros.
template <class Record>
bool prepare_row(const void* row, bool half, int64_t k, uint8_t* records, int64_t stride) {
  constexpr int kGroup = Record::kGroup;
  const int64_t size = half ? 2 : 4;
  uint8_t padded[4 * kGroup] = {};
  for (int64_t start = 0; start < k; start += kGroup) {
    const uint8_t* from = static_cast<const uint8_t*>(row) + start * size;
    if (k - start < kGroup) {
      __builtin_memcpy(padded, from, (k - start) * size);
      from = padded;
    }
    Activations<kGroup> group;
    FUSER_UNROLL
    for (int i = 0; i < group.kCount; ++i) group.values[i] = load_reals(from, i, half);
    if (!reinterpret_cast<Record*>(records + start / kGroup * stride)->write(group)) return false;
  }
  return true;
}

template <class Record>
Kernel kernel_reading() {
  Kernel kernel{};
  kernel.group = Record::kGroup;
  kernel.record_bytes = sizeof(Record);
  kernel.prepare = prepare_row<Record>;
  return kernel;
}

inline void store_row(const float* sums, int64_t count, const void* bias, bool half_bias, void* out,
                      bool half_out) {
  const int64_t vectors = count / kLanes;
  auto* bytes = static_cast<uint8_t*>(out);
  for (int64_t v = 0; v < vectors; ++v) {
    Floats x = load<Floats>(sums + v * kLanes);
    if (bias) x += load_reals(static_cast<const uint8_t*>(bias), v, half_bias);
    half_out ? store_halves(bytes + v * (kVectorBytes / 2), x) : store(bytes + v * kVectorBytes, x);
  }
  for (int64_t i = vectors * kLanes; i < count; ++i) {
    store_scalar(out, i, half_out, bias ? sums[i] + load_scalar(bias, i, half_bias) : sums[i]);
  }
}

}  // namespace
}  // namespace fuser
