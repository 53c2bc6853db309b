// From sums to results, in one pass.
#pragma once

#include "layers/activation/micro.h"
#include "layers/matmul/kernel.h"

namespace fuser {
namespace {

// Minimax fits of (gelu(x) / x - 1 / 2) / x in x^2, which pass 1 / 2 just before x is 4.
constexpr float kRoughGelu[] = {-4.769794e-10f,   5.38330909e-08f, -2.42136252e-06f, 5.93302466e-05f,
                                -0.000901295745f, 0.00913618132f,  -0.0653118044f,   0.39841941f};
constexpr float kRoughGeluTanh[] = {-1.14088128e-09f, 9.64824096e-08f, -3.53254973e-06f, 7.43303317e-05f,
                                    -0.00101182109f,  0.00955853611f,  -0.0659870654f,   0.398609102f};

// As with_function, but a rough GELU takes no exponential and no division.
template <class Apply>
FUSER_INLINE void with_allowed_function(Activation activation, Apply apply) {
  const bool tanh = activation.function == Nonlinearity::kGeluTanh;
  if (!activation.rough || (!tanh && activation.function != Nonlinearity::kGelu))
    return with_function(activation, apply);
  const auto& series = tanh ? kRoughGeluTanh : kRoughGelu;
  Floats most = splat(4), least = -most, zero{};
  pin(most), pin(least), pin(zero);  // GCC compares and blends with constants, where one instruction would do
  apply([&](Floats x) FUSER_LAMBDA {
    const Floats near = larger(x < most ? x : most, least);
    return x * larger(fma(polynomial(near * near, series), near, splat(0.5f)), zero);
  });
}

// Some vectors of a row, each of `n` values. They share the tests for what is present, and of which type.
template <int Count>
struct Run {
  int n;
  Floats values[Count];

  FUSER_INLINE Run(const float* sums, int lanes) : n(lanes) {
    FUSER_UNROLL
    for (int v = 0; v < Count; ++v) values[v] = get(floats(sums), v * kLanes, n);
  }

  FUSER_INLINE void add(Reals terms, int64_t at) {
    if (!terms.data) return;
    with_element_type(terms.type, [&](auto type) FUSER_LAMBDA {
      FUSER_UNROLL
      for (int v = 0; v < Count; ++v) values[v] += get({terms.data, type.value}, at + v * kLanes, n);
    });
  }

  FUSER_INLINE void write(Results result, int64_t at) const {
    with_element_type(result.type, [&](auto type) FUSER_LAMBDA {
      FUSER_UNROLL
      for (int v = 0; v < Count; ++v) put({result.data, type.value}, at + v * kLanes, values[v], n);
    });
  }
};

template <int Count, class Function>
FUSER_INLINE void finish_run(const Finishing& f, Function function, int64_t row, int64_t column, int n) {
  const int64_t in = row * f.sum_stride + column, out = row * f.result_stride + column;
  Run<Count> y(f.sums + in, n);
  y.add(f.bias, column);
  FUSER_UNROLL
  for (int v = 0; v < Count; ++v) y.values[v] = function(y.values[v]);
  if (f.up) {
    Run<Count> up(f.up + in, n);
    up.add(f.up_bias, column);
    FUSER_UNROLL
    for (int v = 0; v < Count; ++v) y.values[v] *= up.values[v];
  }
  y.add(f.residual, out);
  y.write(f.result, out);
}

inline void finish(const Finishing& given) {
  constexpr int kRun = 4;
  const Finishing f = given;  // a copy cannot be overwritten by the results, and so stays in registers
  const int64_t whole = f.columns - f.columns % (kRun * kLanes);
  with_allowed_function(f.activation, [&](auto function) FUSER_LAMBDA {
    for (int64_t row = 0; row < f.rows; ++row) {
      for (int64_t i = 0; i < whole; i += kRun * kLanes) finish_run<kRun>(f, function, row, i, kLanes);
      for (int64_t i = whole; i < f.columns; i += kLanes)
        finish_run<1>(f, function, row, i, int(lesser<int64_t>(kLanes, f.columns - i)));
    }
  });
}

}  // namespace
}  // namespace fuser
