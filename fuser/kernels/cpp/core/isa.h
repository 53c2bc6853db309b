// Which instruction sets this library holds, and which of them this processor runs.
#pragma once

#include <string_view>

#include "core/kernel_set.h"

namespace fuser {

constexpr int kIsaCount = 5;

struct Isa {
  int index;
  const char* name;
  const char* obstacle;  // why it cannot run here, or null
  KernelSet kernels;
};

// Throws if the name is unknown or the instruction set cannot run.
const Isa& isa_named(std::string_view name);

// The one that ONNX_FUSER_ISA pins, or else the best that runs.
const Isa& default_isa();

}  // namespace fuser
