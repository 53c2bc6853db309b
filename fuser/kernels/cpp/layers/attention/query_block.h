// One task's block of queries: which keys it must read, and how its partial results become the output.
//
// The queries of a key head are numbered by token, and within a token by head. So the heads of a group
// share every key that is read, and a block spans few tokens, which wastes little under a causal mask.
#pragma once

#include <cmath>

#include "layers/attention/masks.h"

namespace fuser {

// The least range that holds both.
Range hull(Range a, Range b);
Positions positions_of(const Strided& source, int64_t batch, int64_t head);
// The keys that a query would see without masks.
Range existing_keys(const Attention& a, int64_t batch, int64_t token);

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
  void add_query(int64_t row, float* features);
  void attend_to(Range keys, const Partial& partial) const;
  bool hidden_keys_matter(const Partial& partial) const;
  float score_bound(bool reads_keys) const;

  const KernelSet& kernels_;
  const Attention& a_;
  const Masks& masks_;
  const int64_t batch_;
  int64_t heads_[kMostQueries], tokens_[kMostQueries];  // of each query
  mutable Block block_;         // its rows of the masks follow the keys that are being read
  Range existing_{0, 0};        // the keys that exist for some query
  Range visible_{0, 0};         // those among them that some query's mask shows
  float hidden_[kMostQueries];  // each query's highest mask value outside `visible_`
  Partial own_, spare_;
  float* work_;
};

}  // namespace fuser
