// ai.fuser::TiledAttention is attention with its masks, its rotary embedding and its cache.
#include <cmath>

#include "layers/attention/latent.h"
#include "layers/attention/packed.h"
#include "layers/matmul/operator.h"
#include "layers/rotary/operator.h"

namespace fuser::ort {
namespace {

using std::to_string;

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

Strided rows_of(Results array, int64_t heads, int64_t tokens, int64_t size, bool tokens_first) {
  // The product is checked, as the other axes of an empty tensor can be anything.
  const int64_t batch_stride = Shape{heads, tokens, size}.count();
  if (tokens_first) return {array, {batch_stride, size, heads * size}, size};
  return {array, {batch_stride, tokens * size, size}, size};
}

// The sequences and the tokens of an input.
struct Extent {
  int64_t batch = 1, tokens = 1;

  Extent with(Extent other) const {
    return {broadcast_size(batch, other.batch), broadcast_size(tokens, other.tokens)};
  }
};

// In every layout the batch is the first axis, and the tokens are the last but one.
Extent extent_of(const Call& call, AttentionInput index) {
  const std::optional<Tensor> x = call.optional_input(index);
  if (!x || x->shape.rank < 3) return {};
  return {in_range("the batch", x->shape[0], 0, kMaxDimension),
          in_range("the number of tokens", x->shape[x->shape.rank - 2], 0, kMaxDimension)};
}

// Reads [batch, tokens, heads * size] or [batch, heads, tokens, size].
Strided fresh_rows(const Tensor& x, Extent wanted, int64_t heads, bool broadcast) {
  const Shape& shape = x.shape;
  const bool packed = shape.rank == 3 && shape[2] % heads == 0;
  const auto fits = [&](int64_t own, int64_t length) { return own == length || (broadcast && own == 1); };
  if (!(packed || (shape.rank == 4 && shape[1] == heads)) || !fits(shape[0], wanted.batch) ||
      shape.last() == 0) {
    const std::string start = "[" + to_string(wanted.batch) + ", ";
    x.refuse(start + "tokens, " + to_string(heads) + " * size] or " + start + to_string(heads) +
             ", tokens, size]");
  }
  const int64_t tokens = shape[shape.rank - 2];
  if (!fits(tokens, wanted.tokens)) x.refuse(to_string(wanted.tokens) + " tokens long");
  const int64_t size = in_range("a head's size", packed ? shape[2] / heads : shape[3], 1, kMaxDimension);
  Strided rows = rows_of(x.array(), heads, tokens, size, packed);
  if (shape[0] == 1) rows.batch_stride = 0;
  if (tokens != wanted.tokens) rows.token_stride = 0;
  return rows;
}

// The first of the two tables that turn the queries.
AttentionInput query_tables(const Call& call) {
  return call.optional_input(kQueryCos) || call.optional_input(kQuerySin) ? kQueryCos : kCos;
}

// The keys or the values as a cache takes them: with the batch of the rotary's tables, if that is larger.
Extent fresh_extent(const Call& call, AttentionInput index, bool broadcast) {
  const Extent own = extent_of(call, index);
  if (!broadcast || index == kValue) return own;
  const AttentionInput cos = index == kQuery ? query_tables(call) : kCos;
  return own.with(extent_of(call, cos)).with(extent_of(call, AttentionInput(cos + 1)));
}

void bind_fresh(const Call& call, bool broadcast, Attention& a) {
  const Tensor q = call.input(kQuery), k = call.input(kKey), v = call.input(kValue);
  const Extent keys = fresh_extent(call, kKey, broadcast), values = fresh_extent(call, kValue, broadcast);
  Extent scores = fresh_extent(call, kQuery, broadcast);
  if (broadcast) {
    const bool are_tables = call.optional_input(kBounds).has_value();
    for (const AttentionInput index : {kBias, kKeep, kMarks, kBounds}) {
      const Extent own = extent_of(call, index);
      scores = scores.with(are_tables && index != kBounds ? Extent{own.batch} : own);
    }
    scores = scores.with({keys.batch}).with({values.batch});
  }
  a.batch = scores.batch, a.tokens = scores.tokens;
  a.fresh_keys = broadcast && !a.cached && keys.tokens == 1 ? values.tokens : keys.tokens;
  a.queries = fresh_rows(q, scores, a.heads, broadcast);
  a.key.fresh = fresh_rows(k, {a.batch, a.fresh_keys}, a.kv_heads, broadcast);
  a.value.fresh = fresh_rows(v, {a.batch, values.tokens}, a.kv_heads, broadcast);
  if (a.expansion ? a.key.fresh.size >= a.queries.size : a.key.fresh.size != a.queries.size)
    k.refuse((a.expansion ? "of less than Q's head size, " : "of Q's head size, ") +
             to_string(a.queries.size));
  if (values.tokens != a.fresh_keys) v.refuse("as long as K, " + to_string(a.fresh_keys));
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

// Checks the past of the keys or of the values, and creates its present.
void bind_cache(const Call& call, AttentionInput index, int64_t positions, AttentionForm form,
                const Attention& a, History& history) {
  const bool of_keys = index == kKey;
  const Tensor past = call.input(of_keys ? kPastKey : kPastValue);
  const bool is_bytes = past.type == kInt8;
  if (is_bytes && (history.fresh.size % 4 || form.flat || a.expansion))
    throw Error("an int8 cache needs four axes, head sizes that are multiples of 4, and no expansion");
  const Results stored = is_bytes ? Results{past.data, ElementType::kInt8} : past.array();
  const int64_t size = history.fresh.size + is_bytes * kScaleBytes;
  const int64_t batch = fresh_extent(call, index, form.broadcast).batch;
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

void bind_masks(const Call& call, bool crop, Attention& a) {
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

PackedTokens packed_tokens(const Tensor& tokens) {
  return {static_cast<const uint8_t*>(tokens.data), tokens.shape[0], tokens.shape[1]};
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
  bind_masks(call, form.crop, a);
  a.batch = 1, a.tokens = a.keys = count;
}

void bind_turn(const Call& call, AttentionInput first, Extent rows, int64_t size, Turn& turn) {
  const Tensor cos = call.input(first), sin = call.input(first + 1);
  if (cos.shape.rank != 3) cos.refuse("of three axes");
  const auto strided = [&](const Tensor& table) {
    const Shape strides = broadcast_strides(table, {rows.batch, rows.tokens, size});
    return Strided{table.array(), {strides[0], 0, strides[1]}, table.shape[2]};
  };
  turn = {with_tables(turn, cos, sin, size), strided(cos), strided(sin)};
}

void bind_rotary(const Call& call, Attention& a) {
  const bool of_keys = call.optional_input(kCos) || call.optional_input(kSin);
  const AttentionInput own = query_tables(call);
  if (a.query_turn.width == 0) {
    if (of_keys || own != kCos) throw Error("cos and sin need a rotary_width");
    return;
  }
  const bool one_row = extent_of(call, kCos).tokens == 1 && extent_of(call, kSin).tokens == 1;
  if (own == kCos && a.tokens != a.fresh_keys && a.fresh_keys != 0 && !one_row)
    throw Error("with rotary, Q and K must have as many tokens");
  bind_turn(call, own, {a.batch, a.tokens}, a.queries.size, a.query_turn);
  if (of_keys) a.key_turn = a.query_turn;
  if (of_keys) in_range("the rotary width", a.key_turn.width, 2, a.key.fresh.size);
  if (of_keys && own != kCos) bind_turn(call, kCos, {a.batch, a.fresh_keys}, a.key.fresh.size, a.key_turn);
}

// The beams of one input become more queries of its first sequence, whose keys are then read once.
void join_beams(const Call& call, const Tensor& given, Attention& a) {
  if (a.cached || a.causal || a.query_turn.width > 0 || call.optional_input(kBias) ||
      call.optional_input(kKeep))
    throw Error("beams cannot go with a past, a rotary, a mask or causal=1");
  if (given.shape.count() != 1) given.refuse("one number");
  const int64_t beams = in_range("beams", *static_cast<const int64_t*>(given.data), 1, kMaxDimension);
  if (a.batch % beams) given.refuse("a divisor of the batch, " + to_string(a.batch));
  const Shape packed{a.batch, a.tokens, a.heads * a.queries.size};
  call.input(kQuery).reals(packed);
  if (a.batch == 0) return;
  a.batch /= beams, a.tokens *= beams;
  for (Strided* rows : {&a.queries, &a.result, &a.key.fresh, &a.value.fresh}) rows->batch_stride *= beams;
}

// A tiled matrix is described by the node's attributes.
Expansion expansion_of(const Tensor& matrix, const TiledWeight* tiled, Accuracy accuracy) {
  if (tiled && matrix.type != kUint8) matrix.refuse("uint8");
  if (tiled) return {{}, tiled->bytes(matrix), tiled->layout, accuracy, &default_isa()};
  return {matrix.reals(), nullptr, {}, accuracy, nullptr};
}

// The head size of the values that the expansion makes.
int64_t expanded_size(const Call& call, const AttentionForm& form, const Attention& a) {
  if (a.kv_heads != 1 || call.optional_input(kBeams) || call.optional_input(kEnds))
    throw Error("expansion needs kv_heads=1, and cannot go with beams or ends");
  const Tensor matrix = call.input(kExpansion);
  const Shape shape = form.tiled ? Shape{form.tiled->columns, form.tiled->layout.k} : matrix.shape;
  const int64_t keys = a.queries.size - a.key.fresh.size, latent = a.value.fresh.size;
  if (shape.rank != 2 || shape[1] != latent || shape[0] % a.heads || shape[0] / a.heads <= keys) {
    matrix.refuse("a matrix of [" + to_string(a.heads) + " * (" + to_string(keys) + " + size), " +
                  to_string(latent) + "]");
  }
  return shape[0] / a.heads - keys;
}

// Completes `a`, which holds the node's attributes, and creates the outputs. It then points into
// `past_lengths`.
void bind_attention(const Call& call, AttentionForm form, Attention& a, std::vector<int64_t>& past_lengths) {
  const std::optional<Tensor> key = call.optional_input(kPastKey), value = call.optional_input(kPastValue);
  a.cached = bool(key);
  bind_fresh(call, form.broadcast, a);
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
    bind_window(call, form, positions, a, past_lengths);
  } else {
    bind_lengths(call, positions, a, past_lengths);
  }
  bind_places(call, positions, a);
  if (const std::optional<Tensor> tokens = call.optional_input(kTokens)) {
    bind_packed_masks(call, form, *tokens, a);
  } else {
    bind_masks(call, form.crop, a);
  }
  a.sinks = static_cast<const float*>(call.optional_reals(kSinks, {a.heads}).data);
  bind_rotary(call, a);

  const int64_t size = a.expansion ? expanded_size(call, form, a) : a.value.fresh.size;
  const Results y = call.results(0, {a.batch, a.tokens, a.heads * size}, a.queries.type);
  a.result = rows_of(y, a.heads, a.tokens, size, true);
  if (const std::optional<Tensor> beams = call.optional_input(kBeams)) join_beams(call, *beams, a);
  if (!a.cached) return;
  bind_cache(call, kKey, positions, form, a, a.key);
  bind_cache(call, kValue, positions, form, a, a.value);
  if (form.has_presents && a.key.present.data && a.key.present.data == a.value.present.data)
    throw Error("the keys and the values need a buffer each");
}

template <OnnxType Real, OnnxType Fresh, OnnxType Cache>
class AttentionOperator {
 public:
  static constexpr const char* kName = "TiledAttention";
  static constexpr Parameter kInputs[] = {{"Q", Real},
                                          {"K", Fresh},
                                          {"V", Fresh},
                                          {"bias", kAnyType, kOptional},
                                          {"keep", kBool, kOptional},
                                          {"past_key", Cache, kOptional},
                                          {"past_value", Cache, kOptional},
                                          {"cos", kAnyType, kOptional},
                                          {"sin", kAnyType, kOptional},
                                          {"sinks", kFloat, kOptional},
                                          {"past_lengths", kInt64, kOptional},
                                          {"total_length", kInt64, kOptional},
                                          {"beams", kInt64, kOptional},
                                          {"places", kInt64, kOptional},
                                          {"query_cos", kAnyType, kOptional},
                                          {"query_sin", kAnyType, kOptional},
                                          {"ends", kInt64, kOptional},
                                          {"expansion", kAnyType, kOptional},
                                          {"marks", kInt64, kOptional},
                                          {"bounds", kInt64, kOptional},
                                          {"tokens", kBool, kOptional}};
  static constexpr Parameter kOutputs[] = {
      {"Y", Real}, {"present_key", Cache, kOptional}, {"present_value", Cache, kOptional}};

  explicit AttentionOperator(const Attributes& attributes)
      : form_{attributes.flag("crop"), attributes.flag("tokens_first"), attributes.flag("broadcast"),
              attributes.output_count() > 1},
        kernels_(default_isa().kernels) {
    Attention& a = attributes_;
    a.heads = in_range("heads", attributes.integer("heads"), 1, kMaxDimension);
    a.kv_heads = in_range("kv_heads", attributes.integer("kv_heads"), 1, a.heads);
    if (a.heads % a.kv_heads) throw Error("heads must be a multiple of kv_heads");
    a.scoring = {attributes.real("scale"),
                 attributes.real("softcap", 0),
                 attributes.real("fill", -INFINITY),
                 false,
                 false,
                 attributes.flag("keep_first")};
    a.causal = attributes.flag("causal");
    a.guard = attributes.flag("guard");
    a.in_integers = attributes.has("attention_accuracy") &&
                    attributes.choice("attention_accuracy", {"exact", "int8"}) == 1;
    a.window = attributes.up_to("window", kMaxDimension);
    if (a.window > 0 && !a.causal) throw Error("a window needs causal=1");
    a.query_turn = {rotary_of(attributes, "rotary_width"), {}, {}};
    if (!attributes.has("layout_version")) return;
    form_.tiled = &tiled_.emplace(attributes), accuracy_ = accuracy_of(attributes);
    tiled_->expect_outputs(1);
  }

  void compute(const Call& call) const {
    thread_local std::vector<int64_t> past_lengths;
    Attention attention = attributes_;
    Expansion expansion;
    if (const std::optional<Tensor> matrix = call.optional_input(kExpansion))
      attention.expansion = &(expansion = expansion_of(*matrix, form_.tiled, accuracy_));
    bind_attention(call, form_, attention, past_lengths);
    if (const std::optional<Tensor> tokens = call.optional_input(kTokens))
      return attend_packed(kernels_, attention, packed_tokens(*tokens), call.executor());
    attend(kernels_, attention, call.executor());
  }

  static void infer(const Inference& inference) {
    const std::optional<Inferred> q = inference.input(kQuery), k = inference.input(kKey),
                                  v = inference.input(kValue);
    const int64_t heads = inference.integer("heads"), kv_heads = inference.integer("kv_heads");
    const bool broadcast = inference.integer("broadcast");
    if (has_heads(q) && heads > 0 && kv_heads > 0) {
      const bool is_latent = inference.input(kExpansion).has_value();
      const int64_t last = has_heads(v) && !is_latent ? v->dims.back().size : -1;
      const int64_t width =
          last < 0 || last > kMaxDimension ? -1 : heads * (v->dims.size() == 3 ? last / kv_heads : last);
      Inferred y{q->type, {q->dims[0], tokens_of(*q), {width}}};
      if (broadcast) y.dims[0] = y.dims[1] = {};
      inference.declare(0, y);
    }
    const bool grows_by_k = has_heads(k) && !inference.has_input(kTotalLength) && !broadcast;
    int64_t fresh = grows_by_k ? tokens_of(*k).size : -1;
    // An empty input before a later one counts as there, and has no shape.
    if (inference.has_input(kPlaces)) fresh = inference.input(kPlaces) ? 0 : -1;
    for (size_t output : {1, 2}) {
      std::optional<Inferred> cache = inference.input(output == 1 ? kPastKey : kPastValue);
      if (!cache || cache->dims.size() != 4) continue;
      Dimension& length = cache->dims[inference.integer("tokens_first") ? 1 : 2];
      const bool known = std::min(length.size, fresh) >= 0 && std::max(length.size, fresh) <= kMaxDimension;
      if (length.size == 0) cache->dims[0] = {};
      length = {known ? length.size + fresh : -1};
      inference.declare(output, *cache);
    }
  }

 private:
  static bool has_heads(const std::optional<Inferred>& x) {
    return x && (x->dims.size() == 3 || x->dims.size() == 4);
  }
  static Dimension tokens_of(const Inferred& x) { return x.dims[x.dims.size() - 2]; }

  Attention attributes_{};
  AttentionForm form_;
  std::optional<TiledWeight> tiled_;
  Accuracy accuracy_ = Accuracy::kExact;
  const KernelSet& kernels_;
};

}  // namespace

Definitions attention_operators() {
  return {definition<AttentionOperator<kFloat, kFloat, kFloat>>(),
          definition<AttentionOperator<kFloat, kFloat, kFloat16>>(),
          definition<AttentionOperator<kFloat, kFloat16, kFloat16>>(),
          definition<AttentionOperator<kFloat16, kFloat16, kFloat16>>(),
          definition<AttentionOperator<kFloat, kFloat, kInt8>>(),
          definition<AttentionOperator<kFloat16, kFloat16, kInt8>>()};
}

}  // namespace fuser::ort
