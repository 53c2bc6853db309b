#include "simd/neon.h"

#include "isa/kernels.h"

fuser::KernelSet fuser::neon_kernels() { return all_kernels(); }
