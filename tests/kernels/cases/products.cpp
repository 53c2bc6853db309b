// The product and the gather, against double precision.
#include <numeric>

#include "cases.h"
#include "layers/matmul/gemm.h"

using namespace fuser;

namespace {

enum class Values { kRandom, kHighest, kLowest, kNotFinite };

enum class Levels { kEven, kWhole, kAny };

struct Case {
  int64_t m, k;
  std::vector<int64_t> widths;
  int bits;
  int64_t block_size;
  ZeroPoint zero_point;
  ElementType type;
  int64_t split_k;
  Values values;
  Levels levels = Levels::kEven;  // or else a codebook
  int code_norm = 0;
};

// Stores `value`, and gives it back as it was rounded.
double put(uint8_t* values, int64_t index, ElementType type, double value) {
  store_scalar({values, type}, index, float(value));
  return load_scalar({values, type}, index);
}

// The same for a scale or a zero point.
double put(uint8_t* values, int64_t index, ScaleType type, double value) {
  if (type != ScaleType::kBfloat16) return put(values, index, half_if(type == ScaleType::kFloat16), value);
  const float wide = float(value);
  const uint32_t bits = load<uint32_t>(&wide) & 0xFFFF0000;
  store(values + 2 * index, uint16_t(bits >> 16));
  return load<float>(&bits);
}

// Where among a column's words a bit of a code lies.
int64_t place_of(int bits, int64_t code, int bit) {
  if (8 % bits == 0) return code * bits + bit;
  const int run = bits % 2 ? 32 : 16, words = run * bits / 32, whole = 8 / bits, spare = 8 % bits;
  const int64_t step = code % run / 4, byte = code / run * words * 32 + code % 4 * 8;
  if (step < words * whole) return byte + step / whole * 32 + step % whole * bits + bit;
  const int64_t left_over = (step - words * whole) * bits + bit;
  return byte + left_over / spare * 32 + 8 - spare + left_over % spare;
}

struct Inputs {
  Layout layout;
  int64_t tiles = 0;
  float levels[kCodebookLevels] = {};
  Bytes blob, activations, bias;
  std::vector<double> weights;  // [tiles * kTileN, k]

  explicit Inputs(const Case& c)
      : layout(make_layout(c.k, c.bits, c.block_size, c.zero_point, ScaleType(random_bits() % 3))) {
    if (c.levels != Levels::kEven) {
      // The first and the last are the extremes of int8.
      for (float& level : levels) level = float(uniform(-128, 127));
      if (c.levels == Levels::kWhole) {
        for (float& level : levels) level = std::round(level);
      }
      levels[0] = -128, levels[kCodebookLevels - 1] = 127;
      layout = with_codebook(layout, levels);
    }
    if (c.code_norm) layout = with_code_norm(layout, c.code_norm);
    int64_t columns = 0;
    for (int64_t n : c.widths) tiles += ceil_div(n, kTileN), columns += n;
    blob.resize(tiles * layout.tile_bytes);
    weights.resize(tiles * kTileN * c.k);
    for (int64_t column = 0; column < tiles * kTileN; ++column) {
      for (int64_t block = 0; block * c.block_size < c.k; ++block) fill_block(c, column, block);
    }
    const int64_t size = bytes_of(c.type, 1);
    activations.resize(c.m * c.k * size);
    for (int64_t i = 0; i < c.m * c.k; ++i) {
      // Row 0 fills the first plane of int16; row 1 fills the second too, with values halfway between steps.
      const double extreme = (i / c.k % 2 && i % c.k % 16 ? 126.5 : 127) * (i / c.k % 4 < 2 ? 1 : -1) / 128;
      put(activations.data(), i, c.type, is_extreme(c) ? extreme : uniform(-1, 1));
    }
    if (c.values == Values::kNotFinite) {
      put(activations.data(), 0, c.type, NAN);
      put(activations.data(), c.m * c.k - 1, c.type, -INFINITY);
    }
    if (c.m % 2) bias.resize(columns * size);
    for (size_t i = 0; i < bias.size() / size; ++i) put(bias.data(), i, c.type, uniform(-1, 1));
  }

  static bool is_extreme(const Case& c) {
    return c.values == Values::kHighest || c.values == Values::kLowest;
  }

