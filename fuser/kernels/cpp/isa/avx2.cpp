#include "simd/x86.h"

#include "isa/kernels.h"
#include "layers/matmul/micro/shorts.h"

fuser::KernelSet fuser::avx2_kernels() {
  KernelSet kernels = all_kernels();
  kernels.matmul.integer = integer_kernel_with_shorts;
  return kernels;
}
