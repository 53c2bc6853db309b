// The product: activations times a tiled weight, on threads that the caller owns.
#pragma once

#include <vector>

#include "core/parallel.h"
#include "layers/matmul/plan.h"
#include "layers/matmul/windows.h"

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
  // If given, the rows are these windows of the activations, and there is no norm.
  const Windows* windows = nullptr;
};

// The caller has checked the operands' sizes against `problem`.
void gemm(const Isa& isa, const Problem& problem, const Plan& plan, const Operands& operands,
          const Executor& executor);

// Products with the matrices of a stack, such as the experts that a router picks, in stack.cpp.

// Batch `source` of the activations times matrix `matrix` of the stack is batch `place` of the result.
struct Pick {
  int64_t matrix, source, place;
};

// The weight is the matrices side by side, with no padding between them: one may start inside a tile.
struct Stack {
  Layout layout;
  Accuracy accuracy;
  int64_t m;  // the rows of a batch
  int64_t n;  // the columns of a matrix
  const uint8_t* weight;
  Reals activations;  // [sources, m, k]
  Results result;     // [places, m, n]
};

// Reads only the matrices that are picked, each once for all its rows. It reorders `picks`, which the caller
// has checked against the operands' sizes.
void stack_gemm(const Isa& isa, const Stack& stack, std::vector<Pick>& picks, const Executor& executor);

}  // namespace fuser
