// Attention for many queries with both products in integers, on the codes of micro/codes.h.
//
// The weights of each tile are rounded against that tile's own largest, so a small weight is lost only
// beside a large one among the same 64 keys.
#pragma once

#include "layers/attention/micro/codes.h"
#include "layers/attention/micro/many.h"

namespace fuser {
namespace {

#ifdef FUSER_LONG_DOTS

// scale * 2^(x - 639), within 0.35%, for x below 640. It is never subnormal, nor 0.
FUSER_INLINE Floats rough_power(Floats x, float scale) {
  // From 512 to 1024, the bits of x hold those of a float that is right at each whole x, and linear between.
  const Ints least = Ints(splat(512 + 17));
  const Words linear = Words(Ints(x) > least ? Ints(x) : least) << 9;
  const float correction[] = {0.2337018f * scale, -0.6942245f * scale, 1.4570823f * scale};
  return Floats(linear) * polynomial(Floats(linear | 0x3F800000), correction);
}

template <int Vectors>
class IntegerQueries : ManyQueries<Vectors> {
 public:
  static bool attend(const Block& block, const CodedHead& head, int64_t begin, int64_t end,
                     const Partial& partial, float* work) {
    IntegerQueries state(block, head, work);
    if (!state.round_queries()) return false;
    for (int64_t first = begin - (begin - head.begin) % kKeyTile; first < end; first += kKeyTile) {
      state.add_tile(state.codes_.tile((first - head.begin) / kKeyTile), first,
                     int(greater<int64_t>(begin - first, 0)), int(lesser<int64_t>(end - first, kKeyTile)));
    }
    return state.finish(partial);
  }

 private:
  using Base = ManyQueries<Vectors>;
  using Base::block_, Base::features_, Base::most_, Base::scores_, Base::sums_, Base::total_;
  using typename Base::Row;
  using WordRow = Words[Vectors];
  using IntRow = Ints[Vectors];

  static constexpr int kHeight = 4;  // of a register tile
  // The usual error of a score may be this large for the coarsest query and key. Most are far finer.
  static constexpr float kMostError = 0.25f;
  // Beyond this a score leaves too few bits for a value's level.
  static constexpr float kMostScore = 4096;
  // A pivot is set this far above the scores, so that few later tiles move it.
  static constexpr float kHeadroom = 8;
  // A tile's largest weight, which leaves room for the errors of rough_power.
  static constexpr float kTopWeight = WeightDots::kMostWeight * 0.99f;

  IntegerQueries(const Block& block, const CodedHead& head, float* work)
      : Base(block, work),
        head_(head),
        codes_(head),
        words_((block.keys.size + 3) / 4),
        queries_(reinterpret_cast<WordRow*>(this->dense_) + kLanes),  // a mask may write past the scores
        starts_(reinterpret_cast<IntRow*>(queries_ + words_)) {
    for (const Upcoming& each : head.upcoming) to_fetch_ = greater(each.count, to_fetch_);
  }

  // What takes the bias of the other operand out of a product with `x`.
  template <class Dots>
  static FUSER_INLINE Ints biased(const WordRow* x, int v, int64_t depth) {
    Ints sums{};
    for (int64_t i = 0; Dots::kRowBias && i < depth; ++i)
      Dots::add(sums, splat_word(Dots::kRowBias), x[i][v]);
    return sums;
  }

  bool round_queries() {
    const int64_t size = 4 * words_;
    const float *const mean = codes_[Codes::kQueryMean], *const factor = codes_[Codes::kQueryFactor];
    const float *const key = codes_[Codes::kKeyMean], *const coarsest = codes_[Codes::kCoarsest];
    Row* const features = features_;
    Row offsets = {};
    for (int64_t i = 0; i < size; ++i) {
      FUSER_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        offsets[v] = fma(features[i][v], splat(key[i]), offsets[v]);
        features[i][v] = (features[i][v] - mean[i]) * factor[i];
      }
    }
    Floats flaws{};
    WordRow* const queries = queries_;
    for (int v = 0; v < Vectors; ++v) {
      Floats length;
      steps_[v] = round_lanes<false>(&features[0][v], size, Vectors, length,
                                     [&](int64_t i, Words word) FUSER_LAMBDA { queries[i][v] = word; });
      for (int64_t i = 0, run = 0; i < words_; i += kFeatureRun / 4, ++run)
        starts_[run][v] =
            SignedDots::negated(biased<SignedDots>(queries + i, v, lesser(words_ - i, kFeatureRun / 4)));
      const Floats a = steps_[v] * coarsest[1], b = length * coarsest[0];
      flaws += fma(a, a, b * b) < 12 * kMostError * kMostError ? Floats{} : splat(1);
      offsets_[v] = offsets[v] * block_.scoring.scale, most_[v] = splat(-kMostScore);
    }
    return sum_lanes(flaws) == 0;
  }

