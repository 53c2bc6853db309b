#include "simd/avx512.h"

#include "isa/kernels.h"

fuser::KernelSet fuser::avx512vnni_kernels() { return all_kernels(); }
