// The kernel of kernel.h.
#pragma once

#include "simd/arrays.h"
#include "simd/lanes.h"

namespace fuser {
namespace {

// The mean of term(x[i]). Several chains hide the latency of an addition, and lose less to rounding.
template <class Term>
FUSER_INLINE float mean_of(Reals x, int64_t size, Term term) {
  constexpr int kChains = 4;
  Floats sums[kChains] = {};
  int64_t done = 0;
  for (; done + kChains * kLanes <= size; done += kChains * kLanes) {
    FUSER_UNROLL
    for (int chain = 0; chain < kChains; ++chain) sums[chain] += term(get(x, done + chain * kLanes));
  }
  for_vectors(size - done, [&](int64_t i, int n)
                               FUSER_LAMBDA { sums[0] += first_lanes(term(get(x, done + i, n)), n, 0); });
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / float(size);
}

inline void normalize(const Norm& norm, Reals x, Reals residual, Results sum, Results y, int64_t size) {
  if (residual.data) {
    for_vectors(size,
                [&](int64_t i, int n) FUSER_LAMBDA { put(sum, i, get(x, i, n) + get(residual, i, n), n); });
    x = reading(sum);
  }
  const float mean = norm.centred ? mean_of(x, size, [](Floats v) FUSER_LAMBDA { return v; }) : 0;
  const float square = mean_of(x, size, [&](Floats v) FUSER_LAMBDA { return (v - mean) * (v - mean); });
  const float spread = __builtin_sqrtf(square + norm.epsilon) + norm.offset;
  const float divisor = spread < norm.floor ? norm.floor : spread;
  const Reals gain = norm.gain, bias = norm.bias;
  for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA {
    Floats value = (get(x, i, n) - mean) / divisor;
    if (gain.data) value *= get(gain, i, n);
    if (bias.data) value += get(bias, i, n);
    put(y, i, value, n);
  });
}

inline NormKernels norm_kernels() { return {normalize}; }

}  // namespace
}  // namespace fuser
