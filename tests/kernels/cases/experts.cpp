// Expert blocks, against double precision.
#include "layers/experts/experts.h"

#include "cases.h"

using namespace fuser;

namespace {

enum Format { kSingles, kHalves, kExactCodes, kInt8Codes };

// Random matrices of floats or of 8-bit codes, with their bias.
struct RandomStack {
  Matrices matrices;
  Bytes bytes;
  std::vector<float> bias;
  std::vector<double> dense;  // [experts, n, k]

  RandomStack(Format format, int64_t count, int64_t n, int64_t k, bool biased)
      : bias(biased ? count * n : 0) {
    const ElementType type = half_if(format == kHalves);
    const Layout layout = format >= kExactCodes ? make_layout(k, 8, 32, ZeroPoint::kNone, ScaleType::kFloat32)
                                                : float_layout(k, type);
    const int64_t tiles = ceil_div(n, kTileN);
    bytes.resize(count * tiles * layout.tile_bytes);
    for (int64_t i = 0; i < count * n * k; ++i) {
      const int64_t column = i / k % n, lane = column % kTileN, step = i % k, code = random_bits() % 256;
      uint8_t* tile = &bytes[(i / k / n * tiles + column / kTileN) * layout.tile_bytes];
      dense.push_back(double(code - 128) / 512);
      if (holds_floats(layout)) {
        store_scalar({tile, type}, step * kTileN + lane, float(dense.back()));
      } else {
        uint8_t* block = tile + step / 32 * (layout.code_bytes + layout.trailer_bytes);
        block[(step % 32 / 4 * kTileN + lane) * 4 + step % 4] = uint8_t(code);
        store(block + layout.code_bytes + 4 * lane, 1.0f / 512);
      }
    }
    for (float& value : bias) value = float(uniform(-1, 1));
    const Accuracy accuracy = format == kInt8Codes ? Accuracy::kInt8 : Accuracy::kExact;
    matrices = {layout, accuracy, n, bytes.data(), biased ? bias.data() : nullptr};
  }

  std::vector<double> times(int64_t expert, const std::vector<double>& x) const {
    std::vector<double> y(matrices.n);
    for (int64_t i = 0, row = expert * matrices.n; i < matrices.n; ++i, ++row) {
      y[i] = bias.empty() ? 0 : bias[row];
      for (size_t step = 0; step < x.size(); ++step) y[i] += dense[row * x.size() + step] * x[step];
    }
    return y;
  }
};

void check_block(const Isa& isa, Format format, int64_t rows, bool poisoned) {
  const int64_t count = pick({1, 3}), chosen = pick({1, 2}), k = pick({7, 48, 300});
  const int64_t inner = pick({5, 32, 140}), n = pick({1, 33, 150});
  const bool gated = pick({0, 1, 1}), biased = pick({0, 1}), weights_first = pick({0, 0, 1});
  const RandomStack gate(format, count, inner, k, biased), up(format, count, inner, k, biased);
  const RandomStack down(format, count, n, inner, biased);
  const ElementType type = half_if(format == kHalves);
  Array x(rows * k, type), weights(rows * chosen, type), y(rows * n, type);
  if (poisoned) x.set(0, NAN);
  std::vector<int32_t> ids;
  std::vector<double> expected(rows * n);
  for (int64_t choice = 0; choice < rows * chosen; ++choice) {
    const int64_t expert = ids.emplace_back(random_bits() % count), row = choice / chosen;
    std::vector<double> input;
    for (int64_t i = 0; i < k; ++i) input.push_back(x[row * k + i] * (weights_first ? weights[choice] : 1));
    std::vector<double> gates = gate.times(expert, input);
    const std::vector<double> ups = up.times(expert, input);
    for (int64_t i = 0; i < inner; ++i) {
      const double value = std::min(gates[i], 2.0);
      gates[i] = value / (1 + std::exp(-1.5 * value)) * (gated ? std::clamp(ups[i], -1.0, 2.0) + 1 : 1);
    }
    const std::vector<double> result = down.times(expert, gates);
    for (int64_t i = 0; i < n; ++i)
      expected[row * n + i] += result[i] * (weights_first ? 1 : weights[choice]);
  }
  const Gating gating{{Nonlinearity::kSilu, 1.5f}, {-INFINITY, 2}, {-1, 2}, 1};
  run_experts(isa,
              {count, gate.matrices, gated ? up.matrices : Matrices{}, down.matrices, gating, weights_first},
              {rows, chosen, x.reals(), ids.data(), weights.reals(), y.results()}, pool_executor(3));
  judge(isa, "experts on " + std::to_string(rows) + " rows in format " + std::to_string(format), y.values(),
        expected, format == kInt8Codes ? 2.4e-2 : 2e-5, type);
}

}  // namespace

void check_experts(const Isa& isa) {
  for (const Format format : {kSingles, kHalves, kExactCodes, kInt8Codes}) {
    for (const int64_t rows : {2, 5, 13, 31, 160}) check_block(isa, format, rows, rows == 13);
  }
}
