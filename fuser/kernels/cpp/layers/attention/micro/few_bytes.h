// Attention for a few queries on an int8 cache. Both products are in integers. The queries and the weights
// get 16 bits, so they add nothing to the cache's own error, and on x86 that is as fast as 8 bits.
#pragma once

#include "layers/attention/micro/byte_rows.h"
#include "layers/attention/micro/few.h"

namespace fuser {
namespace {

// Patterns that stay within each group of four lanes, where shuffles are cheapest, or that move whole groups.
template <int Parity>
struct UnzipInGroups {
  static constexpr int source(int lane) {
    return lane / 4 * 4 + lane % 2 * 2 + Parity + lane / 2 % 2 * kLanes;
  }
};

template <int Parity>
struct UnzipGroups {
  static constexpr int source(int lane) { return (lane / 4 * 2 + Parity) * 4 + lane % 4; }
};

class FewQueriesOnBytes {
 public:
  static void attend(const Block& block, int64_t begin, int64_t end, const Partial& partial, float* work) {
    for (int64_t key = begin; key < lesser(end, begin + kKeyTile); ++key)
      prefetch_values(from(block.keys.rows, key * block.keys.stride), block.keys.size + kScaleBytes);
    FewQueriesOnBytes state(block, work);
    for (int64_t row = 0; row < block.count; ++row) partial.most[row] = -kInfinity, partial.total[row] = 0;
    for (int64_t key = begin; key < end; key += kKeyTile)
      state.add_tile(key, int(lesser<int64_t>(kKeyTile, end - key)), partial);
    state.write(partial);
  }

 private:
  using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
  using UnsignedShorts = uint16_t __attribute__((vector_size(kVectorBytes)));
  using Weights = uint16_t __attribute__((vector_size(kVectorBytes / 2)));
  static constexpr int kRows = 4;
  static constexpr float kLargestShort = 32767;

  // The even and the odd codes of a vector, as int16.
  struct Codes {
    Words even, odd;

    FUSER_INLINE explicit Codes(Words x)
        : even(Words(Shorts(UnsignedShorts(x) << 8) >> 8)), odd(Words(Shorts(x) >> 8)) {}
  };

  FewQueriesOnBytes(const Block& block, float* work)
      : block_(block),
        key_vectors_((block.keys.size + kVectorBytes - 1) / kVectorBytes),
        value_vectors_((block.values.size + kVectorBytes - 1) / kVectorBytes),
        queries_(reinterpret_cast<Words*>(work)),
        sums_(reinterpret_cast<Floats*>(queries_ + block.count * key_vectors_ * 2)) {
    __builtin_memset(sums_, 0, block.count * value_vectors_ * 4 * sizeof(Floats));
    for (int64_t row = 0; row < block.count; ++row) round_query(row);
  }

  // Its features are put in the order of Codes.
  void round_query(int64_t row) {
    const float* features = block_.features + row * block_.feature_stride;
    const float top = lesser(kLargestShort, 0x1p23f / float(block_.keys.size));  // so that no sum overflows
    const float step = greater(peak_of(features, block_.feature_stride) / top, kLeastScale);
    steps_[row] = step * block_.scoring.scale;
    const auto part = [&](int64_t i) FUSER_LAMBDA {
      return i < block_.feature_stride ? load<Floats>(features + i) / step + kToInteger : splat(kToInteger);
    };
    const auto joined = [](Floats low, Floats high) FUSER_LAMBDA {
      const Pair pair = unzip(low, high);
      return (Words(pair.first) & 0xFFFF) | Words(pair.second) << 16;
    };
    for (int64_t v = 0, i = 0; v < key_vectors_; ++v, i += kVectorBytes) {
      const Pair low = unzip(part(i), part(i + kLanes)),
                 high = unzip(part(i + 2 * kLanes), part(i + 3 * kLanes));
      Words* to = queries_ + (row * key_vectors_ + v) * 2;
      to[0] = joined(low.first, high.first), to[1] = joined(low.second, high.second);
    }
  }

  // Calls step(vector, words) for each vector of a row, of which only the last can be partial.
  template <class Step>
  static FUSER_INLINE void for_codes(int64_t size, Step step) {
    for_vectors(size / 4, [&](int64_t i, int n) FUSER_LAMBDA { step(i / kLanes, n); });
  }

  static FUSER_INLINE Words codes_at(const uint8_t* at, int words) {
    return Words(get({at, ElementType::kFloat32}, 0, words));
  }

  template <template <int> class Pattern>
  static FUSER_INLINE Ints added(Ints a, Ints b) {
    return Ints(shuffle<Pattern<0>>(Floats(a), Floats(b), AllLanes{})) +
           Ints(shuffle<Pattern<1>>(Floats(a), Floats(b), AllLanes{}));
  }

