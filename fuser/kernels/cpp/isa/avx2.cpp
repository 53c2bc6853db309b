#include "simd/x86.h"

#include "micro/exact.h"
#include "micro/shorts.h"

fuser::KernelSet fuser::avx2_kernels() { return {exact_kernel, integer_kernel_with_shorts, store_row}; }
