// TiledAttention's masks.
#include "layers/attention/operator.h"

namespace fuser::ort {
namespace {

using std::to_string;

// `single` is set if one entry serves all keys.
Strides mask_strides(const Tensor& mask, const Shape& scores, bool crop, bool& single) {
  const Shape& shape = mask.shape;
  if (shape.rank != 4 || !(shape[3] == 1 || shape[3] == scores[3] || (crop && shape[3] > scores[3]))) {
    mask.refuse("of four axes that broadcast to " + scores.text());
  }
  const Shape strides = broadcast_strides(mask, scores);
  single = shape[3] == 1;
  return {strides[0], strides[1], strides[2]};
}

void bind_given_masks(const Call& call, bool crop, Attention& a) {
  const std::optional<Tensor> marks = call.optional_input(kMarks), bounds = call.optional_input(kBounds),
                              bias = call.optional_input(kBias), keep = call.optional_input(kKeep);
  if (bool(marks) != bool(bounds) || (marks && !bias && !keep))
    throw Error("marks and bounds must come together, and with bias or keep");
  if (marks) {
    constexpr int64_t kMostTests = 8;
    if (bounds->shape.rank != 4) bounds->refuse("of four axes");
    a.tests = in_range("the number of tests", bounds->shape[1], 1, kMostTests);
    bool single;
    a.bounds = {mask_strides(*bounds, {a.batch, a.tests, a.tokens, 1}, false, single),
                static_cast<const int64_t*>(bounds->data)};
    a.marks = {mask_strides(*marks, {a.batch, a.tests, 1, a.keys}, crop, a.one_mark),
               static_cast<const int64_t*>(marks->data)};
  }
  const Shape scores{a.batch, a.heads, marks ? 1 << a.tests : a.tokens, a.keys};
  if (bias) a.bias = {bias->array(), mask_strides(*bias, scores, crop, a.scoring.one_bias), bias->shape[3]};
  if (keep)
    a.keep = {mask_strides(*keep, scores, crop, a.scoring.one_keep), static_cast<const uint8_t*>(keep->data)};
}

// The masks of packed tokens are those of the padded batch.
void bind_packed_masks(const Call& call, const AttentionForm& form, const Tensor& tokens, Attention& a) {
  if (a.cached || a.window || a.expansion || form.broadcast || call.optional_input(kBeams))
    throw Error("tokens cannot go with a past, a window, expansion, broadcast or beams");
  if (tokens.shape.rank != 2) tokens.refuse("of two axes");
  const int64_t count = packed_tokens(tokens).count();
  if (a.batch != 1 || a.tokens != count || a.fresh_keys != count)
    throw Error("Q, K and V must be one row of the " + to_string(count) + " tokens that `tokens` has");
  a.batch = tokens.shape[0], a.tokens = a.keys = tokens.shape[1];
  bind_given_masks(call, form.crop, a);
  a.batch = 1, a.tokens = a.keys = count;
}

}  // namespace

void bind_masks(const Call& call, const AttentionForm& form, Attention& a) {
  const std::optional<Tensor> tokens = call.optional_input(kTokens);
  tokens ? bind_packed_masks(call, form, *tokens, a) : bind_given_masks(call, form.crop, a);
}

}  // namespace fuser::ort
