#include "simd/portable.h"

#include "micro/exact.h"
#include "micro/integer.h"

fuser::KernelSet fuser::portable_kernels() { return {exact_kernel, integer_kernel, store_row}; }
