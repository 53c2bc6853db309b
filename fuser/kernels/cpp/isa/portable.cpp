#include "simd/portable.h"

#include "isa/layer.h"
#include "matmul/micro/exact.h"
#include "matmul/micro/integer.h"

fuser::KernelSet fuser::portable_kernels() {
  return {{exact_kernel, integer_kernel, store_row}, layer_kernels()};
}
