// The masks of one call, with a summary of each distinct row, made once for all the heads that share it.
//
// With bounds, the masks are tables. A query's row is then made of runs of keys, each from one of their rows.
#pragma once

#include <atomic>
#include <vector>

#include "layers/attention/attention.h"

namespace fuser {

class Masks {
 public:
  // Takes a scratch of the calling thread.
  Masks(const AttentionKernels& kernels, const Attention& a, const Executor& executor);

  MaskSummary summary(int64_t batch, int64_t head, int64_t token) const;
  // Gives each query of the block a row that holds for these keys, wherever the block is not plain.
  void give_rows(int64_t batch, const int64_t* heads, const int64_t* tokens, Range keys, Block& block) const;

  // For each batch and key head, the largest magnitude in its keys once some block has needed that, or -1.
  // Empty where a head has few blocks.
  mutable std::vector<std::atomic<float>> largest_keys;

 private:
  struct Run {
    int64_t row, end;
  };

  // The row of the tables that a query has from `key` on.
  Run run_from(int64_t batch, int64_t token, int64_t key) const;
  MaskRow row(int64_t batch, int64_t head, int64_t index) const;
  MaskSummary row_summary(int64_t batch, int64_t head, int64_t index) const;
  void copy_runs(int64_t batch, int64_t head, int64_t token, Range keys, Results bias, uint8_t* keep) const;

  const Attention& a_;
  const int64_t batches_, heads_, rows_;
  const MaskSummary* summaries_ = nullptr;
  std::vector<const int64_t*> descents_;  // the marks that are below the one before them, in order
};

}  // namespace fuser
