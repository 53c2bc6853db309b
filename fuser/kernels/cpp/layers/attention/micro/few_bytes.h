// Attention for a few queries on an int8 cache. Both products are in integers. The queries and the weights
// get 16 bits, so they add nothing to the cache's own error, and on x86 that is as fast as 8 bits.
#pragma once

#include "layers/attention/micro/byte_rows.h"
#include "layers/attention/micro/few.h"

namespace fuser {
namespace {

class FewQueriesOnBytes {
 public:
  static void attend(const Block& block, int64_t begin, int64_t end, const Partial& partial, float* work) {
    for (int64_t key = begin; key < lesser(end, begin + kKeyTile); ++key)
      prefetch_values(from(block.keys.rows, key * block.keys.stride), block.keys.size + kScaleBytes);
    FewQueriesOnBytes state(block, work);
    for (int64_t row = 0; row < block.count; ++row) partial.most[row] = -kInfinity, partial.total[row] = 0;
    for (int64_t key = begin; key < end; key += kKeyTile) state.add_tile(key, end, partial);
    state.write(partial);
  }

 private:
  using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
  using UnsignedShorts = uint16_t __attribute__((vector_size(kVectorBytes)));
  using Weights = uint16_t __attribute__((vector_size(kVectorBytes / 2)));
  static constexpr int kRows = 4;
  static constexpr float kLargestShort = 32767;

  // The even or the odd codes of a vector, as int16.
  static FUSER_INLINE Words evens(Words x) { return odds(Words(UnsignedShorts(x) << 8)); }
  static FUSER_INLINE Words odds(Words x) { return Words(Shorts(x) >> 8); }

  FewQueriesOnBytes(const Block& block, float* work)
      : block_(block),
        key_vectors_((block.keys.size + kVectorBytes - 1) / kVectorBytes),
        value_vectors_((block.values.size + kVectorBytes - 1) / kVectorBytes),
        queries_(reinterpret_cast<Words*>(work)),
        sums_(reinterpret_cast<Floats*>(queries_ + block.count * key_vectors_ * 2)) {
    __builtin_memset(sums_, 0, block.count * value_vectors_ * 4 * sizeof(Floats));
    for (int64_t row = 0; row < block.count; ++row) round_query(row);
  }

  // Of each vector of codes, the even features come first.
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

  template <bool Whole>
  static FUSER_INLINE Words codes_at(const uint8_t* row, int64_t place, int64_t size) {
    const int words = Whole ? kLanes : int(lesser<int64_t>(size - place, kVectorBytes) / 4);
    return Words(get({row + place, ElementType::kFloat32}, 0, words));
  }

  void add_tile(int64_t key, int64_t end, const Partial& partial) {
    const int count = int(lesser<int64_t>(kKeyTile, end - key));
    const Positions &keys = block_.keys, &values = block_.values;
    keys_ = address_of(keys.rows, key * keys.stride), values_ = address_of(values.rows, key * values.stride);
    const int padded = (count + kLanes - 1) / kLanes * kLanes;
    // What a vector holds beyond its row has no effect, so it can be read whole if enough rows follow.
    const auto is_whole = [&](const Positions& part) {
      return part.size % kVectorBytes == 0 || (end - key - count) * part.size >= kVectorBytes;
    };
    gather_scales(keys_, keys, count, padded, key_scales_);
    for (int64_t row = 0; row < block_.count; row += kRows) {
      with_constant<kRows>(block_.count - row, [&](auto rows) FUSER_LAMBDA {
        constexpr int kCount = decltype(rows)::value;
        is_whole(keys) ? score<kCount, true>(row, count) : score<kCount, false>(row, count);
        if (row == 0) gather_scales(values_, values, count, padded, value_scales_);
        float shrink[kCount], steps[kCount];
        for (int r = 0; r < kCount; ++r)
          shrink[r] = weigh_row(block_, row + r, key, count, scores_[r], partial);
        for (int r = 0; r < kCount; ++r) steps[r] = round_weights(scores_[r], padded, weights_[r]);
        upcoming_ = reinterpret_cast<uintptr_t>(keys_) + kKeyTile * keys.stride;
        for (int64_t v = 0; v < value_vectors_; ++v) {
          Floats* sums = sums_ + (row * value_vectors_ + v) * 4;
          v + 1 < value_vectors_ || is_whole(values) ? mix<kCount, true>(v, count, shrink, steps, sums)
                                                     : mix<kCount, false>(v, count, shrink, steps, sums);
        }
      });
    }
  }

  static FUSER_INLINE void gather_scales(const uint8_t* rows, const Positions& positions, int count,
                                         int padded, float* scales) {
    const int64_t size = positions.size, stride = positions.stride;
    FUSER_UNROLL
    for (int k = 0; k < count; ++k) scales[k] = scale_of(rows + k * stride, size);
    for (int k = count; k < padded; ++k) scales[k] = 0;
  }

