#include "simd/x86.h"

#include "micro/exact.h"
#include "micro/integer.h"

fuser::KernelSet fuser::avx2_kernels() { return {exact_kernel, integer_kernel, store_row}; }