  // As `fold`, of vectors that hold a part of four sums in each group of lanes.
  template <int Count>
  static FUSER_INLINE Ints fold_groups(const Ints* vectors) {
    if constexpr (Count == 1) {
      return vectors[0];
    } else {
      return added<UnzipGroups>(fold_groups<Count / 2>(vectors), fold_groups<Count / 2>(vectors + Count / 2));
    }
  }

  void add_tile(int64_t key, int count, const Partial& partial) {
    const Positions &keys = block_.keys, &values = block_.values;
    keys_ = address_of(keys.rows, key * keys.stride), values_ = address_of(values.rows, key * values.stride);
    const int padded = (count + kLanes - 1) / kLanes * kLanes;
    for (int64_t row = 0; row < block_.count; row += kRows) {
      with_constant<kRows>(block_.count - row, [&](auto rows) FUSER_LAMBDA {
        constexpr int kCount = decltype(rows)::value;
        score<kCount>(row, count);
        if (row == 0) gather_scales(keys_, keys, count, padded, key_scales_);
        float shrink[kCount], steps[kCount];
        for (int r = 0; r < kCount; ++r) {
          for (int i = 0; i < padded; i += kLanes) {
            const Floats dots = load<Floats>(scores_[r] + i);
            store(scores_[r] + i, dots * steps_[row + r] * load<Floats>(key_scales_ + i));
          }
          shrink[r] = weigh_row(block_, row + r, key, count, scores_[r], partial);
        }
        if (row == 0) gather_scales(values_, values, count, padded, value_scales_);
        for (int r = 0; r < kCount; ++r) steps[r] = round_weights(scores_[r], padded, weights_[r]);
        mix<kCount>(count, shrink, steps, sums_ + row * value_vectors_ * 4);
      });
    }
  }

  static FUSER_INLINE void gather_scales(const uint8_t* rows, const Positions& positions, int count,
                                         int padded, float* scales) {
    const int64_t size = positions.size, stride = positions.stride;
    _Pragma("GCC unroll 4") for (int k = 0; k < count; ++k) scales[k] = scale_of(rows + k * stride, size);
    for (int k = count; k < padded; ++k) scales[k] = 0;
  }

  // The values are fetched meanwhile.
  template <int Rows>
  void score(int64_t row, int count) {
    constexpr int kWidth = Rows * 4 <= kRegisters / 2 ? 4 : 2;
    const int64_t stride = block_.keys.stride, size = block_.keys.size, query_stride = key_vectors_ * 2;
    const Words* queries = queries_ + row * query_stride;
    const uint8_t* const keys = keys_;
    const uintptr_t to_values = reinterpret_cast<uintptr_t>(values_) - reinterpret_cast<uintptr_t>(keys);
    for (int first = 0; first < count; first += kLanes) {
      Ints pairs[Rows][kLanes / 2];
      FUSER_UNROLL
      for (int group = 0; group < kLanes; group += kWidth) {
        Ints sums[Rows][kWidth] = {};
        const uint8_t* starts[kWidth];
        FUSER_UNROLL
        for (int k = 0; k < kWidth; ++k) starts[k] = keys + lesser(first + group + k, count - 1) * stride;
        for_codes(size, [&](int64_t v, int words) FUSER_LAMBDA {
          FUSER_UNROLL
          for (int k = 0; k < kWidth; ++k) {
            const uint8_t* at = starts[k] + v * kVectorBytes;
            prefetch<kVectorBytes / kCacheLine + 1, kToL1>(reinterpret_cast<uintptr_t>(at) + to_values);
            const Codes codes(codes_at(at, words));
            FUSER_UNROLL
            for (int r = 0; r < Rows; ++r) {
              const Words* query = queries + r * query_stride + 2 * v;
              sums[r][k] = dot_shorts(dot_shorts(sums[r][k], codes.even, query[0]), codes.odd, query[1]);
              pin(sums[r][k]);
            }
          }
        });
        FUSER_UNROLL
        for (int r = 0; r < Rows; ++r) {
          FUSER_UNROLL
          for (int k = 0; k < kWidth; k += 2)
            pairs[r][(group + k) / 2] = added<UnzipInGroups>(sums[r][k], sums[r][k + 1]);
        }
      }
      FUSER_UNROLL
      for (int r = 0; r < Rows; ++r) {
        Ints fours[kLanes / 4];
        FUSER_UNROLL
        for (int i = 0; i < kLanes / 4; ++i)
          fours[i] = added<UnzipInGroups>(pairs[r][2 * i], pairs[r][2 * i + 1]);
        store(scores_[r] + first, to_floats(fold_groups<kLanes / 4>(fours)));
      }
    }
  }

  // Takes the values' scales into the weights, and gives the step in which those are then rounded.
  FUSER_INLINE float round_weights(float* weights, int padded, uint16_t* rounded) const {
    for (int i = 0; i < padded; i += kLanes)
      store(weights + i, load<Floats>(weights + i) * load<Floats>(value_scales_ + i));
    const float step = greater(peak_of(weights, padded) / kLargestShort, 0x1p-126f), inverse = 1 / step;
    for (int i = 0; i < padded; i += kLanes) {
      const Words bits = Words(fma(load<Floats>(weights + i), splat(inverse), splat(kToInteger)));
      store(rounded + i, __builtin_convertvector(bits, Weights));
    }
    return step;
  }

