// Attention for a few queries, which is bound by memory. A lane holds a feature, and each key and value is
// fetched once for all the queries. Values are prefetched while keys are read, and the next keys while
// values are.
#pragma once

#include "layers/attention/micro/scores.h"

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

template <template <int> class Pattern, class Vector>
FUSER_INLINE Vector added(Vector a, Vector b) {
  return Vector(shuffle<Pattern<0>>(Floats(a), Floats(b), AllLanes{})) +
         Vector(shuffle<Pattern<1>>(Floats(a), Floats(b), AllLanes{}));
}

// As `fold` of kLanes vectors, of which each two have been through added<UnzipInGroups>.
template <int Count = kLanes / 2, class Vector>
FUSER_INLINE Vector fold_pairs(const Vector* pairs) {
  if constexpr (Count == 2) {
    return added<UnzipInGroups>(pairs[0], pairs[1]);
  } else {
    return added<UnzipGroups>(fold_pairs<Count / 2>(pairs), fold_pairs<Count / 2>(pairs + Count / 2));
  }
}

// Turns one query's scores into weights, and gives the factor by which its earlier weights shrink.
inline float weigh_row(const Block& block, int64_t row, int64_t key, int count, float* scores,
                       const Partial& partial) {
  const bool plain = key >= block.plain_begin && key + count <= block.plain_end;
  const Floats before = splat(partial.most[row]);
  Floats most = before, total{};
  const int untouched = plain && block.scoring.softcap == 0 ? count / kLanes * kLanes : 0;
  for (int i = 0; i < untouched; i += kLanes) most = larger(load<Floats>(scores + i), most);
  for (int i = untouched; i < count; i += kLanes) {
    const int n = lesser(kLanes, count - i);
    Floats x = load<Floats>(scores + i);
    if (block.scoring.softcap != 0) x = capped(x, block.scoring.softcap);
    x = plain ? first_lanes(x, n, -kInfinity) : masked(x, block.scoring, block.queries[row], key + i, n);
    store(scores + i, x);
    most = larger(x, most);
  }
  const Floats pivot = pivot_of(splat(partial.most[row] = largest(most)));
  for (int i = 0; i < count; i += kLanes) {
    const Floats weights = exp_nonpositive(load<Floats>(scores + i) - pivot);
    store(scores + i, weights);
    total += weights;
  }
  const float shrink = exp_nonpositive(before - pivot)[0];
  partial.total[row] = partial.total[row] * shrink + sum_lanes(total);
  return shrink;
}

template <ElementType Type>
class FewQueries {
 public:
  static void attend(const Block& block, int64_t begin, int64_t end, const Partial& partial, float* scores) {
    for (int64_t row = 0; row < block.count; ++row) partial.most[row] = -kInfinity, partial.total[row] = 0;
    for (int64_t key = begin; key < lesser(end, begin + kKeyTile); ++key)
      prefetch_values(from(block.keys.rows, key * block.keys.stride), block.keys.size);
    __builtin_memset(partial.sums, 0, block.count * block.sum_stride * sizeof(float));
    for (int64_t key = begin; key < end; key += kKeyTile) {
      const int count = int(lesser<int64_t>(kKeyTile, end - key));
      for (int64_t row = 0; row < block.count; row += kRows) {
        with_constant<kRows>(block.count - row, [&](auto rows) FUSER_LAMBDA {
          constexpr int kCount = decltype(rows)::value;
          float shrink[kCount];
          (block.keys.size % kLanes ? score<kCount, false> : score<kCount, true>)(block, row, key, count,
                                                                                  scores);
          for (int r = 0; r < kCount; ++r)
            shrink[r] = weigh_row(block, row + r, key, count, scores + r * kKeyTile, partial);
          mix<kCount>(block, key, count, scores, shrink, partial.sums + row * block.sum_stride);
        });
      }
    }
  }

 private:
  static constexpr int kRows = 4;
  static constexpr int64_t kBytes = bytes_of(Type, 1);

  static FUSER_INLINE uintptr_t address(const Positions& positions, int64_t key) {
    return reinterpret_cast<uintptr_t>(positions.rows.data) + key * positions.stride * kBytes;
  }