  FUSER_INLINE void fetch(int64_t row) const {
    for (const auto& [positions, count] : head_.upcoming) {
      if (row < count) prefetch_values(from(positions.rows, row * positions.stride), positions.size);
    }
  }

  // Calls finish(r, v, sum), where sum is starts[v] and the products of rows[k * step + r] with x[k][v].
  template <class Dots, class Finish>
  FUSER_INLINE void multiply(const uint32_t* rows, int64_t begin, int64_t end, int64_t step, const WordRow* x,
                             int64_t depth, const IntRow& starts, Finish finish) {
    for (int64_t first = begin; first < end; first += kHeight) {
      if (fetched_ < to_fetch_) fetch(fetched_++);
      Ints sums[kHeight][Vectors];
      FUSER_UNROLL
      for (int i = 0; i < kHeight * Vectors; ++i) sums[i / Vectors][i % Vectors] = starts[i % Vectors];
      const uint32_t* at = rows + first;
      const WordRow* word = x;
      do {
        constexpr int kHeld = SignedDots::kShort ? lesser(Vectors, 2) : Vectors;
        Words held[kHeld];
        FUSER_UNROLL
        for (int v = 0; v < kHeld; ++v) held[v] = (*word)[v], pin(held[v]);
        FUSER_UNROLL
        for (int r = 0; r < kHeight; ++r) {
          const Words row = splat_word(at[r]);
          FUSER_UNROLL
          for (int v = 0; v < kHeld; ++v) Dots::add(sums[r][v], row, held[v]);
          if constexpr (kHeld < Vectors) Dots::add_stored(sums[r][kHeld], row, (*word)[kHeld]);
        }
        at += step;
      } while (++word < x + depth);
      FUSER_UNROLL
      for (int i = 0; i < kHeight * Vectors; ++i)
        finish(first + i / Vectors, i % Vectors, sums[i / Vectors][i % Vectors]);
    }
  }

  // The scores lack `offsets_`, and have the levels of the values added.
  void score(Codes::Tile& tile, int begin, int end) {
    Row* const scores = scores_;
    const auto add_run = [&](int64_t word, auto before) FUSER_LAMBDA {
      multiply<SignedDots>(codes_.keys(tile) + word * kKeyTile, begin, end, kKeyTile, queries_ + word,
                           lesser(words_ - word, kFeatureRun / 4), starts_[4 * word / kFeatureRun],
                           [&](int64_t k, int v, Ints sums) FUSER_LAMBDA {
                             scores[k][v] = fma(to_floats(SignedDots::total(sums)) * steps_[v],
                                                splat(tile.steps[k]), before(k, v));
                           });
    };
    add_run(0, [&](int64_t k, int) FUSER_LAMBDA { return splat(tile.offsets[k]); });
    for (int64_t word = kFeatureRun / 4; word < words_; word += kFeatureRun / 4)
      add_run(word, [&](int64_t k, int v) FUSER_LAMBDA { return scores[k][v]; });
  }

  // Caps and masks meet the true scores.
  void adjust(const Codes::Tile& tile, int64_t first, int begin, int end) {
    Row* const scores = scores_;
    for (int k = begin; k < end; ++k) {
      for (int v = 0; v < Vectors; ++v) scores[k][v] += offsets_[v] - tile.levels[k];
    }
    this->cap_and_mask(scores + begin, first + begin, end - begin, head_.end);
    Row sum = {};
    for (int k = begin; k < end; ++k) {
      for (int v = 0; v < Vectors; ++v) sum[v] += scores[k][v] -= offsets_[v] - tile.levels[k];
    }
    for (int v = 0; v < Vectors; ++v) flaws_ += sum[v] == sum[v] ? Floats{} : splat(1);
  }