  // From one half of each group of four lanes: two codes of `a` and the same two of `b`, in each lane.
  template <int Half, int... Place>
  static FUSER_INLINE Words paired(Words a, Words b, std::integer_sequence<int, Place...>) {
    constexpr auto source = [](int i) { return i / 8 * 8 + Half * 4 + i % 8 / 2 + i % 2 * 2 * kLanes; };
#ifdef __clang__
    return Words(__builtin_shufflevector(Shorts(a), Shorts(b), source(Place)...));
#else
    return Words(__builtin_shuffle(Shorts(a), Shorts(b), Shorts{source(Place)...}));
#endif
  }

  // A lane adds up one feature, of two positions at a time. The next keys are fetched meanwhile.
  template <int Rows>
  void mix(int count, const float* shrink, const float* steps, Floats* out) const {
    constexpr int kHalves = Rows * 4 <= kRegisters / 2 ? 2 : 1;
    const int64_t stride = block_.values.stride, out_stride = value_vectors_ * 4;
    const int64_t share = 2 * block_.keys.stride / value_vectors_ / (2 / kHalves);
    uintptr_t upcoming = reinterpret_cast<uintptr_t>(keys_) + kKeyTile * block_.keys.stride;
    const auto pass = [&](auto start, int64_t v, int words) FUSER_LAMBDA {
      constexpr int kFirst = decltype(start)::value;
      constexpr std::make_integer_sequence<int, 2 * kLanes> kPlaces;
      Ints sums[Rows][2 * kHalves] = {};
      const auto add = [&](int k, Words a, Words b) FUSER_LAMBDA {
        const Codes codes[] = {Codes(paired<kFirst>(a, b, kPlaces)), Codes(paired<1>(a, b, kPlaces))};
        FUSER_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Words weights = splat_word(load<uint32_t>(weights_[r] + k));
          FUSER_UNROLL
          for (int i = 0; i < 2 * kHalves; ++i) {
            sums[r][i] = dot_shorts(sums[r][i], i % 2 ? codes[i / 2].odd : codes[i / 2].even, weights);
            pin(sums[r][i]);
          }
        }
      };
      const uint8_t* at = values_ + v * kVectorBytes;
      int k = 0;
      for (; k + 1 < count; k += 2, at += 2 * stride, upcoming += share) {
        prefetch<kHalves * kVectorBytes / kCacheLine + 1, kToL1>(upcoming);
        add(k, codes_at(at, words), codes_at(at + stride, words));
      }
      if (k < count) add(k, codes_at(at, words), Words{});
      FUSER_UNROLL
      for (int r = 0; r < Rows; ++r) {
        FUSER_UNROLL
        for (int i = 0; i < 2 * kHalves; ++i) {
          Floats& sum = out[r * out_stride + 4 * v + 2 * kFirst + i];
          sum = fma(sum, splat(shrink[r]), to_floats(sums[r][i]) * steps[r]);
        }
      }
    };
    for_codes(block_.values.size, [&](int64_t v, int words) FUSER_LAMBDA {
      pass(Constant<0>{}, v, words);
      if constexpr (kHalves == 1) pass(Constant<1>{}, v, words);
    });
  }

  // Of every 16 features, the first two vectors of four have the first 8, and the others the last 8.
  void write(const Partial& partial) const {
    for (int64_t row = 0; row < block_.count; ++row) {
      for (int64_t i = 0; i < 2 * value_vectors_; ++i) {
        const Floats* sums = sums_ + row * value_vectors_ * 4 + 2 * i;
        const Pair pair = zip(sums[0], sums[1]);
        const Floats runs[] = {pair.first, pair.second};
        for (int run = 0; run < kLanes / 4; ++run) {
          const int64_t feature = i / 2 * kVectorBytes + 16 * run + i % 2 * 8;
          if (feature >= block_.sum_stride) break;
          __builtin_memcpy(partial.sums + row * block_.sum_stride + feature,
                           reinterpret_cast<const float*>(runs) + 8 * run, 8 * sizeof(float));
        }
      }
    }
  }

  const Block& block_;
  const int64_t key_vectors_, value_vectors_;
  Words* const queries_;
  Floats* const sums_;
  const uint8_t *keys_, *values_;  // of this tile
  float steps_[kMostQueries];      // of each rounded query, times the scale of the scores
  alignas(kCacheLine) float key_scales_[kKeyTile], value_scales_[kKeyTile], scores_[kRows][kKeyTile];
  alignas(kCacheLine) uint16_t weights_[kRows][kKeyTile];
};

}  // namespace
}  // namespace fuser
