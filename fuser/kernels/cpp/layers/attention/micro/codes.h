// Rounds one head's keys and values to integers, for micro/integer.h.
//
// Rounding errs by a share of a row's length, so the rows are made short first, in ways that change no
// result. Queries, keys and values lose their means, whose products are added in float32. Each feature is
// then scaled to the same spread in the queries and the keys, which tames a large one. A sample of the rows
// gives those figures. Every query, key and value has a scale of its own.
#pragma once

#include "layers/attention/micro/scores.h"
#include "simd/long_dots.h"

#ifdef FUSER_LONG_DOTS

namespace fuser {
namespace {

constexpr int64_t whole(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

// The features whose products are added up as integers.
constexpr int64_t kFeatureRun = SignedDots::kShort ? 64 : 1 << 14;

// The parts of a head's memory. With null memory it only gives sizes.
struct Codes {
  // A key's weight takes over the scale of its value, so that the values of a tile can be added up.
  struct Tile {
    float steps[kKeyTile];    // of the keys' codes
    float offsets[kKeyTile];  // a key's score for the mean query, plus `levels`
    float levels[kKeyTile];   // the logarithm of a value's scale
    float shares[kKeyTile];   // exp(-level)
    // [key_width / 4, kKeyTile] words of keys follow, and [kKeyTile / kPerWord, value_width] of values.
  };

  enum Part { kQueryMean, kQueryFactor, kKeyMean, kKeyFactor, kValueMean, kCoarsest };

  explicit Codes(const CodedHead& head)
      : key_width(whole(head.keys.size, kRowPadding)),
        value_width(whole(head.values.size, kRowPadding)),
        memory_(head.codes) {}

  float* operator[](Part part) const { return memory_ + start(part); }
  Tile& tile(int64_t index) const { return *reinterpret_cast<Tile*>(memory_ + size(index)); }
  uint32_t* keys(Tile& tile) const { return reinterpret_cast<uint32_t*>(&tile + 1); }
  uint32_t* values(Tile& tile) const { return keys(tile) + key_width / 4 * kKeyTile; }
  int64_t size(int64_t tiles) const {
    const int64_t for_key = 4 + key_width / 4 + value_width / WeightDots::kPerWord;
    return start(kCoarsest) + kRowPadding + tiles * kKeyTile * for_key;
  }

  const int64_t key_width, value_width;

 private:
  int64_t start(Part part) const {
    return part == kCoarsest ? 4 * key_width + value_width : part * key_width;
  }

  float* const memory_;
};

inline int64_t coded_size(const CodedHead& head) {
  return Codes(head).size(whole(head.end - head.begin, kKeyTile) / kKeyTile);
}

FUSER_INLINE Floats square_root(Floats x) {
  // From above, and within 0.2%. Halving the exponent is within 6%, and one of Newton's steps follows.
  const Floats rough = Floats((Words(x) >> 1) + 0x1FC00000);
  return (rough + x / rough) * 0.5f;
}

// Rounds number(0), number(1) and so on, and puts them side by side in each lane, with `Bias` added. A
// negative code borrows from the next, so they are all lifted while they are added up.
template <int Count, bool Signed, uint32_t Bias, class Number>
FUSER_INLINE Words packed(Number number) {
  constexpr int kBits = 32 / Count;
  constexpr uint32_t kSigns = !Signed ? 0 : Count == 4 ? 0x80808080 : 0x80008000;
  // Beside 2^23 a float's last place is 1. The last code cancels the exponent that the first brings along.
  constexpr float kRounder = 0x1p23f + (Signed << (kBits - 1));
  constexpr float kLast = kRounder + (-0x4B000000u >> (32 - kBits));
  Words word{};
  FUSER_UNROLL
  for (int i = 0; i < Count; ++i) word += Words(number(i) + (i == Count - 1 ? kLast : kRounder)) << kBits * i;
  return word ^ (kSigns ^ Bias);
}

// Rounds a query or a key in each lane, whose features are `stride` vectors apart, and gives the step.
// `length` becomes its length, which is not finite if a feature is not.
template <bool IsKey, class Write>
FUSER_INLINE Floats round_lanes(const Floats* features, int64_t size, int64_t stride, Floats& length,
                                Write write) {
  Floats most = splat(0x1p-50f), longest{}, squares{};
  for (int64_t run = 0; run < size; run += kFeatureRun) {
    Floats halves[2] = {};
    for (int64_t i = run; i < lesser(size, run + kFeatureRun); i += 4) {
      FUSER_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Floats a = magnitude(features[(i + 2 * half) * stride]);
        const Floats b = magnitude(features[(i + 2 * half + 1) * stride]);
        halves[half] += fma(a, a, b * b);
        most = larger(SignedDots::kShort && !IsKey ? a + b : larger(a, b), most);
      }
    }
    longest = larger(larger(halves[0], halves[1]), longest);
    squares += halves[0] + halves[1];
  }
  length = square_root(squares);
  Floats step = most * (1 / 126.99f);
  // A dot product is at most the product of the lengths. Rounding 32 codes adds less than 3 to a length, and
  // 181 * 181 fits in 16 bits.
  if (SignedDots::kShort) step = larger(square_root(longest) * (1 / 178.f), step);
  const Floats inverse = 1.0f / step;
  for (int64_t i = 0; i < size; i += 4) {
    write(i / 4, packed<4, true, IsKey ? SignedDots::kRowBias : 0>(
                     [&](int j) FUSER_LAMBDA { return features[(i + j) * stride] * inverse; }));
  }
  return step;
}

class HeadCoder {
 public:
  static bool encode(const CodedHead& head, FloatRows queries, float scale, float* work) {
    HeadCoder coder(head, work);
    coder.measure(queries, scale);
    for (int64_t key = head.begin; key < head.end; key += kKeyTile) {
      Codes::Tile& tile = coder.codes_.tile((key - head.begin) / kKeyTile);
      for (int k = 0; k < kKeyTile && key + k < head.end; k += kLanes) {
        coder.add_values(tile, key + k, k);
        coder.add_keys(tile, key + k, k, scale);
      }
    }
    if (sum_lanes(coder.flaws_) != 0) return false;
    coder.codes_[Codes::kCoarsest][0] = largest(coder.step_);
    coder.codes_[Codes::kCoarsest][1] = largest(coder.length_);
    return true;
  }

