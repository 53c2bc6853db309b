// Checks the tensors of a TiledAttention node, and describes them to the driver.
#pragma once

#include <vector>

#include "layers/attention/attention.h"
#include "ort/call.h"

namespace fuser::ort {

enum AttentionInput {
  kQuery,
  kKey,
  kValue,
  kBias,
  kKeep,
  kPastKey,
  kPastValue,
  kCos,
  kSin,
  kSinks,
  kPastLengths,
  kTotalLength
};

// The attributes that only say how the tensors are laid out.
struct AttentionForm {
  bool crop, tokens_first, broadcast;
};

// Completes `attention`, which holds the node's attributes, and creates the outputs. It then points into
// `past_lengths`.
void bind_attention(const Call& call, AttentionForm form, Attention& attention,
                    std::vector<int64_t>& past_lengths);

}  // namespace fuser::ort
