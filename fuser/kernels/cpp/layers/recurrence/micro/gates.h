// What happens to a token's values before they meet the state, and to its results afterwards.
#pragma once

#include "simd/arrays.h"
#include "simd/lanes.h"
#include "simd/math.h"

namespace fuser {
namespace {

FUSER_INLINE Reals row_of(TokenRows rows, int64_t sequence, int64_t token, int64_t column) {
  return from(rows.first, sequence * rows.sequence_stride + token * rows.token_stride + column);
}

FUSER_INLINE Floats exponential(Floats x) {
  const Floats small = exp_nonpositive(-magnitude(x));
  return x > 0.0f ? 1.0f / small : small;
}

// log(1 + e) is 2 atanh(e / (2 + e)), whose series converges fast for e up to 1.
FUSER_INLINE Floats softplus(Floats x) {
  constexpr float kSeries[] = {2.f / 15, 2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2};
  const Floats e = exp_nonpositive(-magnitude(x)), z = e / (e + 2.0f);
  return fma(polynomial(z * z, kSeries), z, larger(Floats{}, x));
}

// From the decay with its bias.
FUSER_INLINE Floats step_of(const RecurrenceForm& form, Floats x) {
  x = larger(splat(form.step_min), form.softplus ? softplus(x) : x);
  return x > form.step_max ? splat(form.step_max) : x;
}

// From the decay with its bias, and from beta, which is 1 if it is absent.
struct Gates {
  Floats step, rate;

  FUSER_INLINE Gates(const Recurrence& r, Floats decay, Floats beta)
      : step(r.decay.first.data ? step_of(r, decay) : splat(1)),
        rate((r.beta.first.data && r.beta_sigmoid ? sigmoid(beta) : beta) * r.beta_scale) {
    if (r.stepped) rate *= step;
  }
};

FUSER_INLINE float sum_of_squares(const float* x, int64_t size) {
  Floats sums[2] = {};
  for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA {
    const Floats value = get(floats(x), i, n), sum = fma(value, value, sums[0]);
    sums[0] = sums[1], sums[1] = sum;
  });
  return sum_lanes(sums[0] + sums[1]);
}

// Zeros follow the values up to `room`, which is whole vectors.
FUSER_INLINE void copy_padded(Reals x, int64_t size, float* to, int64_t room) {
  for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA { store(to + i, get(x, i, n)); });
  for (int64_t i = (size + kLanes - 1) / kLanes * kLanes; i < room; i += kLanes) store(to + i, Floats{});
}

// A query or a key.
inline void load_head(const RecurrenceForm& form, Reals x, bool unit, float scale, float* to, int64_t room) {
  copy_padded(x, form.key_size, to, room);
  if (unit) {
    const float length = __builtin_sqrtf(sum_of_squares(to, room) + form.unit_epsilon);
    const float divisor = length < form.unit_floor ? form.unit_floor : length;
    scale = divisor == 0 ? 0 : scale / divisor;
  }
  if (scale == 1) return;
  for (int64_t i = 0; i < room; i += kLanes) store(to + i, load<Floats>(to + i) * scale);
}

inline void finish(const Recurrence& r, int64_t sequence, int64_t token, int64_t column, float* y,
                   int64_t size) {
  const Reals gate = row_of(r.gate, sequence, token, column), gain = from(r.gain, column);
  const Results to = from(r.y, (sequence * r.tokens + token) * r.heads * r.value_size + column);
  const auto spread = [&] {
    return r.norm_size ? __builtin_sqrtf(sum_of_squares(y, size) / float(size) + r.epsilon) : 1;
  };
  float divisor = r.gate_first ? 1 : spread();
  if (gate.data) {
    const bool is_silu = !r.gate_sigmoid;
    for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA {
      const Floats z = get(gate, i, n), x = get(floats(y), i, n);
      put(into(y), i, (is_silu ? x * z : x) * sigmoid(z), n);
    });
  }
  if (r.gate_first) divisor = spread();
  const float factor = 1 / divisor;
  for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA {
    const Floats x = get(floats(y), i, n) * factor;
    put(to, i, gain.data ? x * get(gain, i, n) : x, n);
  });
}

}  // namespace
}  // namespace fuser
