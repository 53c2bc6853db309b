// Runs every kernel of the named instruction sets against a double-precision product, for builds that
// Python cannot load: under sanitizers, or for another architecture. See .ci/kernels.
//
// Every buffer is exactly as large as it must be, so that AddressSanitizer sees any overrun.
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include "matmul/gather.h"
#include "matmul/gemm.h"
#include "core/half.h"
#include "core/pool.h"

using namespace fuser;

namespace {

using Bytes = std::vector<uint8_t>;

enum class Values { kRandom, kHighest, kLowest, kNotFinite };

struct Case {
  int64_t m, k;
  std::vector<int64_t> widths;
  int bits;
  int64_t block_size;
  ZeroPoint zero_point;
  bool half;
  int64_t split_k;
  Values values;
};

std::mt19937 random_bits(2024);

double uniform(double low, double high) { return low + (high - low) * (random_bits() / 0x1p32); }

// Stores `value`, and gives it back as it was rounded.
double put(uint8_t* values, int64_t index, bool half, double value) {
  store_scalar(values, index, half, float(value));
  return load_scalar(values, index, half);
}

struct Inputs {
  Layout layout;
  int64_t tiles = 0;
  Bytes blob, activations, bias;
  std::vector<double> weights;  // [tiles * kTileN, k]

  explicit Inputs(const Case& c) : layout(make_layout(c.k, c.bits, c.block_size, c.zero_point, c.half)) {
    int64_t columns = 0;
    for (int64_t n : c.widths) tiles += ceil_div(n, kTileN), columns += n;
    blob.resize(tiles * layout.tile_bytes);
    weights.resize(tiles * kTileN * c.k);
    for (int64_t column = 0; column < tiles * kTileN; ++column) {
      for (int64_t block = 0; block * c.block_size < c.k; ++block) fill_block(c, column, block);
    }
    const int64_t size = c.half ? 2 : 4;
    activations.resize(c.m * c.k * size);
    for (int64_t i = 0; i < c.m * c.k; ++i) {
      // Row 0 fills the first plane of int16; row 1 fills the second too, with values halfway between steps.
      const double extreme = (i / c.k % 2 && i % c.k % 16 ? 126.5 : 127) * (i / c.k % 4 < 2 ? 1 : -1) / 128;
      put(activations.data(), i, c.half, is_extreme(c) ? extreme : uniform(-1, 1));
    }
    if (c.values == Values::kNotFinite) {
      put(activations.data(), 0, c.half, NAN);
      put(activations.data(), c.m * c.k - 1, c.half, -INFINITY);
    }
    if (c.m % 2) bias.resize(columns * size);
    for (size_t i = 0; i < bias.size() / size; ++i) put(bias.data(), i, c.half, uniform(-1, 1));
  }

  static bool is_extreme(const Case& c) {
    return c.values == Values::kHighest || c.values == Values::kLowest;
  }

  // Written from the description of the layout, without the kernels' readers.
  void fill_block(const Case& c, int64_t column, int64_t block) {
    const int64_t lane = column % kTileN, top = (1 << c.bits) - 1;
    uint8_t* codes =
        &blob[column / kTileN * layout.tile_bytes + block * (layout.code_bytes + layout.trailer_bytes)];
    uint8_t* zeros = codes + layout.code_bytes + kTileN * (c.half ? 2 : 4);
    const int64_t extreme = c.values == Values::kHighest ? top : 0;
    const double scale = put(codes + layout.code_bytes, lane, c.half, uniform(0.5, 1.5) / top);
    const double drawn = is_extreme(c) ? top - extreme : uniform(0, top);
    double zero = 1 << (c.bits - 1);
    if (c.zero_point == ZeroPoint::kPacked) zero = zeros[lane] = uint8_t(drawn);
    if (c.zero_point == ZeroPoint::kFloat) zero = put(zeros, lane, c.half, drawn);
    for (int64_t i = 0; i < c.block_size; ++i) {
      const int64_t code = is_extreme(c) ? extreme : random_bits() & top, bit = i * c.bits;
      codes[(bit / 32 * kTileN + lane) * 4 + bit % 32 / 8] |= code << bit % 8;
      if (const int64_t step = block * c.block_size + i; step < c.k)
        weights[column * c.k + step] = (code - zero) * scale;
    }
  }
};

// The members' results, one after another.
std::vector<double> expected_results(const Case& c, const Inputs& in) {
  std::vector<double> a(c.m * c.k), results;
  for (size_t i = 0; i < a.size(); ++i) a[i] = load_scalar(in.activations.data(), i, c.half);
  int64_t first = 0, first_bias = 0;
  for (int64_t n : c.widths) {
    for (int64_t i = 0; i < c.m * n; ++i) {
      const double *row = &a[i / n * c.k], *column = &in.weights[(first + i % n) * c.k];
      const double bias = in.bias.empty() ? 0 : load_scalar(in.bias.data(), first_bias + i % n, c.half);
      results.push_back(std::inner_product(row, row + c.k, column, bias));
    }
    first += round_up(n, kTileN);
    first_bias += n;
  }
  return results;
}

// Relative L2 error; infinite if a NaN or an Inf differs.
double error_of(const std::vector<double>& actual, const std::vector<double>& expected) {
  double difference = 0, norm = 1e-300;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (std::isfinite(expected[i])) {
      difference += std::pow(actual[i] - expected[i], 2);
      norm += std::pow(expected[i], 2);
    } else if (std::isnan(expected[i]) ? !std::isnan(actual[i]) : actual[i] != expected[i]) {
      return INFINITY;
    }
  }
  return std::sqrt(difference / norm);
}

