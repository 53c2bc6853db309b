// From sums to results: the bias, the activation, the gate and the residual.
#pragma once

#include "matmul/gemm.h"

namespace fuser {

// Finishes one row of some tiles, and writes it to the members that they belong to. A gated product has the
// up member's sums for the same tiles in `up`. Both arrays are overwritten.
void write_results(const KernelSet& kernels, const Operands& operands, int64_t row, Range tiles, float* sums,
                   float* up);

}  // namespace fuser
