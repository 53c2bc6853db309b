// TiledAttention's past and presents.
#include "layers/attention/operator.h"

namespace fuser::ort {
namespace {

using std::to_string;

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
  lengths.assign(std::max<int64_t>(a.batch, 1), given ? 0 : positions);
  for (int64_t b = 0; given && b < (given->shape[0] == 1 ? int64_t(lengths.size()) : a.batch); ++b) {
    const int64_t length = static_cast<const int64_t*>(given->data)[given->shape[0] == 1 ? 0 : b];
    lengths[b] = in_range("past_lengths", length, 0, std::min(positions, a.keys - a.fresh_keys));
  }
  a.past_lengths = lengths.data(), a.shared = bool(given);
}

// The same for a windowed cache, whose lengths count the positions that it has dropped too.
void bind_window(const Call& call, AttentionForm form, int64_t positions, Attention& a,
                 std::vector<int64_t>& lengths) {
  const bool masked = call.optional_input(kBias) || call.optional_input(kKeep);
  if (!form.has_presents || a.window == 0 || masked || form.broadcast || form.tokens_first)
    throw Error("ends needs presents and a window, and cannot go with a mask, broadcast or tokens_first");
  const Tensor past = call.input(kPastLengths), ends = call.input(kEnds);
  for (const Tensor* given : {&past, &ends})
    if (given->shape != Shape{a.batch}) given->refuse("[" + to_string(a.batch) + "]");
  const int64_t step = in_range("the past's length", positions, a.window, kMaxDimension) - a.window + 1;
  const auto gone = [&](int64_t count) { return std::max<int64_t>(count - a.window, 0) / step * step; };
  lengths.assign(2 * a.batch + 1, 0);
  a.keys = a.fresh_keys, a.capacity = positions, a.shared = true;
  for (int64_t b = 0; b < a.batch; ++b) {
    const int64_t start =
        in_range("past_lengths", static_cast<const int64_t*>(past.data)[b], 0, kMaxDimension);
    const int64_t end =
        in_range("ends", static_cast<const int64_t*>(ends.data)[b], start, start + a.fresh_keys);
    lengths[b] = start - gone(start), lengths[a.batch + b] = gone(end) - gone(start);
    a.keys = std::max(a.keys, lengths[b] + a.fresh_keys);
  }
  a.past_lengths = lengths.data(), a.dropped = a.past_lengths + a.batch;
}

void bind_places(const Call& call, int64_t positions, Attention& a) {
  const std::optional<Tensor> places = call.optional_input(kPlaces);
  if (!places) return;
  if (!a.cached || a.shared || a.causal) throw Error("places needs a past, and neither lengths nor causal=1");
  const Shape& shape = places->shape;
  if (shape.rank != 2 || (shape[0] != 1 && shape[0] != a.batch) ||
      (shape[1] != 1 && shape[1] != a.fresh_keys))
    places->refuse("of two axes that broadcast to " + Shape{a.batch, a.fresh_keys}.text());
  static constexpr int64_t kNoPlace = 0;
  a.places = shape.count() ? static_cast<const int64_t*>(places->data) : &kNoPlace;
  for (int64_t i = 0; i < shape.count(); ++i) in_range("places", a.places[i], -positions, positions - 1);
  a.place_strides = {shape[0] == 1 ? 0 : shape[1], 0, shape[1] != 1};
  a.keys = a.capacity = positions;
}

Shape cache_shape(const Attention& a, int64_t batch, int64_t positions, int64_t size, AttentionForm form) {
  if (form.flat) return {batch, positions, a.kv_heads * size};
  return form.tokens_first ? Shape{batch, positions, a.kv_heads, size}
                           : Shape{batch, a.kv_heads, positions, size};
}

}  // namespace

int64_t bind_past(const Call& call, AttentionForm& form, Attention& a, std::vector<int64_t>& lengths) {
  const std::optional<Tensor> key = call.optional_input(kPastKey), value = call.optional_input(kPastValue);
  const bool only_reads = a.cached && a.fresh_keys == 0 && call.optional_input(kPastLengths);
  if (bool(value) != a.cached || (form.has_presents != a.cached && !only_reads))
    throw Error("past_key, past_value and the two present outputs must come together");
  int64_t positions = 0;
  if (a.cached) {
    form.flat = key->shape.rank == 3 && form.tokens_first && call.optional_input(kPlaces);
    if (key->shape.rank != 4 && !form.flat) key->refuse("of four axes");
    positions = in_range("the past's length", key->shape[form.tokens_first ? 1 : 2], 0, kMaxDimension);
  }
  if (call.optional_input(kEnds)) {
    bind_window(call, form, positions, a, lengths);
  } else {
    bind_lengths(call, positions, a, lengths);
  }
  bind_places(call, positions, a);
  return positions;
}

void bind_cache(const Call& call, AttentionInput index, int64_t batch, int64_t positions, AttentionForm form,
                const Attention& a, History& history) {
  const bool of_keys = index == kKey;
  const Tensor past = call.input(of_keys ? kPastKey : kPastValue);
  const bool is_bytes = past.type == kInt8;
  if (is_bytes && (history.fresh.size % 4 || form.flat || a.expansion))
    throw Error("an int8 cache needs four axes, head sizes that are multiples of 4, and no expansion");
  const Results stored = is_bytes ? Results{past.data, ElementType::kInt8} : past.array();
  const int64_t size = history.fresh.size + is_bytes * kScaleBytes;
  const Shape wanted = cache_shape(a, batch, positions, size, form);
  // Like a Concat, it passes over an empty past, whatever its other axes are.
  const bool is_empty = positions == 0 && past.shape.rank == 4 && past.shape[form.tokens_first ? 1 : 2] == 0;
  if (!is_empty && past.shape != wanted) past.refuse(wanted.text());
  history.broadcast = batch != a.batch;
  if (history.broadcast && a.shared && call.input(kPastLengths).shape[0] != 1)
    call.input(kPastLengths).refuse("[1], as the cache holds one sequence");

  if (!form.has_presents) {
    history.present = history.past = rows_of(stored, a.kv_heads, positions, size, form.tokens_first);
    if (history.broadcast) history.present.batch_stride = 0;
    return;
  }

  const auto overflow = [&] {
    return Error(past.name + (" has a capacity of " + to_string(positions)) + " positions, and " +
                 to_string(a.capacity) +
                 " are needed; bind longer buffers (in onnxruntime-genai, raise max_length)");
  };
  const Shape shape = cache_shape(a, batch, a.capacity, size, form);
  Results present;
  try {
    present = call.results(of_keys ? 1 : 2, shape, stored.type);
  } catch (const std::exception&) {
    // onnxruntime refuses a bound buffer of another shape, in words that name no cause.
    if (a.shared && a.capacity > positions) throw overflow();
    throw;
  }
  if (shape.count() == 0) return;
  if (past.shape.count() > 0) {
    const auto before = reinterpret_cast<uintptr_t>(past.data),
               after = reinterpret_cast<uintptr_t>(present.data);
    const bool overlap = before < after + bytes_of(present.type, shape.count()) &&
                         after < before + bytes_of(present.type, past.shape.count());
    if (overlap && a.capacity != positions) throw overflow();
    if (overlap && before != after) throw Error(past.name + std::string(" overlaps a part of its present"));
    history.past = rows_of(stored, a.kv_heads, positions, size, form.tokens_first);
  }
  history.present = rows_of(present, a.kv_heads, a.capacity, size, form.tokens_first);
  if (history.broadcast) history.present.batch_stride = 0;
}

}  // namespace fuser::ort
