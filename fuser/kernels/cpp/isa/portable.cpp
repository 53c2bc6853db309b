#include "simd/portable.h"

#include "isa/kernels.h"

fuser::KernelSet fuser::portable_kernels() { return all_kernels(); }
