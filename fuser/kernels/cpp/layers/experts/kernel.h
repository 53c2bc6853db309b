// What the experts' driver needs beside the kernels of the tiled product.
#pragma once

#include "layers/matmul/kernel.h"

namespace fuser {

// A tile of floats holds 16 columns for each step along K, and zeros pad K to a multiple of this.
constexpr int kFloatGroup = 16;

struct Limits {
  float least = -__builtin_inff(), most = __builtin_inff();
};

// activation(clip(gate)) * (clip(up) + up_offset)
struct Gating {
  Activation activation;
  Limits gate, up;
  float up_offset = 0;
};

// Some columns of one row of a product, and their bias, which may be null.
struct Biased {
  const float* sums;
  const float* bias;
};

struct ExpertsKernels {
  // For tiles of floats, which it reads where they lie.
  Kernel (*floats)(ElementType type, Algorithm algorithm);
  // Writes the gating of two products, whose sums are first multiplied by `factor`. `up` may be absent.
  void (*gate)(const Gating& gating, Biased gate, Biased up, float factor, float* inner, int64_t size);
  // totals += result * weight
  void (*add)(Biased result, float weight, float* totals, int64_t size);
};

}  // namespace fuser
