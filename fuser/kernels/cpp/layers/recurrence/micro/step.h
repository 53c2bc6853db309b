// One token on one head's state, in the layout that the model has. The state comes from memory once.
#pragma once

#include "simd/arrays.h"

namespace fuser {
namespace {

// The arrays can be read, and `y` written, in whole vectors.
struct Token {
  const float *query, *key, *value;
  const float* factors;  // one for each place of the key
  float rate;
  float* y;
};

// Some columns of a state that is [key_size, value_size]. Only a lone vector may have fewer than all `lanes`.
template <int Vectors>
FUSER_INLINE void step_columns(const RecurrenceForm& form, const Token token, const float* past,
                               float* present, int64_t column, int lanes) {
  const int64_t rows = form.key_size, stride = form.value_size;
  Floats updates[Vectors] = {}, sums[Vectors] = {};
  for (int64_t i = 0; i < (form.delta ? rows : 0); ++i) {
    const Floats key = splat(token.key[i] * token.factors[i]);
    FUSER_UNROLL
    for (int v = 0; v < Vectors; ++v)
      updates[v] = fma(key, get(floats(past), i * stride + column + v * kLanes, lanes), updates[v]);
  }
  FUSER_UNROLL
  for (int v = 0; v < Vectors; ++v)
    updates[v] = (load<Floats>(token.value + column + v * kLanes) - updates[v]) * token.rate;
  for (int64_t i = 0; i < rows; ++i) {
    // The next columns, as the processor does not follow a walk down the rows.
    if (column + Vectors * kLanes < stride)
      prefetch<greater(Vectors * kVectorBytes / kCacheLine, 1), kToL2>(
          uintptr_t(past + i * stride + column + Vectors * kLanes));
    const Floats key = splat(token.key[i]), query = splat(token.query[i]), factor = splat(token.factors[i]);
    FUSER_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int64_t at = i * stride + column + v * kLanes;
      const Floats state = fma(key, updates[v], get(floats(past), at, lanes) * factor);
      put(into(present), at, state, lanes);
      sums[v] = fma(query, state, sums[v]);
    }
  }
  FUSER_UNROLL
  for (int v = 0; v < Vectors; ++v) store(token.y + column + v * kLanes, sums[v]);
}

// Some rows of a state that is [value_size, key_size].
template <int Rows>
FUSER_INLINE void step_rows(const RecurrenceForm& form, const Token token, const float* past, float* present,
                            int64_t row) {
  const int64_t size = form.key_size, count = form.value_size;
  Floats updates[Rows] = {}, sums[Rows] = {};
  for_vectors(form.delta ? size : 0, [&](int64_t i, int n) FUSER_LAMBDA {
    const Floats key = get(floats(token.key), i, n) * get(floats(token.factors), i, n);
    FUSER_UNROLL
    for (int r = 0; r < Rows; ++r)
      updates[r] = fma(key, get(floats(past), (row + r) * size + i, n), updates[r]);
  });
  FUSER_UNROLL
  for (int r = 0; r < Rows; ++r)
    updates[r] = splat((token.value[row + r] - (form.delta ? sum_lanes(updates[r]) : 0)) * token.rate);
  for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA {
    const Floats key = load<Floats>(token.key + i), query = load<Floats>(token.query + i);
    const Floats factor = get(floats(token.factors), i, n);
    if (row + 3 * Rows <= count)
      prefetch<greater(Rows * kVectorBytes / kCacheLine, 1), kToL1>(
          uintptr_t(past + (row + 2 * Rows) * size + i * Rows));
    FUSER_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats state = fma(key, updates[r], get(floats(past), (row + r) * size + i, n) * factor);
      put(into(present), (row + r) * size + i, state, n);
      sums[r] = fma(query, state, sums[r]);
    }
  });
  FUSER_UNROLL
  for (int r = 0; r < Rows; ++r) token.y[row + r] = sum_lanes(sums[r]);
}

inline void step(const RecurrenceForm& form, const Token& token, const float* past, float* present) {
  constexpr int kRows = 4, kWide = kRegisters / 4;
  const int64_t size = form.value_size;
  int64_t at = 0;
  if (form.values_first || size == 1) {
    for (; at + kRows <= size; at += kRows) step_rows<kRows>(form, token, past, present, at);
    for (; at < size; ++at) step_rows<1>(form, token, past, present, at);
    return;
  }
  for (; at + kWide * kLanes <= size; at += kWide * kLanes)
    step_columns<kWide>(form, token, past, present, at, kLanes);
  for (; at + kWide / 2 * kLanes <= size; at += kWide / 2 * kLanes)
    step_columns<kWide / 2>(form, token, past, present, at, kLanes);
  for (; at < size; at += kLanes)
    step_columns<1>(form, token, past, present, at, int(lesser<int64_t>(size - at, kLanes)));
}

}  // namespace
}  // namespace fuser
