// Caps and masks on scores, with one key in each lane, and what the driver asks about masks.
#pragma once

#include "layers/attention/micro/byte_rows.h"
#include "simd/arrays.h"
#include "simd/lanes.h"
#include "simd/math.h"

namespace fuser {
namespace {

FUSER_INLINE Floats capped(Floats scores, float cap) { return tanh(scores / cap) * cap; }

// What is subtracted before the exponential. While a row has seen only -inf, all its weights are 0.
FUSER_INLINE Floats pivot_of(Floats most) { return most == -kInfinity ? Floats{} : most; }

FUSER_INLINE Floats bias_of(const Scoring& scoring, MaskRow mask, int64_t key, int count) {
  return scoring.one_bias ? splat(load_scalar(mask.bias, 0)) : get(mask.bias, key, count);
}

// Not 0 in the lanes that are kept.
FUSER_INLINE Ints keep_of(const Scoring& scoring, MaskRow mask, int64_t key, int count) {
  if (scoring.one_keep) return Ints(splat_word(*mask.keep));
  if (count == kLanes) return load_bytes(mask.keep + key);
  uint8_t padded[kLanes] = {};
  __builtin_memcpy(padded, mask.keep + key, count);
  return load_bytes(padded);
}

FUSER_INLINE Floats dropped(const Scoring& scoring, Floats bias) {
  return scoring.keep_first ? bias + scoring.fill : splat(scoring.fill);
}

// Masks one query's scores for `count` keys from `key` on. The lanes after those become -inf.
FUSER_INLINE Floats masked(Floats scores, const Scoring& scoring, const Query& query, int64_t key,
                           int count) {
  const Floats bias = query.mask.bias.data ? bias_of(scoring, query.mask, key, count) : Floats{};
  scores += bias;
  if (query.mask.keep)
    scores = keep_of(scoring, query.mask, key, count) != 0 ? scores : dropped(scoring, bias);
  if (query.begin > key) scores = lane_numbers() < int32_t(query.begin - key) ? splat(-kInfinity) : scores;
  return first_lanes(scores, int(lesser<int64_t>(count, query.end - key)), -kInfinity);
}

inline MaskSummary summarize_mask(const Scoring& scoring, MaskRow mask, int64_t keys) {
  Ints after_last{}, from_first{}, plain{};  // from_first counts the keys from the first visible one on
  Floats hidden = splat(-kInfinity);
  for_vectors(keys, [&](int64_t key, int count) FUSER_LAMBDA {
    const Floats bias = mask.bias.data ? bias_of(scoring, mask, key, count) : Floats{};
    const Ints kept = mask.keep ? keep_of(scoring, mask, key, count) : Ints(splat_word(1));
    const Floats level = first_lanes(kept != 0 ? bias : dropped(scoring, bias), count, -kInfinity);
    const Ints next = Ints(Words(lane_numbers()) + uint32_t(key + 1));
    const Ints left = int32_t(keys - key) - lane_numbers();
    after_last = level <= kHiddenLevel ? after_last : next;
    from_first = level <= kHiddenLevel ? from_first : left > from_first ? left : from_first;
    hidden = level <= kHiddenLevel ? larger(level, hidden) : hidden;
    plain += level == 0.0f ? (kept != 0 ? Ints(splat_word(1)) : Ints{}) : Ints{};
  });
  const int32_t end = max_lane(after_last), begin = lesser(end, int32_t(keys) - max_lane(from_first));
  int32_t untouched = 0;
  for (int lane = 0; lane < kLanes; ++lane) untouched += plain[lane];
  return {begin, end, largest(hidden), untouched == end - begin};
}

inline float largest_magnitude(const Positions& positions, int64_t begin, int64_t end) {
  // As integers, NaN sorts above Inf, and Inf above the rest.
  Ints most{};
  for (int64_t key = begin; key < end; ++key) {
    Ints in_row{};
    const bool is_bytes = positions.rows.type == ElementType::kInt8;
    if (is_bytes) {
      const float scale = scale_of(address_of(positions.rows, key * positions.stride), positions.size);
      in_row = Ints(magnitude(splat(128 * scale)));
    }
    for_vectors(is_bytes ? 0 : positions.size, [&](int64_t i, int n) FUSER_LAMBDA {
      const Ints bits = Ints(magnitude(get(positions.rows, key * positions.stride + i, n)));
      in_row = bits > in_row ? bits : in_row;
    });
    most = in_row > most ? in_row : most;
  }
  const int32_t bits = lesser(max_lane(most), 0x7F800000);
  return load<float>(&bits);
}

}  // namespace
}  // namespace fuser
