// The kernels of kernel.h.
#pragma once

#include "layers/activation/micro.h"
#include "layers/matmul/micro/exact.h"
#include "layers/matmul/micro/gather.h"
#include "layers/matmul/micro/integer.h"

namespace fuser {
namespace {

// From sums to results, in one pass.
inline void finish(const Finishing& given) {
  const Finishing f = given;  // a copy cannot be overwritten by the results, and so stays in registers
  with_function(f.activation, [&](auto function) FUSER_LAMBDA {
    for (int64_t row = 0; row < f.rows; ++row) {
      const int64_t in = row * f.sum_stride, out = row * f.result_stride;
      for_vectors(f.columns, [&](int64_t i, int n) FUSER_LAMBDA {
        const auto biased = [&](const float* sums, Reals bias) FUSER_LAMBDA {
          const Floats x = get(floats(sums), in + i, n);
          return bias.data ? x + get(bias, i, n) : x;
        };
        Floats y = function(biased(f.sums, f.bias));
        if (f.up) y *= biased(f.up, f.up_bias);
        if (f.residual.data) y += get(f.residual, out + i, n);
        put(f.result, out + i, y, n);
      });
    }
  });
}

inline MatmulKernels matmul_kernels() { return {exact_kernel, integer_kernel, finish, gather}; }

}  // namespace
}  // namespace fuser