  // Without `Whole`, a row ends in a partial vector, whose reading costs the sums their registers.
  template <int Rows, bool Whole>
  static void score(const Block& block, int64_t row, int64_t key, int count, float* scores) {
    constexpr int kKeys = Rows * 5 < kRegisters ? 4 : 2;
    const float* features = block.features + row * block.feature_stride;
    const int64_t stride = block.keys.stride, size = block.keys.size, feature_stride = block.feature_stride;
    const Reals keys = from(Reals{block.keys.rows.data, Type}, key * stride);
    const uintptr_t to_values = address(block.values, 0) - address(block.keys, 0);
    const int padded = (count + kLanes - 1) / kLanes * kLanes;
    Floats pairs[Rows][kKeyTile / 2];
    for (int first = 0; first < padded; first += kKeys) {
      Floats sums[Rows][kKeys];
      const uint8_t* starts[kKeys];
      FUSER_UNROLL
      for (int k = 0; k < kKeys; ++k) {
        starts[k] = address_of(keys, lesser(first + k, count - 1) * stride);
        for (int64_t i = 0; i < size * kBytes; i += kCacheLine)
          prefetch<1, kToL1>(reinterpret_cast<uintptr_t>(starts[k]) + to_values + i);
        FUSER_UNROLL
        for (int r = 0; r < Rows; ++r) sums[r][k] = Floats{};
      }
      int64_t i = 0;
      do {
        Floats queries[Rows];
        FUSER_UNROLL
        for (int r = 0; r < Rows; ++r) queries[r] = load<Floats>(features + r * feature_stride + i);
        FUSER_UNROLL
        for (int k = 0; k < kKeys; ++k) {
          const Floats x = get({starts[k], Type}, i, Whole ? kLanes : int(lesser<int64_t>(kLanes, size - i)));
          FUSER_UNROLL
          for (int r = 0; r < Rows; ++r) accumulate(sums[r][k], x, queries[r]);
        }
      } while ((i += kLanes) < size);
      FUSER_UNROLL
      for (int r = 0; r < Rows; ++r) {
        FUSER_UNROLL
        for (int k = 0; k < kKeys; k += 2)
          pairs[r][(first + k) / 2] = added<UnzipInGroups>(sums[r][k], sums[r][k + 1]);
      }
    }
    for (int r = 0; r < Rows; ++r) {
      for (int first = 0; first < padded; first += kLanes)
        store(scores + r * kKeyTile + first, fold_pairs(pairs[r] + first / 2) * block.scoring.scale);
    }
  }

  template <int Rows>
  static void mix(const Block& block, int64_t key, int count, const float* weights, const float* shrink,
                  float* out) {
    const int64_t stride = block.values.stride, size = block.values.size,
                  key_bytes = block.keys.stride * kBytes;
    const auto columns = [&](auto width, int64_t column, int n) FUSER_LAMBDA {
      constexpr int kCount = decltype(width)::value;
      const Reals values = from(Reals{block.values.rows.data, Type}, key * stride + column);
      uintptr_t upcoming = address(block.keys, key + kKeyTile) + column * kBytes;
      Floats sums[Rows][kCount];
      FUSER_UNROLL
      for (int i = 0; i < Rows * kCount; ++i) sums[i % Rows][i / Rows] = Floats{};
      for (int k = 0; k < count; ++k, upcoming += key_bytes) {
        prefetch<(kCount * kLanes * kBytes + kCacheLine - 1) / kCacheLine, kToL1>(upcoming);
        Floats own[Rows];
        FUSER_UNROLL
        for (int r = 0; r < Rows; ++r) own[r] = splat(weights[r * kKeyTile + k]);
        FUSER_UNROLL
        for (int v = 0; v < kCount; ++v) {
          const Floats x = get(values, k * stride + v * kLanes, n);
          FUSER_UNROLL
          for (int r = 0; r < Rows; ++r) accumulate(sums[r][v], x, own[r]);
        }
      }
      FUSER_UNROLL
      for (int r = 0; r < Rows; ++r) {
        FUSER_UNROLL
        for (int v = 0; v < kCount; ++v) {
          float* at = out + r * block.sum_stride + column + v * kLanes;
          store(at, fma(load<Floats>(at), splat(shrink[r]), sums[r][v]));
        }
      }
    };
    constexpr int kWidth = Rows * 5 < kRegisters ? 4 : 2;
    int64_t done = 0;
    for (; done + kWidth * kLanes <= size; done += kWidth * kLanes) columns(Constant<kWidth>{}, done, kLanes);
    for_vectors(size - done, [&](int64_t i, int n) FUSER_LAMBDA { columns(Constant<1>{}, done + i, n); });
  }
};

}  // namespace
}  // namespace fuser
