#include "layers/attention/query_block.h"

#include <cstring>

#include "core/checks.h"

namespace fuser {
namespace {

// The exponential of a difference below this is 0 in float32.
constexpr float kUnderflow = -104;

// How the weights of two partial softmaxes shrink when they are joined.
struct Joined {
  float most, first, second;

  Joined(float a, float b) : most(b > a ? b : a) {
    const float pivot = most == -INFINITY ? 0 : most;
    first = std::exp(a - pivot), second = std::exp(b - pivot);
  }
};

}  // namespace

Range hull(Range a, Range b) {
  if (a.size() <= 0 || b.size() <= 0) return b.size() > 0 ? b : a;
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

Positions positions_of(const Strided& source, int64_t batch, int64_t head) {
  const int64_t size = source.size - (source.type == ElementType::kInt8 ? kScaleBytes : 0);
  return {reading(source.row(batch, head, 0)), size, source.token_stride};
}

Range existing_keys(const Attention& a, int64_t batch, int64_t token) {
  const Range all{0, a.keys_of(batch)};
  if (!a.causal) return all;
  const int64_t end = a.first_query(batch) + token + 1;
  return Range{a.window > 0 ? end - a.window : 0, end}.within(all);
}

int64_t QueryBlock::partial_size(const Attention& a, int64_t queries) {
  return 2 * round_up(queries, kRowPadding) + queries * round_up(a.result.size, kRowPadding);
}

Partial QueryBlock::partial_at(float* memory) const {
  const int64_t padded = round_up(block_.count, kRowPadding);
  return {memory, memory + padded, memory + 2 * padded};
}

QueryBlock::QueryBlock(const KernelSet& kernels, const Attention& a, const Masks& masks, int64_t batch,
                       int64_t kv_head, Range queries)
    : kernels_(kernels), a_(a), masks_(masks), batch_(batch) {
  block_.scoring = a.scoring;
  block_.keys = positions_of(a.key.read(), batch, kv_head);
  block_.values = positions_of(a.value.read(), batch, kv_head);
  block_.key_start = positions_of(a.key_start, batch, kv_head);
  block_.count = queries.size();
  block_.feature_stride = round_up(a.queries.size, kRowPadding);
  block_.sum_stride = round_up(a.result.size, kRowPadding);
  block_.plain_begin = 0, block_.plain_end = a.keys;

  const int64_t features = block_.count * block_.feature_stride, partial = partial_size(a, block_.count);
  const int64_t work =
      (kKeyTile + kMostQueries) * (block_.feature_stride + block_.sum_stride) + kKeyTile * kMostQueries;
  float* memory = task_scratch.reserve<float>(features + 2 * partial + work);
  block_.features = memory;
  own_ = partial_at(memory + features);
  spare_ = partial_at(memory + features + partial);
  work_ = memory + features + 2 * partial;
  const int64_t group = a.group();
  for (int64_t row = 0, member = queries.begin % group, token = queries.begin / group; row < block_.count;
       ++row) {
    heads_[row] = kv_head * group + member, tokens_[row] = token;
    if (++member == group) member = 0, ++token;
    prefetch_values(reading(a.queries.row(batch, heads_[row], tokens_[row])), a.queries.size);
    prefetch_values(reading(a.result.row(batch, heads_[row], tokens_[row])), a.result.size);
  }
  for (int64_t row = 0; row < block_.count; ++row) add_query(row, memory + row * block_.feature_stride);
}

void QueryBlock::add_query(int64_t row, float* features) {
  const int64_t head = heads_[row], token = tokens_[row], size = a_.queries.size;
  a_.read_query(kernels_, batch_, head, token, features, work_);
  std::fill(features + size, features + block_.feature_stride, 0.0f);

  const Range existing = existing_keys(a_, batch_, token);
  const MaskSummary summary = masks_.summary(batch_, head, token);
  const Range visible = Range{summary.begin, summary.end}.within(existing);
  block_.queries[row] = {{}, existing.begin, existing.end};
  block_.plain_begin = std::max(block_.plain_begin, visible.begin);
  block_.plain_end = summary.plain ? std::min(block_.plain_end, visible.end) : 0;
  hidden_[row] = summary.hidden;
  existing_ = hull(existing_, existing);
  visible_ = hull(visible_, visible);
}

void QueryBlock::attend(Range keys, const Partial& partial) const {
  attend_to(keys.within(visible_), partial);
}

void QueryBlock::attend_to(Range keys, const Partial& partial) const {
  masks_.give_rows(batch_, heads_, tokens_, keys, block_);
  kernels_.attention.attend(block_, keys.begin, keys.end, partial, work_);
}

bool QueryBlock::attend(const CodedHead& head, const Partial& partial) const {
  masks_.give_rows(batch_, heads_, tokens_, visible_, block_);
  return visible_.size() > 0 &&
         kernels_.attention.integer.attend(block_, head, visible_.begin, visible_.end, partial, work_);
}

void QueryBlock::merge(const Partial& other, const Partial& into) const {
  for (int64_t row = 0, at = 0; row < block_.count; ++row, at += block_.sum_stride) {
    const Joined joined(into.most[row], other.most[row]);
    into.most[row] = joined.most;
    into.total[row] = into.total[row] * joined.first + other.total[row] * joined.second;
    kernels_.attention.blend(joined.second, other.sums + at, joined.first, into.sums + at, block_.sum_stride);
  }
}

// No hidden key has a score of a larger magnitude than this before its mask is added.
// Without `reads_keys`, they are taken to be as large as a float16 can be.
float QueryBlock::score_bound(bool reads_keys) const {
  if (!a_.bias.data) return 0;  // `fill` replaces the score
  if (a_.scoring.softcap != 0) return std::abs(a_.scoring.softcap);
  const auto magnitude = kernels_.attention.magnitude;
  // Many blocks would each read most of a head's keys, so the first reads them all.
  std::atomic<float>* known = reads_keys && !masks_.largest_keys.empty()
                                  ? &masks_.largest_keys[batch_ * a_.kv_heads + heads_[0] / a_.group()]
                                  : nullptr;
  const Range visible = visible_.within(existing_);
  constexpr float kLargestHalf = 65504;
  const auto largest = [&](const Positions& part) {
    if (part.size == 0) return 0.0f;
    if (!reads_keys && part.rows.type == ElementType::kFloat16) return kLargestHalf;
    if (known) return magnitude(part, 0, a_.keys_of(batch_));
    return std::max(magnitude(part, existing_.begin, visible.begin),
                    magnitude(part, visible.end, existing_.end));
  };
  float key = known ? known->load() : -1;
  if (key < 0) key = std::max(largest(block_.keys), largest(block_.key_start));
  if (known) *known = key;
  const float query = magnitude({floats(block_.features), block_.count * block_.feature_stride, 0}, 0, 1);
  constexpr float kForRounding = 1.01f;
  return key * query * float(a_.queries.size) * kForRounding * std::abs(a_.scoring.scale);
}

bool QueryBlock::hidden_keys_matter(const Partial& partial) const {
  if (visible_.size() == existing_.size()) return false;
  // -inf that is added to a score of Inf gives NaN, for which a guard gives zeros.
  const bool guards_nan = a_.guard && a_.bias.data;
  const auto is_out = [=](float level) { return level == -INFINITY && !guards_nan; };
  if (std::all_of(hidden_, hidden_ + block_.count, is_out)) return false;
  const auto matter_up_to = [&](float bound) {
    for (int64_t row = 0; row < block_.count; ++row) {
      if (!is_out(hidden_[row]) && !(hidden_[row] + bound - partial.most[row] < kUnderflow)) return true;
    }
    return false;
  };
  // Most of a static cache is not in use yet. Under a low mask, its type alone may spare reading that part.
  if (block_.keys.rows.type == ElementType::kFloat16 && !matter_up_to(score_bound(false))) return false;
  return matter_up_to(score_bound(true));
}

void QueryBlock::finish(const Partial& partial) const {
  if (hidden_keys_matter(partial)) {
    const Range visible = visible_.within(existing_);
    for (const Range keys : {Range{existing_.begin, visible.begin}, Range{visible.end, existing_.end}}) {
      if (keys.size() == 0) continue;
      attend_to(keys, spare_);
      merge(spare_, partial);
    }
  }
  for (int64_t row = 0; row < block_.count; ++row) {
    const int64_t head = heads_[row], size = a_.result.size;
    const Results y = a_.result.row(batch_, head, tokens_[row]);
    float* sums = partial.sums + row * block_.sum_stride;
    float total = partial.total[row];
    if (a_.sinks) {
      const Joined joined(partial.most[row], a_.sinks[head]);
      total = total * joined.first + joined.second;
      for (int64_t i = 0; i < size; ++i) sums[i] *= joined.first;
    }
    // A total of 0 or NaN is a softmax of NaN. Without any key, the product is an empty sum.
    if ((a_.guard && !(total > 0)) || a_.keys_of(batch_) == 0) {
      std::memset(y.data, 0, a_.result.row_bytes());
    } else {
      if (a_.has_byte_rows()) kernels_.attention.spread(sums, size);
      kernels_.attention.divide(sums, total, y, size);
    }
  }
}

}  // namespace fuser