  // The keys from `begin` to `end` of a tile that starts at key `first`.
  void add_tile(Codes::Tile& tile, int64_t first, int begin, int end) {
    const int low = begin / kHeight * kHeight, high = int(whole(end, kHeight));
    score(tile, low, high);
    if (block_.scoring.softcap != 0 || first + begin < block_.plain_begin || first + end > block_.plain_end)
      adjust(tile, first, begin, end);
    for (int v = 0; v < Vectors; ++v) {
      for (int k = low; k < begin; ++k) scores_[k][v] = splat(-kInfinity);
      for (int k = end; k < high; ++k) scores_[k][v] = splat(-kInfinity);
    }
    Row factors;
    weigh(tile, low, high, factors);
    const WordRow* const weights = reinterpret_cast<const WordRow*>(scores_);
    const int depth = (high - low) / WeightDots::kPerWord;
    IntRow starts;
    for (int v = 0; v < Vectors; ++v) starts[v] = -biased<WeightDots>(weights, v, depth);
    Row* const sums = sums_;
    multiply<WeightDots>(codes_.values(tile) + low / WeightDots::kPerWord * codes_.value_width, 0,
                         block_.values.size, codes_.value_width, weights, depth, starts,
                         [&](int64_t i, int v, Ints sum)
                             FUSER_LAMBDA { sums[i][v] = fma(to_floats(sum), factors[v], sums[i][v]); });
  }

  // Puts the weights' codes in the place of the scores, and gives what a unit of those codes weighs.
  void weigh(const Codes::Tile& tile, int begin, int end, Row& factors) {
    Row* const scores = scores_;
    Row most, shifts, total = {};
    FUSER_UNROLL
    for (int v = 0; v < Vectors; ++v) most[v] = splat(-kMostScore);
    for (int k = begin; k < end; k += 2) {
      FUSER_UNROLL
      for (int v = 0; v < Vectors; ++v) most[v] = larger(larger(scores[k][v], scores[k + 1][v]), most[v]);
    }
    constexpr float kLog2E = 1.44269504f;
    for (int v = 0; v < Vectors; ++v) {
      if (max_lane(most[v] > most_[v] ? Ints{} + 1 : Ints{})) raise(v, most[v]);
      factors[v] = exp_nonpositive(most[v] - most_[v]);
      shifts[v] = fma(most[v], splat(-kLog2E), splat(639));
    }
    constexpr int kPerWord = WeightDots::kPerWord;
    WordRow* words = reinterpret_cast<WordRow*>(scores);
    for (int k = begin; k < end; k += kPerWord, ++words) {
      FUSER_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        (*words)[v] = packed<kPerWord, false, 0>([&](int j) FUSER_LAMBDA {
          const Floats weight = rough_power(fma(scores[k + j][v], splat(kLog2E), shifts[v]), kTopWeight);
          total[v] = fma(weight, splat(tile.shares[k + j]), total[v]);
          return weight;
        });
      }
    }
    for (int v = 0; v < Vectors; ++v) total_[v] = fma(total[v], factors[v], total_[v]);
  }

  // Moves the pivots that lie below `most`.
  void raise(int v, Floats most) {
    const Floats pivot = most > most_[v] ? most + kHeadroom : most_[v];
    const Floats shrink = exp_nonpositive(most_[v] - pivot);
    for (int64_t i = 0; i < block_.values.size; ++i) sums_[i][v] *= shrink;
    total_[v] *= shrink, most_[v] = pivot;
  }

  // A row that is wholly masked, or has an infinite score, is left to the floats.
  bool finish(const Partial& partial) {
    const float* const mean = codes_[Codes::kValueMean];
    for (int v = 0; v < Vectors; ++v) {
      flaws_ += magnitude(most_[v]) + magnitude(offsets_[v]) < kMostScore / 2 ? Floats{} : splat(1);
      most_[v] += offsets_[v], total_[v] *= 1 / kTopWeight;
      for (int64_t i = 0; i < block_.values.size; ++i)
        sums_[i][v] = fma(total_[v], splat(mean[i]), sums_[i][v] * (1 / kTopWeight / WeightDots::kMostCode));
    }
    this->write(partial);
    return sum_lanes(flaws_) == 0;
  }

  const CodedHead& head_;
  const Codes codes_;
  const int64_t words_;  // of a query
  WordRow* const queries_;
  IntRow* const starts_;  // for each run of features
  Row steps_;             // of the queries' codes
  Row offsets_;           // the scores for the mean key
  Floats flaws_{};
  int64_t fetched_ = 0, to_fetch_ = 0;
};

inline bool attend_integers(const Block& block, const CodedHead& head, int64_t begin, int64_t end,
                            const Partial& partial, float* work) {
  bool done = false;
  with_constant<kQueryVectors>((block.count + kLanes - 1) / kLanes, [&](auto vectors) FUSER_LAMBDA {
    done = IntegerQueries<decltype(vectors)::value>::attend(block, head, begin, end, partial, work);
  });
  return done;
}

inline IntegerAttention integer_attention() { return {coded_size, HeadCoder::encode, attend_integers}; }

#else

inline IntegerAttention integer_attention() { return {}; }

#endif

}  // namespace
}  // namespace fuser
