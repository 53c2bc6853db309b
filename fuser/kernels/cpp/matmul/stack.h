// Products with the matrices of a stack, such as the experts that a router picks.
#pragma once

#include <vector>

#include "matmul/gemm.h"

namespace fuser {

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