void append(std::vector<double>& values, const Bytes& bytes, bool half) {
  for (size_t i = 0; i < bytes.size() / (half ? 2 : 4); ++i)
    values.push_back(load_scalar(bytes.data(), i, half));
}

std::vector<double> multiply(const Isa& isa, const Case& c, const Inputs& in, Accuracy accuracy,
                             Algorithm algorithm) {
  std::vector<Bytes> outputs;
  std::vector<Member> members;
  for (int64_t n : c.widths)
    members.push_back({n, outputs.emplace_back(c.m * n * (c.half ? 2 : 4), 0xFF).data()});
  const Problem problem{in.layout, c.m, in.tiles, accuracy};
  const void* bias = in.bias.empty() ? nullptr : in.bias.data();
  gemm(isa, problem, make_plan(isa, problem, algorithm, c.split_k),
       {in.activations.data(), c.half, in.blob.data(), bias, c.half, members.data()}, pool_executor(3));
  std::vector<double> results;
  for (const Bytes& output : outputs) append(results, output, c.half);
  return results;
}

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  for (int bits : {2, 4, 8}) {
    for (int64_t block_size : {16, 32, 128}) {
      for (ZeroPoint zero : {ZeroPoint::kNone, ZeroPoint::kPacked, ZeroPoint::kFloat}) {
        for (int64_t m : {1, 2, 3, 4, 5, 13}) {
          const int64_t k = 40 + random_bits() % 260, split_k = 1 + random_bits() % 3;
          cases.push_back(
              {m, k, {21, 7}, bits, block_size, zero, random_bits() % 2 == 0, split_k, Values::kRandom});
        }
        for (Values values : {Values::kHighest, Values::kLowest, Values::kNotFinite}) {
          cases.push_back({4, 160, {16}, bits, block_size, zero, false, 1, values});
        }
      }
    }
    cases.push_back({40, 1, {1}, bits, 16, ZeroPoint::kNone, true, 5, Values::kRandom});
    cases.push_back({151, 33, {150, 0, 3}, bits, 16, ZeroPoint::kPacked, false, 1, Values::kRandom});
    cases.push_back({7, 2500, {33}, bits, 2048, ZeroPoint::kFloat, true, 2, Values::kRandom});
  }
  return cases;
}

}  // namespace

int main(int argc, char** argv) try {
  constexpr double kTolerance[] = {1e-5, 1e-4, 1.2e-2};  // by Accuracy
  int checks = 0, failures = 0;
  for (const Case& c : all_cases()) {
    const Inputs in(c);
    const auto judge = [&](const char* what, int accuracy, int algorithm, double error) {
      ++checks;
      if (error < kTolerance[accuracy] + (c.half ? 0x1p-11 : 0)) return;
      ++failures;
      std::printf(
          "%s accuracy %d algorithm %d: error %g at M=%d K=%d, %d bits, block %d, zero %d, values %d\n", what,
          accuracy, algorithm, error, int(c.m), int(c.k), c.bits, int(c.block_size), int(c.zero_point),
          int(c.values));
    };

    Bytes row(c.k * (c.half ? 2 : 4));
    std::vector<double> gathered;
    dequantize_column(in.layout, in.blob.data(), in.tiles * kTileN - 1, row.data(), c.half);
    append(gathered, row, c.half);
    judge("gather", 0, 0, error_of(gathered, {in.weights.end() - c.k, in.weights.end()}));

    const std::vector<double> expected = expected_results(c, in);
    for (int named = 1; named < argc; ++named) {
      for (int variant = 0; variant < 6; ++variant) {
        const auto actual =
            multiply(isa_named(argv[named]), c, in, Accuracy(variant / 2), Algorithm(variant % 2));
        judge(argv[named], variant / 2, variant % 2, error_of(actual, expected));
      }
    }
  }
  std::printf("%d checks, %d failed\n", checks, failures);
  return failures > 0 || argc < 2;
} catch (const Error& error) {
  std::printf("cannot run: %s\n", error.what());
  return 2;
}
