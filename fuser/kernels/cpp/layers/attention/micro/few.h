// Attention for a few queries, which is bound by memory. A lane holds a feature, and each key and value is
// fetched once for all the queries. Values are prefetched while keys are read, and the next keys while
// values are.
#pragma once

#include "layers/attention/micro/scores.h"

namespace fuser {
namespace {

// Turns one query's scores into weights, and gives the factor by which its earlier weights shrink.
inline float weigh_row(const Block& block, int64_t row, int64_t key, int count, float* scores,
                       const Partial& partial) {
  const bool plain = key >= block.plain_begin && key + count <= block.plain_end;
  const Floats before = splat(partial.most[row]);
  Floats most = before, total{};
  for (int i = 0; i < count; i += kLanes) {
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
          score<kCount>(block, row, key, count, scores);
          for (int r = 0; r < kCount; ++r)
            shrink[r] = weigh_row(block, row + r, key, count, scores + r * kKeyTile, partial);
          mix<kCount>(block, key, count, scores, shrink, partial.sums + row * block.sum_stride);
        });
      }
    }
  }

 private:
  // The sums of a register tile take half of the registers.
  static constexpr int kRows = 4;
  static constexpr int kWidth = kRegisters / 2 / kRows;
  static constexpr int64_t kBytes = bytes_of(Type, 1);

  static FUSER_INLINE uintptr_t address(const Positions& positions, int64_t key) {
    return reinterpret_cast<uintptr_t>(positions.rows.data) + key * positions.stride * kBytes;
  }

  template <int Rows>
  static void score(const Block& block, int64_t row, int64_t key, int count, float* scores) {
    const Reals keys{block.keys.rows.data, Type};
    const float* features = block.features + row * block.feature_stride;
    const int64_t stride = block.keys.stride, size = block.keys.size, feature_stride = block.feature_stride;
    for (int first = 0; first < count; first += kLanes) {
      Floats folded[Rows][kLanes / kWidth];
      for (int group = 0; group < kLanes / kWidth; ++group) {
        Floats sums[Rows][kWidth] = {};
        int64_t starts[kWidth];
        FUSER_UNROLL
        for (int k = 0; k < kWidth; ++k)
          starts[k] = (key + lesser(first + group * kWidth + k, count - 1)) * stride;
        const uintptr_t values = address(block.values, 0);
        for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA {
          Floats queries[Rows];
          FUSER_UNROLL
          for (int r = 0; r < Rows; ++r) queries[r] = load<Floats>(features + r * feature_stride + i);
          FUSER_UNROLL
          for (int k = 0; k < kWidth; ++k) {
            prefetch<1, kToL1>(values + (starts[k] + i) * kBytes);
            const Floats x = get(keys, starts[k] + i, n);
            FUSER_UNROLL
            for (int r = 0; r < Rows; ++r) accumulate(sums[r][k], x, queries[r]);
          }
        });
        FUSER_UNROLL
        for (int r = 0; r < Rows; ++r) folded[r][group] = fold<kWidth>(sums[r]);
      }
      FUSER_UNROLL
      for (int r = 0; r < Rows; ++r) {
        store(scores + r * kKeyTile + first, fold<kLanes / kWidth>(folded[r]) * block.scoring.scale);
      }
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
      Floats sums[Rows][kCount] = {};
      for (int k = 0; k < count; ++k, upcoming += key_bytes) {
        prefetch<(kCount * kLanes * kBytes + kCacheLine - 1) / kCacheLine, kToL1>(upcoming);
        Floats x[kCount];
        FUSER_UNROLL
        for (int v = 0; v < kCount; ++v) x[v] = get(values, k * stride + v * kLanes, n);
        FUSER_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Floats weight = splat(weights[r * kKeyTile + k]);
          FUSER_UNROLL
          for (int v = 0; v < kCount; ++v) accumulate(sums[r][v], x[v], weight);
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
    int64_t done = 0;
    for (; done + kWidth * kLanes <= size; done += kWidth * kLanes) columns(Constant<kWidth>{}, done, kLanes);
    for_vectors(size - done, [&](int64_t i, int n) FUSER_LAMBDA { columns(Constant<1>{}, done + i, n); });
  }
};

}  // namespace
}  // namespace fuser