  // The values are fetched meanwhile.
  template <int Rows, bool Whole>
  __attribute__((noinline)) void score(int64_t row, int count) {
    constexpr int kWidth = Rows * 4 <= kRegisters - 4 ? 4 : 2;
    const int64_t stride = block_.keys.stride, size = block_.keys.size, query_stride = key_vectors_ * 2;
    const uint8_t* const keys = keys_;
    const uintptr_t to_values = reinterpret_cast<uintptr_t>(values_) - reinterpret_cast<uintptr_t>(keys);
    const int padded = (count + kLanes - 1) / kLanes * kLanes;
    Ints pairs[Rows][kKeyTile / 2];
    for (int first = 0; first < padded; first += kWidth) {
      Ints sums[Rows][kWidth];
      const uint8_t* starts[kWidth];
      FUSER_UNROLL
      for (int k = 0; k < kWidth; ++k) {
        starts[k] = keys + lesser(first + k, count - 1) * stride;
        FUSER_UNROLL
        for (int r = 0; r < Rows; ++r) sums[r][k] = Ints{};
      }
      const Words* query = queries_ + row * query_stride;
      int64_t place = 0;
      do {
        FUSER_UNROLL
        for (int k = 0; k < kWidth; ++k) {
          prefetch<1, kToL1>(reinterpret_cast<uintptr_t>(starts[k]) + place + to_values);
          const Words codes = codes_at<Whole>(starts[k], place, size), even = evens(codes), odd = odds(codes);
          FUSER_UNROLL
          for (int r = 0; r < Rows; ++r) {
            sums[r][k] = dot_shorts(sums[r][k], even, query[r * query_stride]), pin(sums[r][k]);
            sums[r][k] = dot_shorts(sums[r][k], odd, query[r * query_stride + 1]), pin(sums[r][k]);
          }
          __asm__ volatile("" : "+r"(query));  // There are no registers to keep the queries in.
        }
        query += 2;
      } while ((place += kVectorBytes) < size);
      FUSER_UNROLL
      for (int r = 0; r < Rows; ++r) {
        FUSER_UNROLL
        for (int k = 0; k < kWidth; k += 2)
          pairs[r][(first + k) / 2] = added<UnzipInGroups>(sums[r][k], sums[r][k + 1]);
      }
    }
    for (int r = 0; r < Rows; ++r) {
      const float step = steps_[row + r];
      for (int first = 0; first < padded; first += kLanes)
        store(scores_[r] + first,
              to_floats(fold_pairs(pairs[r] + first / 2)) * step * load<Floats>(key_scales_ + first));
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

  // One vector of codes. A lane adds up one feature, of two positions at a time. The next keys are fetched
  // meanwhile.
  template <int Rows, bool Whole, int First = 0>
  __attribute__((noinline)) void mix(int64_t vector, int count, const float* shrink, const float* steps,
                                     Floats* out) {
    constexpr int kHalves = Rows * 4 <= kRegisters - 4 ? 2 : 1;
    constexpr std::make_integer_sequence<int, 2 * kLanes> kPlaces;
    const int64_t stride = block_.values.stride, size = block_.values.size, place = vector * kVectorBytes;
    const int64_t share = kHalves * (kVectorBytes + kScaleBytes), out_stride = value_vectors_ * 4;
    Ints sums[Rows][2 * kHalves];
    FUSER_UNROLL
    for (int i = 0; i < Rows * 2 * kHalves; ++i) sums[i % Rows][i / Rows] = Ints{};
    uintptr_t upcoming = upcoming_;
    const uint8_t* row = values_;
    int k = 0;
    do {
      prefetch<kHalves * kVectorBytes / kCacheLine + 1, kToL1>(upcoming);
      const uint8_t* next = k + 1 < count ? row + stride : row;  // A weight past the last is 0.
      FUSER_UNROLL
      for (int half = 0; half < kHalves; ++half) {
        const Words a = codes_at<Whole>(row, place, size), b = codes_at<Whole>(next, place, size);
        const Words codes = First + half ? paired<1>(a, b, kPlaces) : paired<0>(a, b, kPlaces);
        const Words even = evens(codes), odd = odds(codes);
        FUSER_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Words weights = splat_word(load<uint32_t>(weights_[r] + k));
          sums[r][2 * half] = dot_shorts(sums[r][2 * half], even, weights), pin(sums[r][2 * half]);
          sums[r][2 * half + 1] = dot_shorts(sums[r][2 * half + 1], odd, weights), pin(sums[r][2 * half + 1]);
        }
        __asm__ volatile("" : "+r"(k), "+r"(row), "+r"(next));  // Nor are there any for these operands.
      }
      row = next + stride, upcoming += share;
    } while ((k += 2) < count);
    upcoming_ = upcoming;
    FUSER_UNROLL
    for (int r = 0; r < Rows; ++r) {
      FUSER_UNROLL
      for (int i = 0; i < 2 * kHalves; ++i) {
        Floats* sum = out + r * out_stride + 2 * First + i;
        *sum = fma(*sum, splat(shrink[r]), to_floats(sums[r][i]) * steps[r]);
      }
    }
    if constexpr (First + kHalves < 2) mix<Rows, Whole, 1>(vector, count, shrink, steps, out);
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
  uintptr_t upcoming_;             // how far the next tile's keys have been fetched
  float steps_[kMostQueries];      // of each rounded query, times the scale of the scores
  alignas(kCacheLine) float key_scales_[kKeyTile], value_scales_[kKeyTile], scores_[kRows][kKeyTile];
  alignas(kCacheLine) uint16_t weights_[kRows][kKeyTile];
};

}  // namespace
}  // namespace fuser
