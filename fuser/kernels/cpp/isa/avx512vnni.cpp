// The 256-bit form of AVX-512 VNNI, for processors that lack AVX-VNNI. The float kernels are AVX2's.
#define FUSER_DPBUSD _mm256_dpbusd_epi32
#include "simd/x86.h"

#include "matmul/micro/integer.h"

fuser::KernelSet fuser::avx512vnni_kernels() {
  KernelSet kernels = avx2_kernels();
  kernels.product.integer = integer_kernel;
  return kernels;
}
