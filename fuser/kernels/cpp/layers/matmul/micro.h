// The kernels of kernel.h.
#pragma once

#include "layers/matmul/micro/exact.h"
#include "layers/matmul/micro/finish.h"
#include "layers/matmul/micro/gather.h"
#include "layers/matmul/micro/integer.h"
#ifdef FUSER_SHORT_DOTS
#include "layers/matmul/micro/bounded.h"
#include "layers/matmul/micro/shorts.h"
#endif

namespace fuser {
namespace {

inline Kernel best_integer_kernel(const Layout& layout, Accuracy accuracy, Algorithm algorithm) {
#if defined(FUSER_SHORT_DOTS)
  const bool bounded = layout.code_norm ? layout.code_norm <= kLargestUsefulNorm
                                        : (layout.bits == 5 || layout.bits == 6) && layout.block_size >= 32;
  if (bounded && accuracy == Accuracy::kInt8 && algorithm == Algorithm::kPanel) {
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