 private:
  HeadCoder(const CodedHead& head, float* work) : head_(head), codes_(head), work_(work) {}

  // As floats, and padded with zeros.
  static void read(const Positions& positions, int64_t key, float* row, int64_t width) {
    for (int64_t i = width - kRowPadding; i < width && width > positions.size; i += kLanes)
      store(row + i, Floats{});
    read_row(positions, key, row);
  }

  // A vector of such rows, in place if they are so already. Those past the end repeat the last.
  FUSER_INLINE FloatRows read_lanes(const Positions& positions, int64_t key, int64_t width) const {
    for (int64_t later = key + 2 * kLanes; later < lesser(key + 3 * kLanes, head_.end); ++later)
      prefetch_values(from(positions.rows, later * positions.stride), positions.size);
    if (positions.rows.type == ElementType::kFloat32 && positions.size == width && key + kLanes <= head_.end)
      return {static_cast<const float*>(positions.rows.data) + key * positions.stride, kLanes,
              positions.stride};
    for (int lane = 0; lane < kLanes; ++lane)
      read(positions, lesser(key + lane, head_.end - 1), work_ + lane * width, width);
    return {work_, kLanes, width};
  }

  FloatRows sample(const Positions& positions, int64_t width) const {
    const int64_t keys = head_.end - head_.begin, count = lesser<int64_t>(keys, kSampleRows);
    for (int64_t i = 0; i < count; ++i)
      read(positions, head_.begin + (2 * i + 1) * keys / (2 * count), work_ + i * width, width);
    return {work_, count, width};
  }

  // Writes the mean, and the mean square of what it leaves. A mean that is small beside the spread counts as
  // 0, so that one huge row does not lengthen all others. The values, which need no squares, are held to
  // more: a chance mean would lengthen the short value of a sink, and coarsen the weights beside it.
  static void moments(FloatRows rows, float* means, float* squares) {
    for (int64_t i = 0; i < rows.stride; i += kLanes) {
      Floats sum{}, square{};
      for (int64_t row = 0; row < rows.count; ++row) sum += load<Floats>(rows.data + row * rows.stride + i);
      const Floats mean = sum / float(rows.count);
      for (int64_t row = 0; row < rows.count; ++row) {
        const Floats x = load<Floats>(rows.data + row * rows.stride + i) - mean;
        square = fma(x, x, square);
      }
      square /= float(rows.count);
      const auto is_large = mean * mean * (squares ? 4.0f : 1.0f) > square;
      store(means + i, is_large ? mean : Floats{});
      if (squares) store(squares + i, is_large ? square : fma(mean, mean, square));
    }
  }

