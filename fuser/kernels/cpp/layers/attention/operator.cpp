// ai.fuser::TiledAttention is attention with its masks, its rotary embedding and its cache.
#include "layers/attention/operator.h"

#include <cmath>

#include "layers/attention/latent.h"
#include "layers/rotary/operator.h"

namespace fuser::ort {
namespace {

using std::to_string;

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
  a.cached = call.optional_input(kPastKey).has_value();
  bind_fresh(call, form.broadcast, a);
  const int64_t positions = bind_past(call, form, a, past_lengths);
  bind_masks(call, form, a);
  a.sinks = static_cast<const float*>(call.optional_reals(kSinks, {a.heads}).data);
  bind_rotary(call, a);

  const int64_t size = a.expansion ? expanded_size(call, form, a) : a.value.fresh.size;
  const Results y = call.results(0, {a.batch, a.tokens, a.heads * size}, a.queries.type);
  a.result = rows_of(y, a.heads, a.tokens, size, true);
  if (const std::optional<Tensor> beams = call.optional_input(kBeams)) join_beams(call, *beams, a);
  if (!a.cached) return;
  bind_cache(call, kKey, fresh_extent(call, kKey, form.broadcast).batch, positions, form, a, a.key);
  bind_cache(call, kValue, fresh_extent(call, kValue, form.broadcast).batch, positions, form, a, a.value);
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
