// The kernel of kernel.h.
#pragma once

#include "layers/activation/kernel.h"
#include "simd/arrays.h"
#include "simd/math.h"

namespace fuser {
namespace {

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel where u is negative.
FUSER_INLINE Floats gelu_tanh(Floats x) {
  constexpr double kLinear = 1.5957691216057308;  // 2 * sqrt(2 / pi)
  return x * sigmoid(x * fma(x * x, splat(float(kLinear * 0.044715)), splat(float(kLinear))));
}

FUSER_INLINE Floats relu(Floats x) { return larger(Floats{}, x); }

// Calls `apply` with the function, so that a loop is compiled for each.
template <class Apply>
FUSER_INLINE void with_function(Activation activation, Apply apply) {
  switch (activation.function) {
    case Nonlinearity::kSilu:
      return apply([&](Floats x) FUSER_LAMBDA { return x * sigmoid(x * activation.alpha); });
    case Nonlinearity::kGelu:
      return apply([](Floats x) FUSER_LAMBDA { return x * normal_distribution(x); });
    case Nonlinearity::kGeluTanh:
      return apply([](Floats x) FUSER_LAMBDA { return gelu_tanh(x); });
    case Nonlinearity::kRelu:
      return apply([](Floats x) FUSER_LAMBDA { return relu(x); });
    case Nonlinearity::kRelu2:
      return apply([](Floats x) FUSER_LAMBDA { return relu(x) * relu(x); });
    case Nonlinearity::kNone:
      return apply([](Floats x) FUSER_LAMBDA { return x; });
  }
}

inline void activate(Activation activation, Reals gate, Reals up, Results y, int64_t size) {
  with_function(activation, [&](auto function) FUSER_LAMBDA {
    for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA {
      const Floats value = function(get(gate, i, n));
      put(y, i, up.data ? value * get(up, i, n) : value, n);
    });
  });
}

inline ActivationKernels activation_kernels() { return {activate}; }

}  // namespace
}  // namespace fuser
