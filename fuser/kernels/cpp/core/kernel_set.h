// The code of one instruction set, as the drivers see it.
//
// Only plain data and constants belong in this header and in the kernel.h files that it includes. An inline
// function would be compiled once per instruction set, and the linker would keep any one copy, perhaps one
// that this processor cannot run.
#pragma once

#include "activation/kernel.h"
#include "attention/kernel.h"
#include "matmul/kernel.h"
#include "norm/kernel.h"
#include "rotary/kernel.h"

namespace fuser {

struct LayerKernels {
  void (*convert)(Reals x, Results y, int64_t count);
  NormalizeRow normalize;
  ActivateRow activate;
  RotateRow rotate;
  AttentionKernels attention;
};

struct KernelSet {
  ProductKernels product;
  LayerKernels layer;
};

KernelSet portable_kernels();
KernelSet avx2_kernels();
KernelSet avxvnni_kernels();
KernelSet avx512vnni_kernels();
KernelSet neon_kernels();

}  // namespace fuser
