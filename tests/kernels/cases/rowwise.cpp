// Norms, activations and rotary embeddings, on rows of every length around a few vectors.
#include <numeric>

#include "cases.h"

using namespace fuser;

namespace {

constexpr double kTolerance = 2e-6;

void check_norm(const Isa& isa, int64_t size, ElementType type, bool centred) {
  const Array x(size, type), residual(size, type), gain(size, kSingle), bias(size, kSingle);
  Array sum(size, type), y(size, type);
  isa.kernels.norm.normalize({centred, 0.01f, 0.125f, 0, gain.reals(), bias.reals()}, x.reals(),
                             residual.reals(), sum.results(), y.results(), size);
  std::vector<double> values(size);
  for (int64_t i = 0; i < size; ++i) values[i] = x[i] + residual[i];
  judge(isa, "the sum of a norm", sum.values(), values, kTolerance, type);

  values = sum.values();
  const double mean = centred ? std::accumulate(values.begin(), values.end(), 0.0) / size : 0;
  for (double& value : values) value -= mean;
  const double square = std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / size;
  for (int64_t i = 0; i < size; ++i)
    values[i] = values[i] / (std::sqrt(square + 0.01) + 0.125) * gain[i] + bias[i];
  judge(isa, "a norm", y.values(), values, kTolerance, type);
}

void check_activation(const Isa& isa, int64_t size, ElementType type, Nonlinearity function) {
  Array gate(size, type, 8), up(size, type), y(size, type);
  gate.set(0, 1);
  if (size > 2) gate.set(size - 1, NAN);
  isa.kernels.activation.activate({function, 1.5f}, gate.reals(), up.reals(), y.results(), size);
  std::vector<double> expected(size);
  for (int64_t i = 0; i < size; ++i) {
    const double x = gate[i], relu = x < 0 ? 0 : x;
    const double all[] = {x / (1 + std::exp(-1.5 * x)), x * std::erfc(-x / std::sqrt(2)) / 2,
                          x * (1 + std::tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))) / 2, relu,
                          relu * relu};
    expected[i] = all[int(function)] * up[i];
  }
  judge(isa, "activation " + std::to_string(int(function)), y.values(), expected, kTolerance, type);
}

void check_rotary(const Isa& isa, int64_t pairs, ElementType type, bool interleaved, bool per_feature) {
  const int64_t size = 2 * pairs + pick({0, 3}), entries = per_feature ? 2 * pairs : pairs;
  const Array x(size, type), cos(entries, type), sin(entries, type);
  Array y(size, type);
  const bool at_end = pick({0, 1}), in_place = interleaved && pick({0, 1});
  isa.kernels.rotary.rotate({2 * pairs, at_end, interleaved, in_place, per_feature}, x.reals(), cos.reals(),
                            sin.reals(), y.results(), size);
  std::vector<double> expected = x.values();
  const int64_t start = at_end ? size - 2 * pairs : 0;
  for (int64_t i = 0; i < pairs; ++i) {
    const int64_t first = start + (interleaved ? 2 * i : i), second = first + (interleaved ? 1 : pairs);
    const int64_t a = in_place ? 2 * i : i, b = in_place ? a + 1 : a + pairs;
    expected[start + a] = x[first] * cos[per_feature ? a : i] - x[second] * sin[per_feature ? a : i];
    expected[start + b] = x[second] * cos[per_feature ? b : i] + x[first] * sin[per_feature ? b : i];
  }
  judge(isa, "rotary", y.values(), expected, kTolerance, type);
}

}  // namespace

void check_rowwise(const Isa& isa) {
  for (int64_t size = 1; size <= 70; ++size) {
    for (ElementType type : {kSingle, kHalf}) {
      for (bool centred : {false, true}) check_norm(isa, size, type, centred);
      for (int function = 0; function < 5; ++function)
        check_activation(isa, size, type, Nonlinearity(function));
      for (int form = 0; form < 4; ++form) check_rotary(isa, size, type, form & 1, form & 2);
    }
  }
}
