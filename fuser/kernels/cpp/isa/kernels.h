// All the kernels, for the instruction set whose header from simd/ was included first.
#pragma once

#include "kinds_micro.h"  // written by CMakeLists.txt: each kind's micro.h

namespace fuser {
namespace {

inline KernelSet all_kernels() {
#define FUSER_MEMBER(Kind, kind) kind##_kernels(),
  return {FUSER_KINDS(FUSER_MEMBER) convert};
#undef FUSER_MEMBER
}

}  // namespace
}  // namespace fuser
