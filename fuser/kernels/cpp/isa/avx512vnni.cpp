// The 256-bit form of AVX-512 VNNI, for processors that lack AVX-VNNI. The float kernels are AVX2's.
#define FUSER_DPBUSD _mm256_dpbusd_epi32
#include "simd/x86.h"

#include "micro/integer.h"

fuser::KernelSet fuser::avx512vnni_kernels() { return {avx2_kernels().exact, integer_kernel, store_row}; }