  // Written from the description of the layout, without the kernels' readers.
  void fill_block(const Case& c, int64_t column, int64_t block) {
    const int64_t lane = column % kTileN, top = (1 << c.bits) - 1;
    uint8_t* codes =
        &blob[column / kTileN * layout.tile_bytes + block * (layout.code_bytes + layout.trailer_bytes)];
    uint8_t* zeros = codes + layout.code_bytes + kTileN * (layout.scale_type == ScaleType::kFloat32 ? 4 : 2);
    const int64_t least = c.code_norm ? 128 - c.code_norm / 4 : 0, most = c.code_norm ? 256 - least : top;
    const int64_t extreme = c.values == Values::kHighest ? most : least;
    const double scale = put(codes + layout.code_bytes, lane, layout.scale_type, uniform(0.5, 1.5) / top);
    const double drawn = is_extreme(c) ? least + most - extreme : uniform(least, most);
    double zero = 1 << (c.bits - 1);
    if (c.zero_point == ZeroPoint::kPacked) zero = zeros[lane] = uint8_t(drawn);
    if (c.zero_point == ZeroPoint::kFloat) zero = put(zeros, lane, layout.scale_type, drawn);
    for (int64_t i = 0; i < c.block_size; ++i) {
      const int64_t code = is_extreme(c) ? extreme : least + random_bits() % (most - least + 1);
      for (int own = 0; own < c.bits; ++own) {
        const int64_t bit = place_of(c.bits, i, own);
        codes[(bit / 32 * kTileN + lane) * 4 + bit % 32 / 8] |= (code >> own & 1) << bit % 8;
      }
      if (const int64_t step = block * c.block_size + i; step < c.k)
        weights[column * c.k + step] = (c.levels == Levels::kEven ? code - zero : levels[code]) * scale;
    }
  }
};

// The members' results, one after another.
std::vector<double> expected_results(const Case& c, const Inputs& in, Reals activations) {
  std::vector<double> a(c.m * c.k), results;
  for (size_t i = 0; i < a.size(); ++i) a[i] = load_scalar(activations, i);
  int64_t first = 0, first_bias = 0;
  for (int64_t n : c.widths) {
    for (int64_t i = 0; i < c.m * n; ++i) {
      const double *row = &a[i / n * c.k], *column = &in.weights[(first + i % n) * c.k];
      const double bias = in.bias.empty() ? 0 : load_scalar({in.bias.data(), c.type}, first_bias + i % n);
      results.push_back(std::inner_product(row, row + c.k, column, bias));
    }
    first += round_up(n, kTileN);
    first_bias += n;
  }
  return results;
}

void append(std::vector<double>& values, const Bytes& bytes, ElementType type) {
  for (size_t i = 0; i < bytes.size() / bytes_of(type, 1); ++i)
    values.push_back(load_scalar({bytes.data(), type}, i));
}

std::vector<double> multiply(const Isa& isa, const Case& c, const Inputs& in, Accuracy accuracy,
                             Algorithm algorithm) {
  std::vector<Bytes> outputs;
  std::vector<Member> members;
  for (int64_t n : c.widths)
    members.push_back({n, {outputs.emplace_back(bytes_of(c.type, c.m * n), 0xFF).data(), c.type}});
  const Problem problem{in.layout, c.m, in.tiles, accuracy};
  const void* bias = in.bias.empty() ? nullptr : in.bias.data();
  gemm(isa, problem, make_plan(isa, problem, algorithm, c.split_k),
       {{in.activations.data(), c.type}, in.blob.data(), {bias, c.type}, members.data()}, pool_executor(3));
  std::vector<double> results;
  for (const Bytes& output : outputs) append(results, output, c.type);
  return results;
}

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  for (int bits : {2, 3, 4, 5, 6, 8}) {
    const int64_t shortest = bits % 2 ? 32 : 16;
    for (int64_t block_size : {shortest, 2 * shortest, int64_t{128}}) {
      for (ZeroPoint zero : {ZeroPoint::kNone, ZeroPoint::kPacked, ZeroPoint::kFloat}) {
        for (int64_t m : {1, 2, 3, 4, 5, 7, 13, 22}) {
          const int64_t k = 40 + random_bits() % 260, split_k = 1 + random_bits() % 3;
          cases.push_back({m,
                           k,
                           {21, 7},
                           bits,
                           block_size,
                           zero,
                           half_if(random_bits() % 2 == 0),
                           split_k,
                           Values::kRandom});
        }
        for (Values values : {Values::kHighest, Values::kLowest, Values::kNotFinite}) {
          cases.push_back({4, 160, {16}, bits, block_size, zero, kSingle, 1, values});
        }
      }
    }
    cases.push_back({40, 1, {1}, bits, shortest, ZeroPoint::kNone, kHalf, 5, Values::kRandom});
    cases.push_back({151, 33, {150, 0, 3}, bits, shortest, ZeroPoint::kPacked, kSingle, 1, Values::kRandom});
    cases.push_back({7, 2500, {33}, bits, 2048, ZeroPoint::kFloat, kHalf, 2, Values::kRandom});
  }
  for (Levels levels : {Levels::kWhole, Levels::kAny}) {
    for (int64_t block_size : {16, 32, 128}) {
      for (int64_t m : {1, 2, 3, 4, 5, 7, 13, 22}) {
        const int64_t k = 40 + random_bits() % 260, split_k = 1 + random_bits() % 3;
        cases.push_back({m,
                         k,
                         {21, 7},
                         4,
                         block_size,
                         ZeroPoint::kNone,
                         half_if(m % 3 == 0),
                         split_k,
                         Values::kRandom,
                         levels});
      }
      for (Values values : {Values::kHighest, Values::kLowest, Values::kNotFinite}) {
        cases.push_back({4, 160, {16}, 4, block_size, ZeroPoint::kNone, kSingle, 1, values, levels});
      }
    }
  }
  for (int64_t block_size : {32, 64, 256}) {
    for (ZeroPoint zero : {ZeroPoint::kNone, ZeroPoint::kPacked, ZeroPoint::kFloat}) {
      for (int64_t m : {7, 8, 9, 10, 11}) {
        const int64_t k = 40 + random_bits() % 900, split_k = 1 + random_bits() % 3;
        cases.push_back({m,
                         k,
                         {21, 7},
                         8,
                         block_size,
                         zero,
                         half_if(m % 2),
                         split_k,
                         Values::kRandom,
                         Levels::kEven,
                         180});
      }
      for (Values values : {Values::kHighest, Values::kLowest, Values::kNotFinite}) {
        for (int norm : {180, 300, 508})
          cases.push_back({4, 160, {16}, 8, block_size, zero, kSingle, 1, values, Levels::kEven, norm});
      }
    }
  }
  return cases;
}

