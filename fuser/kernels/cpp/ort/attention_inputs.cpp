#include "ort/attention_inputs.h"

#include "ort/broadcast.h"

namespace fuser::ort {
namespace {

using std::to_string;

Strided rows_of(void* data, ElementType type, int64_t heads, int64_t tokens, int64_t size,
                bool tokens_first) {
  // The product is checked, as the other axes of an empty tensor can be anything.
  const int64_t batch_stride = Shape{heads, tokens, size}.count();
  return {data,
          type == kFloat16,
          size,
          batch_stride,
          tokens_first ? size : tokens * size,
          tokens_first ? heads * size : size};
}

// Reads [batch, tokens, heads * size] or [batch, heads, tokens, size].
Strided fresh_rows(const Tensor& x, int64_t batch, int64_t heads, int64_t& tokens) {
  const Shape& shape = x.shape;
  const bool packed = shape.rank == 3 && shape[2] % heads == 0;
  if (!(packed || (shape.rank == 4 && shape[1] == heads)) || shape[0] != batch || shape.last() == 0) {
    const std::string start = "[" + to_string(batch) + ", ";
    x.refuse(start + "tokens, " + to_string(heads) + " * size] or " + start + to_string(heads) +
             ", tokens, size]");
  }
  tokens = in_range("the number of tokens", shape[shape.rank - 2], 0, kMaxDimension);
  const int64_t size = in_range("a head's size", packed ? shape[2] / heads : shape[3], 1, kMaxDimension);
  return rows_of(x.data, x.type, heads, tokens, size, packed);
}

void bind_fresh(const Call& call, Attention& a) {
  const Tensor q = call.input(kQuery), k = call.input(kKey), v = call.input(kValue);
  a.batch = in_range("the batch", q.shape.rank ? q.shape[0] : 0, 0, kMaxDimension);
  int64_t values = 0;
  a.queries = fresh_rows(q, a.batch, a.heads, a.tokens);
  a.key.fresh = fresh_rows(k, a.batch, a.kv_heads, a.fresh_keys);
  a.value.fresh = fresh_rows(v, a.batch, a.kv_heads, values);
  if (a.key.fresh.size != a.queries.size) k.refuse("of Q's head size, " + to_string(a.queries.size));
  if (values != a.fresh_keys) v.refuse("as long as K, " + to_string(a.fresh_keys));
}

// Sets the lengths of the past, given the positions that its tensors have.
void bind_lengths(const Call& call, int64_t positions, Attention& a, std::vector<int64_t>& lengths) {
  const std::optional<Tensor> given = call.optional_input(kPastLengths),
                              total = call.optional_input(kTotalLength);
  if (bool(given) != bool(total)) throw Error("past_lengths and total_length must come together");
  if (given && !a.cached) throw Error("past_lengths needs past_key and past_value");
  if (total && total->shape.count() != 1) total->refuse("one number");
  if (given && given->shape != Shape{1} && given->shape != Shape{a.batch})
    given->refuse("[1] or [" + to_string(a.batch) + "]");
  a.keys =
      in_range("total_length", total ? *static_cast<const int64_t*>(total->data) : positions + a.fresh_keys,
               a.fresh_keys, kMaxDimension);
  a.capacity = std::max(positions, a.keys);
  lengths.assign(a.batch, positions);
  for (int64_t b = 0; given && b < a.batch; ++b) {
    const int64_t length = static_cast<const int64_t*>(given->data)[given->shape[0] == 1 ? 0 : b];
    lengths[b] = in_range("past_lengths", length, 0, std::min(positions, a.keys - a.fresh_keys));
  }
  a.past_lengths = lengths.data();
}

Shape cache_shape(const Attention& a, int64_t positions, int64_t size, bool tokens_first) {
  return tokens_first ? Shape{a.batch, positions, a.kv_heads, size}
                      : Shape{a.batch, a.kv_heads, positions, size};
}

void bind_present(const Call& call, size_t output, const Tensor& past, int64_t positions, bool tokens_first,
                  const Attention& a, History& history) {
  const int64_t size = history.fresh.size;
  const Shape shape = cache_shape(a, a.capacity, size, tokens_first);
  const Results present = call.results(output, shape, past.type);
  if (shape.count() == 0) return;
  if (past.shape.count() > 0) {
    const auto before = reinterpret_cast<uintptr_t>(past.data),
               after = reinterpret_cast<uintptr_t>(present.data);
    const int64_t bytes = real_bytes(present.half);
    const bool overlap =
        before < after + shape.count() * bytes && after < before + past.shape.count() * bytes;
    if (overlap && (before != after || a.capacity != positions)) {
      throw Error(past.name +
                  (" shares its memory with the present, and has room for " + to_string(positions)) +
                  " positions of " + to_string(a.capacity));
    }
    history.past = rows_of(past.data, past.type, a.kv_heads, positions, size, tokens_first);
  }
  history.present = rows_of(present.data, past.type, a.kv_heads, a.capacity, size, tokens_first);
}

Strided mask_rows(const Call& call, AttentionInput index, const Attention& a, bool crop, bool& single) {
  const std::optional<Tensor> mask = call.optional_input(index);
  if (!mask) return {};
  const Shape &shape = mask->shape, scores{a.batch, a.heads, a.tokens, a.keys};
  if (shape.rank != 4 || !(shape[3] == 1 || shape[3] == a.keys || (crop && shape[3] > a.keys))) {
    mask->refuse("of four axes that broadcast to " + scores.text());
  }
  const Shape strides = broadcast_strides(*mask, scores);
  single = shape[3] == 1;
  return {mask->data, index == kBias && mask->reals().half, shape[3], strides[0], strides[1], strides[2]};
}

void bind_rotary(const Call& call, Attention& a) {
  if (a.rotary.width == 0) {
    if (call.optional_input(kCos) || call.optional_input(kSin))
      throw Error("cos and sin need a rotary_width");
    return;
  }
  const Tensor cos = call.input(kCos), sin = call.input(kSin);
  if (a.tokens != a.fresh_keys) throw Error("with rotary, Q and K must have as many tokens");
  if (cos.shape.rank != 3) cos.refuse("of three axes");
  a.rotary = with_tables(a.rotary, cos, sin, a.queries.size);
  const Shape strides = broadcast_strides(cos, {a.batch, a.tokens, a.queries.size});
  a.cos = a.sin = {cos.data, cos.reals().half, cos.shape[2], strides[0], 0, strides[1]};
  a.sin.data = sin.data;
}

}  // namespace

void bind_attention(const Call& call, AttentionForm form, Attention& a, std::vector<int64_t>& past_lengths) {
  bind_fresh(call, a);
  const std::optional<Tensor> key = call.optional_input(kPastKey), value = call.optional_input(kPastValue);
  if (bool(key) != a.cached || bool(value) != a.cached)
    throw Error("past_key, past_value and the two present outputs must come together");
  int64_t positions = 0;
  if (a.cached) {
    if (key->shape.rank != 4) key->refuse("of four axes");
    positions = in_range("the past's length", key->shape[form.tokens_first ? 1 : 2], 0, kMaxDimension);
    key->reals(cache_shape(a, positions, a.key.fresh.size, form.tokens_first));
    value->reals(cache_shape(a, positions, a.value.fresh.size, form.tokens_first));
  }
  bind_lengths(call, positions, a, past_lengths);
  a.bias = mask_rows(call, kBias, a, form.crop, a.scoring.one_bias);
  a.keep = mask_rows(call, kKeep, a, form.crop, a.scoring.one_keep);
  a.sinks = static_cast<const float*>(call.optional_reals(kSinks, {a.heads}).data);
  bind_rotary(call, a);

  const ElementType type = a.queries.half ? kFloat16 : kFloat;
  const int64_t size = a.value.fresh.size;
  a.result = rows_of(call.results(0, {a.batch, a.tokens, a.heads * size}, type).data, type, a.heads, a.tokens,
                     size, true);
  if (!a.cached) return;
  bind_present(call, 1, *key, positions, form.tokens_first, a, a.key);
  bind_present(call, 2, *value, positions, form.tokens_first, a, a.value);
  if (a.key.present.data && a.key.present.data == a.value.present.data)
    throw Error("the keys and the values need a buffer each");
}

}  // namespace fuser::ort
