// A depthwise convolution along the tokens, with its state, activation and gates.
#pragma once

#include "layers/activation/kernel.h"

namespace fuser {

// The channels that go through all tokens together. Their taps and their window stay in the L1 cache.
constexpr int64_t kConvolvedChannels = 512;
// The floats from one such row to the next. The gap spreads the rows over the cache's sets.
constexpr int64_t kRingStride = kConvolvedChannels + kCacheLine / 4;

// The arrays of tokens have a row for each, and any but x, weight and y may be absent.
struct Convolution {
  int64_t tokens, channels, taps, dilation;
  int64_t ahead;  // how far the last tap lies after its token. It may be negative
  Activation activation;

  Reals x, before, after;  // y = activation(convolution(x * before) + bias) * after
  int64_t x_stride;        // of those three
  Reals weight, bias;      // [channels, taps] and [channels]
  Results y;

  Reals past;       // [channels, past_length]. Before it, or without it, come zeros
  Results present;  // [channels, kept], which may be the same memory if the lengths are equal
  int64_t past_length, kept;
  bool state_in_rows;  // they are [length, channels]

  const int64_t* mask;  // a token with 0 is skipped, and its result is zeros. It rules out `ahead`
  int64_t mask_stride;  // between the sequences of a batch
};

struct ConvolutionKernels {
  // Of one sequence, for up to kConvolvedChannels channels. `scratch` has room for kRingStride floats for
  // each of the taps, for each of the `depth` last tokens that a tap or the state may need, and for the bias.
  void (*convolve)(const Convolution& convolution, int64_t first, int64_t count, int64_t depth,
                   float* scratch);
};

}  // namespace fuser
