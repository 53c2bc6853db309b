// Attention for many queries, which is bound by arithmetic. A lane holds a query, so the softmax needs no
// sum across lanes, and both products read the keys and values one number at a time, in rows of any size.
#pragma once

#include "layers/attention/micro/scores.h"

namespace fuser {
namespace {

// A block of up to Vectors * kLanes queries.
template <int Vectors>
class ManyQueries {
 public:
  static void attend(const Block& block, int64_t begin, int64_t end, const Partial& partial, float* work) {
    ManyQueries state(block, work);
    for (int64_t key = begin; key < end; key += kKeyTile) state.add_tile(key, end);
    state.write(partial);
  }

 protected:
  using Row = Floats[Vectors];  // one number for each query

  ManyQueries(const Block& block, float* work)
      : block_(block),
        features_(reinterpret_cast<Row*>(work)),
        sums_(features_ + block.feature_stride),
        scores_(sums_ + block.sum_stride),
        dense_(reinterpret_cast<float*>(scores_ + kKeyTile)) {
    __builtin_memset(sums_, 0, block.sum_stride * sizeof(Row));
    for (int v = 0; v < Vectors; ++v) {
      most_[v] = splat(-kInfinity), total_[v] = Floats{};
      for (int64_t i = 0; i < block.key_start.size + block.keys.size; i += kLanes) {
        transposed(
            [&](int lane) FUSER_LAMBDA {
              return load<Floats>(block.features + query(v, lane) * block.feature_stride + i);
            },
            [&](int lane, Floats x) FUSER_LAMBDA { features_[i + lane][v] = x; });
      }
    }
  }

  // Lanes past the last query repeat it.
  FUSER_INLINE int64_t query(int vector, int lane) const {
    return lesser<int64_t>(vector * kLanes + lane, block_.count - 1);
  }

  // Rows that lie far apart would crowd into a few sets of the cache, so they are copied as halves are.
  // The copy spares that of a tile with rows of `after` values.
  const float* tile_of(const Positions& positions, int64_t key, int count, int64_t after = 0) const {
    const Reals rows = from(positions.rows, key * positions.stride);
    if (rows.type == ElementType::kFloat32 && positions.stride == positions.size)
      return static_cast<const float*>(rows.data);
    float* dense = dense_ + after * kKeyTile;
    for (int k = 0; k < count; ++k) read_row(positions, key + k, dense + k * positions.size);
    return dense;
  }

  // Calls finish(r, v, sum), where sum adds up numbers[r * row_step + k * step] * rows[k][v] over k.
  template <class Finish>
  static FUSER_INLINE void multiply(const float* numbers, int64_t count, int64_t row_step, int64_t step,
                                    const Row* rows, int64_t depth, Finish finish) {
    const auto register_tile = [&](auto height, int64_t first) FUSER_LAMBDA {
      constexpr int kRows = decltype(height)::value;
      Floats sums[kRows][Vectors] = {};
      const float* at = numbers + first * row_step;
      for (const Row* row = rows; row < rows + depth; ++row, at += step) {
        Floats x[Vectors];
        FUSER_UNROLL
        for (int v = 0; v < Vectors; ++v) x[v] = (*row)[v];
        FUSER_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Floats number = splat(at[r * row_step]);
          FUSER_UNROLL
          for (int v = 0; v < Vectors; ++v) accumulate(sums[r][v], x[v], number);
        }
      }
      FUSER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        FUSER_UNROLL
        for (int v = 0; v < Vectors; ++v) finish(first + r, v, sums[r][v]);
      }
    };
    constexpr int kHeight = Vectors * 8 <= kRegisters / 2 ? 8 : 4;
    int64_t done = 0;
    for (; done + kHeight <= count; done += kHeight) register_tile(Constant<kHeight>{}, done);
    for (; done < count; ++done) register_tile(Constant<1>{}, done);
  }

  // While a key's scores are computed, its value and the next tile's key are fetched.
  FUSER_INLINE void prefetch_for(int64_t key, int64_t end) const {
    const Positions &keys = block_.keys, &values = block_.values;
    prefetch_values(from(values.rows, key * values.stride), values.size);
    if (key + kKeyTile < end) prefetch_values(from(keys.rows, (key + kKeyTile) * keys.stride), keys.size);
  }

  void add_tile(int64_t key, int64_t end) {
    const int count = int(lesser<int64_t>(kKeyTile, end - key));
    Row *const scores = scores_, *const sums = sums_;
    const Scoring scoring = block_.scoring;
    const int64_t size = block_.keys.size, value_size = block_.values.size;
    const Positions& start = block_.key_start;
    const float* start_tile = start.size > 0 ? tile_of(start, key, count) : nullptr;
    if (start_tile) {
      multiply(start_tile, count, start.size, 1, features_, start.size,
               [&](int64_t k, int v, Floats dot) FUSER_LAMBDA { scores[k][v] = dot; });
    }
    multiply(tile_of(block_.keys, key, count, start.size), count, size, 1, features_ + start.size, size,
             [&](int64_t k, int v, Floats dot) FUSER_LAMBDA {
               if (v == 0) prefetch_for(key + k, end);
               scores[k][v] = (start_tile ? scores[k][v] + dot : dot) * scoring.scale;
             });
    cap_and_mask(scores, key, count, end);
    Row shrink;
    weigh(count, shrink);
    const bool is_latent = start.rows.data == block_.values.rows.data;
    multiply(
        is_latent ? start_tile : tile_of(block_.values, key, count), value_size, 1, value_size, scores, count,
        [&](int64_t i, int v, Floats sum) FUSER_LAMBDA { sums[i][v] = fma(sums[i][v], shrink[v], sum); });
  }

