#include "simd/portable.h"

#include "isa/kernels.h"

fuser::KernelSet fuser::portable_kernels() {
  KernelSet kernels = all_kernels();
  // Looking bytes up one by one pays only where a panel serves many rows.
  kernels.matmul.integer = [](const Layout& layout, Accuracy accuracy, Algorithm algorithm) {
    return layout.codebook.used && algorithm == Algorithm::kStream
               ? exact_kernel(layout, algorithm)
               : integer_kernel(layout, accuracy, algorithm);
  };
  return kernels;
}
