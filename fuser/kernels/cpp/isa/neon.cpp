#include "simd/neon.h"

#include "isa/layer.h"
#include "matmul/micro/exact.h"
#include "matmul/micro/integer.h"

fuser::KernelSet fuser::neon_kernels() {
  return {{exact_kernel, integer_kernel, store_row}, layer_kernels()};
}
