// Attention within each of several sequences, whose tokens lie one after another in a single row.
#pragma once

#include "layers/attention/attention.h"

namespace fuser {

// A byte for each place of a padded batch, which is not 0 where the packed row has that token.
struct PackedTokens {
  const uint8_t* data;
  int64_t batch, length;

  int64_t count() const { return batch * length - std::count(data, data + batch * length, 0); }
};

// `attention` has no cache and a batch of one, with all the tokens. Its masks are those of the padded batch.
void attend_packed(const KernelSet& kernels, const Attention& attention, PackedTokens tokens,
                   const Executor& executor);

}  // namespace fuser
