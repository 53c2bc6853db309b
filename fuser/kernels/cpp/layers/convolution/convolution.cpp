#include "layers/convolution/convolution.h"

#include "core/checks.h"

namespace fuser {
namespace {

Convolution sequence_at(Convolution own, int64_t index) {
  for (Reals* array : {&own.x, &own.before, &own.after})
    *array = from(*array, index * own.tokens * own.x_stride);
  own.y = from(own.y, index * own.tokens * own.channels);
  own.past = from(own.past, index * own.past_length * own.channels);
  own.present = from(own.present, index * own.kept * own.channels);
  if (own.mask) own.mask += index * own.mask_stride;
  return own;
}

}  // namespace

// A task owns its channels' state, and has read it before it writes any.
void convolve(const ConvolutionKernels& kernels, const Executor& executor, const Convolution& first,
              int64_t batch) {
  const int64_t strips = ceil_div(first.channels, kConvolvedChannels);
  const int64_t reach = (first.taps - 1) * first.dilation + std::max<int64_t>(-first.ahead, 0);
  const int64_t depth = std::max({reach, first.past_length, first.kept}) + 1;
  const int64_t values = std::min(first.channels, kConvolvedChannels) * (first.tokens + depth);
  for_rows(executor, batch * strips, values, [&](Range range) {
    float* scratch = task_scratch.reserve<float>((1 + first.taps + depth) * kRingStride);
    for (int64_t index = range.begin; index < range.end; ++index) {
      const int64_t start = index % strips * kConvolvedChannels;
      kernels.convolve(sequence_at(first, index / strips), start,
                       std::min(first.channels - start, kConvolvedChannels), depth, scratch);
    }
  });
}

}  // namespace fuser
