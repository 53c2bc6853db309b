#include "layers/attention/masks.h"

#include <cmath>
#include <cstring>

namespace fuser {
namespace {

thread_local Scratch mask_summaries, written_rows;

// A `single` entry serves all keys.
template <class Entry>
void copy_entries(const void* row, bool single, Range keys, void* to) {
  const Entry* entries = static_cast<const Entry*>(row);
  if (single) {
    std::fill_n(static_cast<Entry*>(to), keys.size(), *entries);
  } else {
    std::memcpy(to, entries + keys.begin, keys.size() * sizeof(Entry));
  }
}

}  // namespace

Masks::Masks(const AttentionKernels& kernels, const Attention& a, const Executor& executor)
    : a_(a),
      batches_(a.bias.batch_stride || a.keep.batch_stride ? a.batch : 1),
      heads_(a.bias.head_stride || a.keep.head_stride ? a.heads : 1),
      rows_(a.bias.token_stride || a.keep.token_stride ? (a.tests ? 1 << a.tests : a.tokens) : 1) {
  if (a.keys == 0 || !(a.bias.data || a.keep.data)) return;
  const int64_t count = batches_ * heads_ * rows_;
  MaskSummary* summaries = mask_summaries.reserve<MaskSummary>(count);
  for_rows(executor, count, a.keys, [&](Range rows) {
    for (int64_t i = rows.begin; i < rows.end; ++i)
      summaries[i] =
          kernels.summarize(a.scoring, row(i / rows_ / heads_, i / rows_ % heads_, i % rows_), a.keys);
  });
  summaries_ = summaries;
  if (a.tokens * a.group() > 2 * kMostQueries) {
    largest_keys = std::vector<std::atomic<float>>(a.batch * a.kv_heads);
    for (std::atomic<float>& each : largest_keys) each = -1;
  }
  if (!a.tests || a.one_mark) return;
  for (int64_t batch = 0; batch < (a.marks.batch_stride ? a.batch : 1); ++batch) {
    for (int64_t test = 0; test < (a.marks.head_stride ? a.tests : 1); ++test) {
      const int64_t *at = a.marks.data + a.marks.offset(batch, test, 0), *end = at + a.keys;
      while ((at = std::is_sorted_until(at, end)) != end) descents_.push_back(at);
    }
  }
}

MaskRow Masks::row(int64_t batch, int64_t head, int64_t index) const {
  return {reading(a_.bias.row(batch, head, index)),
          a_.keep.data ? a_.keep.data + a_.keep.offset(batch, head, index) : nullptr};
}

MaskSummary Masks::row_summary(int64_t batch, int64_t head, int64_t index) const {
  const int64_t matrix = std::min(batch, batches_ - 1) * heads_ + std::min(head, heads_ - 1);
  return summaries_[matrix * rows_ + std::min(index, rows_ - 1)];
}

// Until the marks next descend, a test that holds can only stop holding, and one that fails goes on failing.
Masks::Run Masks::run_from(int64_t batch, int64_t token, int64_t key) const {
  Run run{0, a_.keys};
  for (int64_t test = 0; test < a_.tests; ++test) {
    const int64_t bound = a_.bounds.data[a_.bounds.offset(batch, test, token)];
    const int64_t* marks = a_.marks.data + a_.marks.offset(batch, test, 0);
    const bool holds = marks[a_.one_mark ? 0 : key] < bound;
    run.row |= int64_t(holds) << test;
    if (a_.one_mark) continue;
    const auto descent = std::upper_bound(descents_.begin(), descents_.end(), marks + key);
    if (descent != descents_.end()) run.end = std::min<int64_t>(run.end, *descent - marks);
    if (holds) run.end = std::lower_bound(marks + key, marks + run.end, bound) - marks;
  }
  return run;
}

MaskSummary Masks::summary(int64_t batch, int64_t head, int64_t token) const {
  if (!summaries_) return {0, int32_t(a_.keys), -INFINITY, true};
  if (!a_.tests) return row_summary(batch, head, token);
  MaskSummary all{0, 0, -INFINITY, true};
  for (int64_t key = 0; key < a_.keys;) {
    const Run run = run_from(batch, token, key);
    const MaskSummary own = row_summary(batch, head, run.row);
    const Range visible = Range{own.begin, own.end}.within({key, run.end});
    all.hidden = std::max(all.hidden, own.hidden), key = run.end;
    if (visible.size() == 0) continue;
    if (all.begin == all.end) all.begin = all.end = int32_t(visible.begin);
    all.plain &= own.plain && visible.begin == all.end;
    all.end = int32_t(visible.end);
  }
  return all;
}

// `bias` and `keep` have the first of these keys at their start.
void Masks::copy_runs(int64_t batch, int64_t head, int64_t token, Range keys, Results bias,
                      uint8_t* keep) const {
  for (int64_t key = keys.begin; key < keys.end;) {
    const Run run = run_from(batch, token, key);
    const MaskRow source = row(batch, head, run.row);
    const Range part{key, std::min(run.end, keys.end)};
    if (source.bias.data) {
      const auto copy = bias.type == ElementType::kFloat32 ? copy_entries<float> : copy_entries<uint16_t>;
      copy(source.bias.data, a_.scoring.one_bias, part, from<void>(bias, key - keys.begin).data);
    }
    if (source.keep) copy_entries<uint8_t>(source.keep, a_.scoring.one_keep, part, keep + key - keys.begin);
    key = part.end;
  }
}

void Masks::give_rows(int64_t batch, const int64_t* heads, const int64_t* tokens, Range keys,
                      Block& block) const {
  if (!a_.tests || !summaries_ || keys.size() <= 0) {
    for (int64_t i = 0; i < block.count; ++i)
      block.queries[i].mask = row(batch, heads[i], a_.tests ? 0 : tokens[i]);
    return;
  }
  block.scoring.one_bias = block.scoring.one_keep = false;
  // A kernel reads the masks of a whole tile unless all of it is plain.
  const int64_t first = std::clamp(block.plain_begin + kKeyTile, keys.begin, keys.end);
  const int64_t last = std::clamp(block.plain_end - kKeyTile, first, keys.end);
  // Rows may overlap where they are not read.
  const int64_t longer = std::max(first - keys.begin, keys.end - last);
  const int64_t stride = block.count * longer <= last - keys.begin ? longer : keys.size();
  const int64_t entries = a_.keys + block.count * stride;
  uint8_t* room = written_rows.reserve(entries * (sizeof(float) + 1));
  for (int64_t i = 0; i < block.count; ++i) {
    MaskRow& mask = block.queries[i].mask;
    if (i > 0 && heads_ == 1 && tokens[i] == tokens[i - 1]) {
      mask = block.queries[i - 1].mask;
      continue;
    }
    const Run run = run_from(batch, tokens[i], keys.begin);
    mask = row(batch, heads[i], run.row);
    if (run.end >= keys.end && !a_.scoring.one_bias && !a_.scoring.one_keep) continue;
    const int64_t start = i * stride;
    const Results bias = from<void>(Results{room, a_.bias.type}, start);
    uint8_t* keep = room + entries * sizeof(float) + start;
    for (const Range part : {Range{keys.begin, first}, Range{last, keys.end}})
      copy_runs(batch, heads[i], tokens[i], part, from<void>(bias, part.begin), keep + part.begin);
    mask = {mask.bias.data ? reading(bias) : Reals{}, mask.keep ? keep : nullptr};
  }
}

}  // namespace fuser
