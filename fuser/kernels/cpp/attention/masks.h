// The masks of one call, with a summary of each distinct row, made once for all the heads that share it.
#pragma once

#include <cmath>

#include "attention/attention.h"

namespace fuser {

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
    const auto* keep = static_cast<const uint8_t*>(a_.keep.data);
    return {reading(a_.bias.row(batch, head, token)),
            keep ? keep + a_.keep.offset(batch, head, token) : nullptr};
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

}  // namespace fuser
