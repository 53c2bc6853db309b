// Activation functions, plain or gated.
#pragma once

#include "core/arrays.h"

namespace fuser {

enum class Nonlinearity { kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kNone };

struct Activation {
  Nonlinearity function = Nonlinearity::kNone;
  float alpha = 1;     // SiLU is x * sigmoid(alpha * x)
  bool rough = false;  // whether a product may give a GELU that is off by 1.5e-4
};

struct ActivationKernels {
  // y = f(gate) * up. `up` may be absent.
  void (*activate)(Activation activation, Reals gate, Reals up, Results y, int64_t size);
};

}  // namespace fuser