constexpr double kTolerance[] = {1e-5, 1e-4, 1.2e-2};  // by Accuracy

// silu(gate) * up + residual, of normalized activations. Its parts are checked by themselves elsewhere.
void check_layer(const Isa& isa, int64_t m, int64_t n, ElementType type, int64_t split_k,
                 Algorithm algorithm) {
  const Case c{m, 75, {n, n}, 4, 32, ZeroPoint::kNone, type, split_k, Values::kRandom};
  Inputs in(c);
  const Array gain(c.k, kSingle), residual(m * n, type);
  const Norm norm{true, 0.1f, 0, 0, gain.reals(), {}};
  Array result(m * n, type), normed(m * c.k, kSingle);
  const Member member{n, result.results()};
  const Reals activations{in.activations.data(), type},
      bias{in.bias.empty() ? nullptr : in.bias.data(), type};
  const Problem problem{in.layout, m, in.tiles, Accuracy::kExact};
  gemm(isa, problem, make_plan(isa, problem, algorithm, split_k),
       {activations, in.blob.data(), bias, &member, &norm, {Nonlinearity::kSilu}, true, residual.reals()},
       pool_executor(3));

  for (int64_t at = 0; at < m * c.k; at += c.k) {
    isa.kernels.norm.normalize(norm, from(activations, at), {}, {}, from(normed.results(), at), c.k);
  }
  std::vector<double> expected = expected_results(c, in, normed.reals());
  for (int64_t i = 0; i < m * n; ++i) {
    expected[i] = expected[i] / (1 + std::exp(-expected[i])) * expected[m * n + i] + residual[i];
  }
  expected.resize(m * n);
  judge(isa, "a layer's product", result.values(), expected, kTolerance[0], type);
}

