#include "layers/attention/packed.h"

#include <vector>

namespace fuser {
namespace {

// So few tokens do not keep all threads busy. Where many groups are that small, each is one task.
constexpr int64_t kFewTokens = 48, kManyGroups = 8;

// Neighbouring sequences that have their tokens at the same places. Only a lone one may have holes.
struct Group {
  int64_t sequence, batch;
  int64_t start, tokens;  // where it lies in the packed row, and how many each sequence has
  Range places;

  bool has_holes() const { return places.size() > tokens; }
};

std::vector<Group> groups_of(PackedTokens tokens) {
  std::vector<Group> groups;
  for (int64_t b = 0, start = 0; b < tokens.batch && tokens.length > 0; ++b) {
    const uint8_t* row = tokens.data + b * tokens.length;
    Group own{b, 1, start, PackedTokens{row, 1, tokens.length}.count(), {0, tokens.length}};
    if (own.tokens == 0) continue;
    while (!row[own.places.begin]) ++own.places.begin;
    while (!row[own.places.end - 1]) --own.places.end;
    start += own.tokens;
    Group* last = groups.empty() ? nullptr : &groups.back();
    if (last && last->sequence + last->batch == b && !last->has_holes() && !own.has_holes() &&
        last->places.begin == own.places.begin && last->tokens == own.tokens) {
      ++last->batch;
    } else {
      groups.push_back(own);
    }
  }
  return groups;
}

// Cuts masks down to the tokens of a group: by moving their start, or by a copy that leaves out the holes.
class Cutter {
 public:
  Cutter(const Group& group, PackedTokens tokens) : group_(group) {
    for (int64_t i = group.places.begin; group.has_holes() && i < group.places.end; ++i)
      if (tokens.data[group.sequence * tokens.length + i]) places_.push_back(i);
  }

  template <class Entry>
  Entry* cut(Entry* data, Strides& strides, int64_t heads, bool by_query, bool by_key) {
    if (!data) return data;
    by_query &= strides.token_stride != 0;
    const int64_t first = group_.places.begin;
    if (!group_.has_holes())
      return data + strides.offset(group_.sequence, 0, by_query * first) + by_key * first;
    if (!strides.head_stride) heads = 1;
    const int64_t keys = by_key ? group_.tokens : 1;
    const int64_t rows = by_query ? group_.tokens : strides.token_stride ? table_rows : 1;
    using Own = std::remove_const_t<Entry>;
    Own* const copy = reinterpret_cast<Own*>(copies_.emplace_back(heads * rows * keys * sizeof(Own)).data());
    for (int64_t i = 0; i < heads * rows; ++i) {
      const Entry* row =
          data + strides.offset(group_.sequence, i / rows, by_query ? places_[i % rows] : i % rows);
      for (int64_t key = 0; key < keys; ++key) copy[i * keys + key] = row[by_key ? places_[key] : 0];
    }
    strides = {0, heads > 1 ? rows * keys : 0, rows > 1 ? keys : 0};
    return copy;
  }

  int64_t table_rows = 1;

 private:
  const Group& group_;
  std::vector<int64_t> places_;
  std::vector<std::vector<uint8_t>> copies_;
};

void attend_group(const KernelSet& kernels, Attention a, PackedTokens tokens, const Group& group,
                  const Executor& executor) {
  const std::vector<int64_t> no_past(group.batch, 0);
  a.batch = group.batch, a.past_lengths = no_past.data();
  a.tokens = a.fresh_keys = a.keys = a.capacity = group.tokens;
  for (Strided* rows : {&a.queries, &a.key.fresh, &a.value.fresh, &a.result, &a.query_turn.cos,
                        &a.query_turn.sin, &a.key_turn.cos, &a.key_turn.sin}) {
    if (rows->data) rows->data = rows->row(0, 0, group.start).data;
    rows->batch_stride = group.tokens * rows->token_stride;
  }
  Cutter cutter(group, tokens);
  cutter.table_rows = 1 << a.tests;
  const auto cut_bias = [&](auto entry) -> void* {
    return cutter.cut(static_cast<decltype(entry)*>(a.bias.data), a.bias, a.heads, !a.tests,
                      !a.scoring.one_bias);
  };
  a.bias.data = a.bias.type == ElementType::kFloat32 ? cut_bias(float()) : cut_bias(uint16_t());
  a.keep.data = cutter.cut(a.keep.data, a.keep, a.heads, !a.tests, !a.scoring.one_keep);
  a.marks.data = cutter.cut(a.marks.data, a.marks, a.tests, false, !a.one_mark);
  a.bounds.data = cutter.cut(a.bounds.data, a.bounds, a.tests, true, false);
  attend(kernels, a, executor);
}

}  // namespace

void attend_packed(const KernelSet& kernels, const Attention& a, PackedTokens tokens,
                   const Executor& executor) {
  std::vector<Group> groups = groups_of(tokens);
  const auto is_small = [](const Group& group) { return group.batch * group.tokens <= kFewTokens; };
  int64_t small = std::partition(groups.begin(), groups.end(), is_small) - groups.begin();
  if (small < kManyGroups) small = 0;
  for_each(executor, small, [&](int64_t i) { attend_group(kernels, a, tokens, groups[i], kThisThread); });
  for (size_t i = small; i < groups.size(); ++i) attend_group(kernels, a, tokens, groups[i], executor);
}

}  // namespace fuser
