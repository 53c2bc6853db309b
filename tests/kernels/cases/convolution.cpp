// Short convolutions, with every option drawn independently.
#include "layers/convolution/convolution.h"

#include "cases.h"

using namespace fuser;

namespace {

void check_convolution(const Isa& isa) {
  const ElementType type = half_if(pick({0, 0, 1}));
  const int64_t batch = pick({1, 3}), tokens = pick({0, 1, 2, 13}), channels = pick({1, 7, 16, 37, 531});
  const int64_t taps = pick({1, 2, 3, 4, 5, 9}), dilation = pick({1, 1, 2}), reach = (taps - 1) * dilation;
  const bool gated = pick({0, 1}), has_bias = pick({0, 1}), has_past = pick({0, 1, 1}),
             in_rows = pick({0, 1});
  const bool masked = pick({0, 0, 1}), silu = pick({0, 1});
  const int64_t length = has_past ? pick({1, reach, reach + 1}) : reach, width = channels * (gated ? 3 : 1);
  const int64_t ahead = masked ? 0 : pick({0, 0, reach / 2, reach, -length});
  const Array x(batch * tokens * width, type), weight(channels * taps, type), bias(channels, type);
  Array y(batch * tokens * channels, type), state(batch * channels * length, type);
  const Array past = state;
  std::vector<int64_t> mask(batch * tokens, 1);
  for (int64_t& counts : mask) counts = !masked || pick({0, 1});

  Convolution all{};
  all.tokens = tokens, all.channels = channels, all.taps = taps, all.dilation = dilation, all.ahead = ahead;
  all.x = x.reals(), all.x_stride = width, all.weight = weight.reals(), all.y = y.results();
  all.present = state.results(), all.past_length = all.kept = length, all.state_in_rows = in_rows;
  if (silu) all.activation = {Nonlinearity::kSilu, 1};
  if (gated) all.before = from(all.x, channels), all.after = from(all.x, 2 * channels);
  if (has_bias) all.bias = bias.reals();
  if (has_past) all.past = state.reals();
  if (masked) all.mask = mask.data(), all.mask_stride = tokens;
  convolve(isa.kernels.convolution, pool_executor(2), all, batch);

  std::vector<double> results(batch * tokens * channels), present(batch * channels * length);
  for (int64_t b = 0; b < batch; ++b) {
    for (int64_t c = 0; c < channels; ++c) {
      const auto at = [&](int64_t i) {
        return b * channels * length + (in_rows ? i * channels + c : c * length + i);
      };
      std::vector<double> sequence;
      for (int64_t i = 0; i < length; ++i) sequence.push_back(has_past ? past[at(i)] : 0);
      for (int64_t t = b * tokens; t < (b + 1) * tokens; ++t)
        if (mask[t]) sequence.push_back(x[t * width + c] * (gated ? x[t * width + channels + c] : 1));
      const int64_t size = int64_t(sequence.size());
      for (int64_t i = 0; i < length; ++i) present[at(i)] = sequence[size - length + i];
      for (int64_t t = b * tokens, last = length + ahead; t < (b + 1) * tokens; last += mask[t++]) {
        double sum = has_bias ? bias[c] : 0;
        for (int64_t tap = 0, i = last - reach; tap < taps; ++tap, i += dilation)
          sum += i >= 0 && i < size ? weight[c * taps + tap] * sequence[i] : 0;
        if (silu) sum /= 1 + std::exp(-sum);
        results[t * channels + c] = mask[t] * sum * (gated ? x[t * width + 2 * channels + c] : 1);
      }
    }
  }
  judge(isa, "a convolution", y.values(), results, 2e-5, type);
  judge(isa, "the state of a convolution", state.values(), present, 1e-7, type);
}

}  // namespace

void check_convolutions(const Isa& isa) {
  for (int i = 0; i < 400; ++i) check_convolution(isa);
}
