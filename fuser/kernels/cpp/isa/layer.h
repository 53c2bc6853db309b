// The kernels of a layer's other operators. Include one instruction set's header from simd/ first.
#pragma once

#include "activation/micro.h"
#include "attention/micro/kernels.h"
#include "norm/micro.h"
#include "rotary/micro.h"

namespace fuser {
namespace {

inline LayerKernels layer_kernels() { return {convert, normalize, activate, rotate, attention_kernels()}; }

}  // namespace
}  // namespace fuser
