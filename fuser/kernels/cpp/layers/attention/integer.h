// Attention with its two products in integers.
#pragma once

#include "layers/attention/query_block.h"

namespace fuser {

// Whether it is allowed, and each head has enough queries and keys to repay their rounding.
bool gains_by_integers(const KernelSet& kernels, const Attention& attention);

// The past must be in `present` already.
void attend_in_integers(const KernelSet& kernels, const Attention& attention, const Masks& masks,
                        const Executor& executor);

}  // namespace fuser
