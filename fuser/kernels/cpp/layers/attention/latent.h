// Latent attention: the cache holds a short vector for each token, of which a matrix makes every head's key
// and value.
#pragma once

#include "layers/attention/attention.h"
#include "layers/matmul/plan.h"

namespace fuser {

// The matrix has a row for each feature that it makes: a head's keys, its values, and so on for the next.
struct Expansion {
  Reals rows;            // absent if the matrix is tiled
  const uint8_t* tiles;  // then a row is a column of this weight
  Layout layout;
  Accuracy accuracy;
  const Isa* isa;
};

// The values of `a` are the latents, and its keys the last features of every head's key. The fresh ones are
// in their presents already.
void attend_latent(const KernelSet& kernels, const Attention& a, const Executor& executor);

}  // namespace fuser
