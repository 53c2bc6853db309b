#include "simd/neon.h"

#include "micro/exact.h"
#include "micro/integer.h"

fuser::KernelSet fuser::neon_kernels() { return {exact_kernel, integer_kernel, store_row}; }
