// VNNI changes only the integer dot product; the float kernels are AVX2's.
#ifdef FUSER_EMULATE_VNNI  // for testing on a processor without it
#include <simde/x86/avx512/dpbusd.h>
#define FUSER_DPBUSD simde_mm256_dpbusd_epi32
#else
#define FUSER_DPBUSD _mm256_dpbusd_avx_epi32
#endif
#include "simd/x86.h"

#include "core/isa.h"
#include "layers/attention/micro/integer.h"
#include "layers/matmul/micro/integer.h"

fuser::KernelSet fuser::avxvnni_kernels() {
  KernelSet kernels = avx2_kernels();
  kernels.matmul.integer = integer_kernel;
  kernels.attention.integer = integer_attention();
  return kernels;
}
