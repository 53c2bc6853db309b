// Bringing the keys and values to where attention reads them.
#pragma once

#include "attention/attention.h"

namespace fuser {

// Writes the fresh keys, turned, and the fresh values after the past ones, wherever there is a `present`.
// Unless `present` is the memory of `past`, its positions after them become zeros.
void append_fresh(const LayerKernels& kernels, const Attention& attention, const Executor& executor);

// Copies one head's `positions` from `past` to `present`, as far as they are valid and not already there.
void copy_past(const Attention& attention, int64_t batch, int64_t head, Range positions);

// The same for all of the past.
void copy_past(const Attention& attention, const Executor& executor);

}  // namespace fuser
