// The kernels of kernel.h.
#pragma once

#include "layers/activation/micro.h"
#include "layers/matmul/micro/exact.h"
#include "layers/matmul/micro/gather.h"
#include "layers/matmul/micro/integer.h"
#ifdef FUSER_SHORT_DOTS
#include "layers/matmul/micro/bounded.h"
#include "layers/matmul/micro/shorts.h"
#endif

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

inline Kernel best_integer_kernel(const Layout& layout, Accuracy accuracy, Algorithm algorithm) {
  const bool has_norm = layout.code_norm && accuracy == Accuracy::kInt8 && algorithm == Algorithm::kPanel;
  if constexpr (kWideSmallDots) {
    if (has_norm) return layout.block_size == 32 ? long_kernel<32>() : long_kernel<64>();
  }
#if defined(FUSER_SHORT_DOTS)
  if (has_norm && layout.code_norm <= kLargestUsefulNorm) {
    return (layout.block_size == 32   ? Bounded<32>::kernel
            : layout.block_size == 64 ? Bounded<64>::kernel
                                      : Bounded<128>::kernel)(layout);
  }
  if (accuracy == Accuracy::kInt16 && algorithm == Algorithm::kPanel && !layout.codebook.used) {
    return short_kernel(layout);
  }
#elif defined(FUSER_SLOW_TABLES)  // Looking bytes up one by one pays only where a panel serves many rows.
  if (layout.codebook.used && algorithm == Algorithm::kStream) return exact_kernel(layout, algorithm);
#endif
  return integer_kernel(layout, accuracy, algorithm);
}

inline MatmulKernels matmul_kernels() { return {exact_kernel, best_integer_kernel, finish, gather}; }

}  // namespace
}  // namespace fuser