// Against the product of windows that are copied out one value at a time.
void check_conv(const Isa& isa, size_t rank, bool channels_first, ElementType type) {
  Windows windows{{}, pick({1, 5, 16}), channels_first};
  int64_t m = 2, k = windows.channels, plane = 1;
  for (size_t i = Windows::kAxes - rank; i < Windows::kAxes; ++i) {
    Windows::Axis& axis = windows.axes[i];
    axis = {pick({5, 8}), pick({1, 2, 3}), pick({1, 2, 3}), pick({1, 1, 2}), pick({0, 2})};
    axis.count =
        (axis.length + axis.before + pick({0, 3}) - (axis.taps - 1) * axis.dilation - 1) / axis.stride + 1;
    m *= axis.count, k *= axis.taps, plane *= axis.length;
  }
  const Case c{m, k, {21}, 8, 32, ZeroPoint::kNone, type, 1, Values::kRandom};
  const Inputs in(c);
  const Array x(2 * plane * windows.channels, type);
  Array copied(m * k, type), result(m * 21, type);
  for (int64_t at = 0; at < m * k; ++at) {
    int64_t row = at / k, tap = at % k / windows.channels, place = 0, step = 1;
    bool inside = true;
    for (size_t i = Windows::kAxes; i-- > 0;) {
      const Windows::Axis& axis = windows.axes[i];
      const int64_t index = row % axis.count * axis.stride + tap % axis.taps * axis.dilation - axis.before;
      inside &= 0 <= index && index < axis.length;
      place += index * step, step *= axis.length, row /= axis.count, tap /= axis.taps;
    }
    const int64_t channel = at % windows.channels;
    const int64_t own = channels_first ? channel * plane + place : place * windows.channels + channel;
    copied.set(at, inside ? x[row * plane * windows.channels + own] : 0);
  }
  const Member member{21, result.results()};
  Operands operands{x.reals(), in.blob.data(), {in.bias.empty() ? nullptr : in.bias.data(), type}, &member};
  operands.windows = &windows;
  const Problem problem{in.layout, m, in.tiles, Accuracy::kExact};
  gemm(isa, problem, make_plan(isa, problem, std::nullopt, std::nullopt), operands, pool_executor(3));
  judge(isa, "a convolution", result.values(), expected_results(c, in, copied.reals()), kTolerance[0], type);
}

}  // namespace

void check_products(const Isa& isa) {
  for (const Case& c : all_cases()) {
    const Inputs in(c);
    const std::string form = " at M=" + std::to_string(c.m) + " K=" + std::to_string(c.k) + ", " +
                             std::to_string(c.bits) + " bits, block " + std::to_string(c.block_size) +
                             (c.levels == Levels::kEven ? "" : ", with a codebook");
    Array row(c.k, c.type);
    isa.kernels.matmul.gather(in.layout, in.blob.data(), in.tiles * kTileN - 1, row.results());
    judge(isa, "gather" + form, row.values(), {in.weights.end() - c.k, in.weights.end()}, kTolerance[0],
          c.type);

    const std::vector<double> expected = expected_results(c, in, {in.activations.data(), c.type});
    for (int variant = 0; variant < 6; ++variant) {
      const auto actual = multiply(isa, c, in, Accuracy(variant / 2), Algorithm(variant % 2));
      judge(isa, "variant " + std::to_string(variant) + form, actual, expected, kTolerance[variant / 2],
            c.type);
    }
  }
  const Layout bounded = with_code_norm(make_layout(64, 8, 64, ZeroPoint::kNone, ScaleType::kFloat32), 200);
  const double group = isa.kernels.matmul.integer(bounded, Accuracy::kInt8, Algorithm::kPanel).group;
  judge(isa, "the length of a sum with a norm", {group}, {isa.name == std::string("portable") ? 32. : 64.},
        1e-9, kSingle);
  for (int i = 0; i < 36; ++i) check_conv(isa, 1 + i % 3, i & 1, half_if(i & 2));
  for (int i = 0; i < 16; ++i)
    check_layer(isa, i & 1 ? 3 : 150, i & 2 ? 21 : 170, half_if(i % 3 == 0), i & 4 ? 2 : 1, Algorithm(i / 8));
}
