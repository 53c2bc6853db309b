// All the kernels, for the instruction set whose header from simd/ was included first.
#pragma once

#include "activation/micro.h"
#include "attention/micro/kernels.h"
#include "matmul/micro/exact.h"
#include "matmul/micro/finish.h"
#include "matmul/micro/gather.h"
#include "matmul/micro/integer.h"
#include "norm/micro.h"
#include "rotary/micro.h"

namespace fuser {
namespace {

inline KernelSet all_kernels() {
  return {{exact_kernel, integer_kernel, finish, gather},
          {convert, normalize, activate, rotate, attention_kernels()}};
}

}  // namespace
}  // namespace fuser