  void measure(FloatRows queries, float scale) const {
    const int64_t width = codes_.key_width;
    float *const of_query = codes_[Codes::kQueryFactor], *const of_key = codes_[Codes::kKeyFactor];
    moments(queries, codes_[Codes::kQueryMean], of_query);
    moments(sample(head_.keys, width), codes_[Codes::kKeyMean], of_key);
    moments(sample(head_.values, codes_.value_width), codes_[Codes::kValueMean], nullptr);
    // A feature may be flat in the sample alone.
    const auto least = [&](const float* squares) {
      Floats sum{};
      for (int64_t i = 0; i < width; i += kLanes) sum += load<Floats>(squares + i);
      return sum_lanes(sum) / float(64 * width) + 0x1p-60f;
    };
    const float least_query = least(of_query), least_key = least(of_key);
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats factor = square_root(square_root(load<Floats>(of_key + i) + least_key) /
                                        square_root(load<Floats>(of_query + i) + least_query));
      store(of_query + i, factor * scale), store(of_key + i, 1.0f / factor);
    }
  }

  void add_keys(Codes::Tile& tile, int64_t key, int k, float scale) {
    const int64_t width = codes_.key_width;
    const FloatRows given = read_lanes(head_.keys, key, width);
    Floats* const features = reinterpret_cast<Floats*>(work_) + width;
    const float *const mean = codes_[Codes::kKeyMean], *const factor = codes_[Codes::kKeyFactor];
    const float* const query = codes_[Codes::kQueryMean];
    Floats scores[2] = {}, length;
    for (int64_t i = 0; i < head_.keys.size; i += kLanes) {
      transposed(
          [&](int lane) FUSER_LAMBDA {
            return load<Floats>(given.data + lane * given.stride + i) - load<Floats>(mean + i);
          },
          [&](int lane, Floats x) FUSER_LAMBDA {
            scores[lane % 2] = fma(x, splat(query[i + lane]), scores[lane % 2]);
            features[i + lane] = x * factor[i + lane];
          });
    }
    uint32_t* const words = codes_.keys(tile) + k;
    const Floats step =
        round_lanes<true>(features, head_.keys.size, 1, length,
                          [&](int64_t i, Words word) FUSER_LAMBDA { store(words + i * kKeyTile, word); });
    const Floats offset = fma(scores[0] + scores[1], splat(scale), load<Floats>(tile.levels + k));
    store(tile.steps + k, step), store(tile.offsets + k, offset);
    step_ = larger(step, step_), length_ = larger(length, length_);
    flaws_ += (length + offset) * 0.0f;
  }

  void add_values(Codes::Tile& tile, int64_t key, int k) {
    const int64_t width = codes_.value_width;
    const FloatRows given = read_lanes(head_.values, key, width);
    float* const rows = work_;
    const float* const mean = codes_[Codes::kValueMean];
    // As integers, NaN sorts above Inf, and Inf above the rest.
    Ints bits = Ints(splat(0x1p-40f));
    transposed(
        [&](int lane) FUSER_LAMBDA {
          Ints most{};
          for (int64_t i = 0; i < width; i += kLanes) {
            const Floats x = load<Floats>(given.data + lane * given.stride + i) - load<Floats>(mean + i);
            store(rows + lane * width + i, x);
            most = Ints(magnitude(x)) > most ? Ints(magnitude(x)) : most;
          }
          return Floats(most);
        },
        [&](int, Floats most) FUSER_LAMBDA { bits = Ints(most) > bits ? Ints(most) : bits; });
    flaws_ += Floats(bits) < 0x1p40f ? Floats{} : splat(1);
    // A float's bits are its logarithm to base 2, less up to 0.0861.
    const Floats level = fma(to_floats(bits), splat(0x1p-23f), splat(0.087f - 127)) * 0.693147181f;
    const Floats small = exp_nonpositive(-magnitude(level)), share = level > 0.0f ? small : 1.0f / small;
    store(tile.levels + k, level), store(tile.shares + k, share);
    constexpr int kPerWord = WeightDots::kPerWord;
    for (int lane = 0; lane < kLanes; lane += kPerWord) {
      Floats factors[kPerWord];
      for (int j = 0; j < kPerWord; ++j)
        factors[j] = splat(tile.shares[k + lane + j] * WeightDots::kMostCode);
      uint32_t* const words = codes_.values(tile) + (k + lane) / kPerWord * width;
      for (int64_t i = 0; i < width; i += kLanes) {
        store(words + i, packed<kPerWord, true, WeightDots::kRowBias>([&](int j) FUSER_LAMBDA {
                return load<Floats>(rows + (lane + j) * width + i) * factors[j];
              }));
      }
    }
  }

  const CodedHead& head_;
  const Codes codes_;
  float* const work_;
  Floats step_{}, length_{};  // the largest of the keys
  Floats flaws_{};            // not 0 after a number that integers cannot hold
};

}  // namespace
}  // namespace fuser

#endif
