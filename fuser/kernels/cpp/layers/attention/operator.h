// What the parts of TiledAttention share. Each checks some of the inputs, and points an Attention at them.
#pragma once

#include "layers/attention/packed.h"
#include "layers/matmul/operator.h"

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
  kTotalLength,
  kBeams,
  kPlaces,
  kQueryCos,
  kQuerySin,
  kEnds,
  kExpansion,
  kMarks,
  kBounds,
  kTokens
};

// The attributes that only say how the tensors are laid out.
struct AttentionForm {
  bool crop, tokens_first, broadcast, has_presents;
  bool flat = false;                   // the caches have their heads and their features on one axis
  const TiledWeight* tiled = nullptr;  // how the expansion is stored, unless as floats
};

inline Strided rows_of(Results array, int64_t heads, int64_t tokens, int64_t size, bool tokens_first) {
  // The product is checked, as the other axes of an empty tensor can be anything.
  const int64_t batch_stride = Shape{heads, tokens, size}.count();
  if (tokens_first) return {array, {batch_stride, size, heads * size}, size};
  return {array, {batch_stride, tokens * size, size}, size};
}

inline PackedTokens packed_tokens(const Tensor& tokens) {
  return {static_cast<const uint8_t*>(tokens.data), tokens.shape[0], tokens.shape[1]};
}

// operator_cache.cpp

// Sets how long the past is and where the fresh rows go. Gives the positions that the past's tensors have.
int64_t bind_past(const Call& call, AttentionForm& form, Attention& a, std::vector<int64_t>& lengths);
// Checks the past of the keys or of the values, which holds `batch` sequences, and creates its present.
void bind_cache(const Call& call, AttentionInput index, int64_t batch, int64_t positions, AttentionForm form,
                const Attention& a, History& history);

// operator_masks.cpp

void bind_masks(const Call& call, const AttentionForm& form, Attention& a);

}  // namespace fuser::ort
