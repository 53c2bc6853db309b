// A rotary as the operators take it, in terms of the kernel's.
#pragma once

#include "layers/rotary/kernel.h"

namespace fuser {

struct Pairing : Rotary {
  bool by_quarters;  // each half of the features turns on its own, as for the two axes of an image

  void turn(const RotaryKernels& kernels, Reals x, Reals cos, Reals sin, Results y, int64_t size) const {
    if (!by_quarters) return kernels.rotate(*this, x, cos, sin, y, size);
    Rotary half = *this;
    half.width /= 2;
    const int64_t cut = at_end ? size - half.width : half.width,
                  entry = per_feature ? half.width : half.width / 2;
    kernels.rotate(half, x, cos, sin, y, cut);
    kernels.rotate(half, from(x, cut), from(cos, entry), from(sin, entry), from(y, cut), size - cut);
  }
};

}  // namespace fuser
