// The product: activations times a tiled weight, on threads that the caller owns.
#pragma once

#include "core/parallel.h"
#include "matmul/plan.h"

namespace fuser {

// The weight is one or more members side by side, each padded to whole tiles and with a result of its own.
struct Member {
  int64_t n;
  void* result;  // [m, n], of the activations' type
};

struct Operands {
  const void* activations;  // [m, k]
  bool half;
  const uint8_t* weight;
  const void* bias;  // null, or one value for each column of each member, unpadded
  bool half_bias;
  const Member* members;
};

// The caller has checked the operands' sizes against `problem`.
void gemm(const Isa& isa, const Problem& problem, const Plan& plan, const Operands& operands,
          const Executor& executor);

}  // namespace fuser
