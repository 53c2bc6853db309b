#include "simd/x86.h"

#include "isa/layer.h"
#include "matmul/micro/exact.h"
#include "matmul/micro/shorts.h"

fuser::KernelSet fuser::avx2_kernels() {
  return {{exact_kernel, integer_kernel_with_shorts, store_row}, layer_kernels()};
}
