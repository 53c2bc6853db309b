// The product: activations times a tiled weight, on threads that the caller owns.
#pragma once

#include "core/parallel.h"
#include "matmul/plan.h"

namespace fuser {

// The weight is one or more members side by side, each padded to whole tiles and with a result of its own.
struct Member {
  int64_t n;
  Results result;  // [m, n]
};

// result = activation(norm(activations) * weight + bias) + residual
struct Operands {
  Reals activations;  // [m, k]
  const uint8_t* weight;
  Reals bias;  // absent, or one value for each column of each member, unpadded
  const Member* members;
  const Norm* norm = nullptr;
  Activation activation = {};
  // If so, the weight is a gate and an up member of one width. `members` lists only their one result.
  bool gated = false;
  Reals residual = {};  // absent, or shaped like the only result
};

// The caller has checked the operands' sizes against `problem`.
void gemm(const Isa& isa, const Problem& problem, const Plan& plan, const Operands& operands,
          const Executor& executor);

}  // namespace fuser
