// One task's block of queries: which keys it must read, and how its partial results become the output.
//
// The queries of a key head are numbered by token, and within a token by head. So the heads of a group
// share every key that is read, and a block spans few tokens, which wastes little under a causal mask.
#pragma once

#include <cmath>

#include "layers/attention/attention.h"

namespace fuser {

// The least range that holds both.
Range hull(Range a, Range b);
Positions positions_of(const Strided& source, int64_t batch, int64_t head);
// The keys that a query would see without masks.
Range existing_keys(const Attention& a, int64_t batch, int64_t token);

// The masks of one call, with a summary of each distinct row, made once for all the heads that share it.
class Masks {
 public:
  explicit Masks(const Attention& a)
      : a_(a),
        batches_(a.bias.batch_stride || a.keep.batch_stride ? a.batch : 1),
        heads_(a.bias.head_stride || a.keep.head_stride ? a.heads : 1),
        tokens_(a.bias.token_stride || a.keep.token_stride ? a.tokens : 1) {}

  int64_t count() const { return a_.bias.data || a_.keep.data ? batches_ * heads_ * tokens_ : 0; }

  // `summaries` has room for count() of them, and must last as long as this object is used.
  void summarize(const AttentionKernels& kernels, MaskSummary* summaries, const Executor& executor) {
    summaries_ = summaries;
    for_rows(executor, count(), a_.keys, [&](Range rows) {
      for (int64_t i = rows.begin; i < rows.end; ++i) {
        summaries[i] = kernels.summarize(
            a_.scoring, row(i / tokens_ / heads_, i / tokens_ % heads_, i % tokens_), a_.keys);
      }
    });
  }

  MaskRow row(int64_t batch, int64_t head, int64_t token) const {
    return {reading(a_.bias.row(batch, head, token)),
            a_.keep.data ? a_.keep.data + a_.keep.offset(batch, head, token) : nullptr};
  }

  MaskSummary summary(int64_t batch, int64_t head, int64_t token) const {
    if (count() == 0 || a_.keys == 0) return {0, int32_t(a_.keys), -INFINITY, true};
    const int64_t matrix = std::min(batch, batches_ - 1) * heads_ + std::min(head, heads_ - 1);
    return summaries_[matrix * tokens_ + std::min(token, tokens_ - 1)];
  }

 private:
  const Attention& a_;
  const int64_t batches_, heads_, tokens_;
  const MaskSummary* summaries_ = nullptr;
};

class QueryBlock {
 public:
  // Takes the thread's task scratch.
  QueryBlock(const KernelSet& kernels, const Attention& attention, const Masks& masks, int64_t batch,
             int64_t kv_head, Range queries);

  // The floats that a partial result of `queries` queries takes.
  static int64_t partial_size(const Attention& attention, int64_t queries);
  Partial partial_at(float* memory) const;
  Partial own_partial() const { return own_; }

  // Fills `partial` from those of `keys` that some query sees.
  void attend(Range keys, const Partial& partial) const;
  // The same for all keys, in integers, unless it gives false.
  bool attend(const CodedHead& head, const Partial& partial) const;
  void merge(const Partial& other, const Partial& into) const;
  // Given the result over all visible keys, adds the hidden ones if they matter, and writes the output.
  void finish(const Partial& partial) const;

 private:
  void add_query(int64_t row, const Masks& masks, float* features);
  bool hidden_keys_matter(const Partial& partial) const;
  float score_bound(bool reads_keys) const;

  const KernelSet& kernels_;
  const Attention& a_;
  const int64_t batch_;
  int64_t heads_[kMostQueries], tokens_[kMostQueries];  // of each query
  Block block_;
  Range existing_{0, 0};        // the keys that exist for some query
  Range visible_{0, 0};         // those among them that some query's mask shows
  float hidden_[kMostQueries];  // each query's highest mask value outside `visible_`
  Partial own_, spare_;
  float* work_;
};

}  // namespace fuser