  void cap_and_mask(Row* scores, int64_t key, int count, int64_t end) const {
    const float cap = block_.scoring.softcap;
    for (int k = 0; k < count && cap != 0; ++k) {
      for (Floats& x : scores[k]) x = capped(x, cap);
    }
    for (int k = 0; k < count; k += kLanes) {
      const int n = lesser(kLanes, count - k);
      if (key + k < block_.plain_begin || key + k + n > block_.plain_end)
        mask(scores + k, key + k, n, key + k + kKeyTile < end);
    }
  }

  // A mask has its keys side by side, so a square of scores is turned to meet it, and turned back.
  void mask(Row* scores, int64_t key, int count, bool more) const {
    for (int64_t row = 0; more && !block_.scoring.one_bias && row < block_.count; ++row) {
      __builtin_prefetch(from(block_.queries[row].mask.bias, key + kKeyTile).data, 0, kToL2);
    }
    if (count == kLanes && only_adds(key)) return add_bias(scores, key);
    for (int v = 0; v < Vectors; ++v) {
      Floats square[kLanes];
      transposed([&](int lane) FUSER_LAMBDA { return lane < count ? scores[lane][v] : Floats{}; },
                 [&](int lane, Floats x) FUSER_LAMBDA { square[lane] = x; });
      for (int lane = 0; lane < kLanes; ++lane)
        square[lane] = masked(square[lane], block_.scoring, block_.queries[query(v, lane)], key, count);
      transposed([&](int lane) FUSER_LAMBDA { return square[lane]; },
                 [&](int lane, Floats x) FUSER_LAMBDA { scores[lane][v] = x; });
    }
  }

  // Whether a bias is all that happens to a vector of keys, for every query.
  bool only_adds(int64_t key) const {
    bool only = true;
    for (const Query* each = block_.queries; each < block_.queries + block_.count; ++each)
      only &= each->mask.bias.data && !each->mask.keep && each->begin <= key && key + kLanes <= each->end;
    return only;
  }

  // Then the bias is turned instead, which is half the work.
  void add_bias(Row* scores, int64_t key) const {
    for (int v = 0; v < Vectors; ++v) {
      transposed(
          [&](int lane) FUSER_LAMBDA {
            return bias_of(block_.scoring, block_.queries[query(v, lane)].mask, key, kLanes);
          },
          [&](int lane, Floats x) FUSER_LAMBDA { scores[lane][v] += x; });
    }
  }

  // Turns the scores into weights, and gives the factors by which the earlier weights shrink.
  FUSER_INLINE void weigh(int count, Row& shrink) {
    Row* const scores = scores_;
    Row most, pivot, total = {};
    FUSER_UNROLL
    for (int v = 0; v < Vectors; ++v) most[v] = most_[v];
    for (int k = 0; k < count; ++k) {
      FUSER_UNROLL
      for (int v = 0; v < Vectors; ++v) most[v] = larger(scores[k][v], most[v]);
    }
    FUSER_UNROLL
    for (int v = 0; v < Vectors; ++v) pivot[v] = pivot_of(most[v]);
    for (int k = 0; k < count; ++k) {
      FUSER_UNROLL
      for (int v = 0; v < Vectors; ++v) total[v] += scores[k][v] = exp_nonpositive(scores[k][v] - pivot[v]);
    }
    FUSER_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      shrink[v] = exp_nonpositive(most_[v] - pivot[v]);
      total_[v] = fma(total_[v], shrink[v], total[v]);
      most_[v] = most[v];
    }
  }

  void write(const Partial& partial) const {
    __builtin_memcpy(partial.most, most_, block_.count * sizeof(float));
    __builtin_memcpy(partial.total, total_, block_.count * sizeof(float));
    for (int v = 0; v < Vectors; ++v) {
      for (int64_t i = 0; i < block_.sum_stride; i += kLanes) {
        transposed([&](int lane) FUSER_LAMBDA { return sums_[i + lane][v]; },
                   [&](int lane, Floats x)
                       FUSER_LAMBDA { store(partial.sums + query(v, lane) * block_.sum_stride + i, x); });
      }
    }
  }

  const Block& block_;
  Row *const features_, *const sums_, *const scores_;
  float* const dense_;  // a tile of keys or values
  Row most_, total_;
};

}  // namespace
}  // namespace fuser
