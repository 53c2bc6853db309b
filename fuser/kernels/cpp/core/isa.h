// The code of one instruction set as the drivers see it, and which of the sets this processor runs.
//
// Only plain data and constants belong in this header and in the kernel.h files that it includes. An inline
// function would be compiled once per instruction set, and the linker would keep any one copy, perhaps one
// that this processor cannot run.
#pragma once

#include "kinds.h"  // written by CMakeLists.txt: each kind's kernel.h, and FUSER_KINDS

namespace fuser {

struct KernelSet {
#define FUSER_MEMBER(Kind, kind) Kind##Kernels kind;
  FUSER_KINDS(FUSER_MEMBER)
#undef FUSER_MEMBER
  void (*convert)(Reals x, Results y, int64_t count);
};

// Each of these comes from a file in isa/.
KernelSet portable_kernels();
KernelSet avx2_kernels();
KernelSet avxvnni_kernels();
KernelSet avx512vnni_kernels();
KernelSet neon_kernels();

struct Isa {
  int index;  // below isa_count()
  const char* name;
  const char* obstacle;  // why it cannot run here, or null
  KernelSet kernels;
};

int isa_count();

// Throws if the name is unknown or the instruction set cannot run.
const Isa& isa_named(const char* name);

// The one that ONNX_FUSER_ISA pins, or else the best that runs.
const Isa& default_isa();

}  // namespace fuser
