// Shares a convolution out among threads.
#pragma once

#include "core/parallel.h"
#include "layers/convolution/kernel.h"

namespace fuser {

// `first` describes the first sequence of a batch.
void convolve(const ConvolutionKernels& kernels, const Executor& executor, const Convolution& first,
              int64_t batch);

}  // namespace fuser
