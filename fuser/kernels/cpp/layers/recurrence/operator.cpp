// ai.fuser::Recurrence steps a state through the tokens, with the gates before it and the gated norm after
// it.
#include <cmath>
#include <cstring>

#include "layers/recurrence/recurrence.h"
#include "ort/definition.h"

namespace fuser::ort {
namespace {

enum Input {
  kQuery,
  kKey,
  kValue,
  kPast,
  kDecay,
  kBeta,
  kGate,
  kMask,
  kDecayBias,
  kDecayScale,
  kSkip,
  kGain
};

constexpr int64_t kMostOfASize = 1 << 20;  // so that the product of three fits

RecurrenceForm form_of(const Attributes& attributes) {
  const auto size = [&](const char* name) {
    return in_range(name, attributes.integer(name), 1, kMostOfASize);
  };
  if (attributes.has("version")) in_range("version", attributes.integer("version"), 1, 1);
  RecurrenceForm form{};
  form.heads = size("heads"), form.key_heads = size("key_heads");
  form.key_size = size("key_size"), form.value_size = size("value_size");
  form.norm_size = attributes.up_to("norm_size", kMaxDimension);
  form.delta = attributes.flag("delta"), form.values_first = attributes.flag("values_first");
  form.channel_decay = attributes.flag("channel_decay"), form.softplus = attributes.flag("softplus");
  form.stepped = attributes.flag("stepped"), form.beta_sigmoid = attributes.flag("beta_sigmoid");
  form.unit_query = attributes.flag("unit_query"), form.unit_key = attributes.flag("unit_key");
  form.gate_first = attributes.flag("gate_first"), form.gate_sigmoid = attributes.flag("gate_sigmoid");
  form.scale = attributes.real("scale", 1), form.beta_scale = attributes.real("beta_scale", 1);
  form.step_min = attributes.real("step_min", -INFINITY),
  form.step_max = attributes.real("step_max", INFINITY);
  form.unit_epsilon = attributes.real("unit_epsilon", 0), form.unit_floor = attributes.real("unit_floor", 0);
  form.epsilon = attributes.real("epsilon", 0);
  if (form.heads % form.key_heads) throw Error("heads must be a multiple of key_heads");
  if (form.norm_size && (form.norm_size % form.value_size || form.heads * form.value_size % form.norm_size))
    throw Error("norm_size must be value_size times a divisor of heads");
  if (form.stepped && form.channel_decay)
    throw Error("stepped needs one step for each head, and no channel_decay");
  return form;
}

// [batch, tokens], from the mask's last columns.
std::vector<uint8_t> kept_by(const Tensor& mask, int64_t batch, int64_t tokens) {
  if (mask.type != kBool && mask.type != kInt32 && mask.type != kInt64)
    throw Error("mask must be bool, int32 or int64");
  std::vector<uint8_t> kept(batch * tokens);
  for (int64_t i = 0; i < batch * tokens; ++i) {
    const int64_t at = (i / tokens % mask.shape[0] + 1) * mask.shape[1] - tokens + i % tokens;
    kept[i] = mask.type == kBool    ? static_cast<const uint8_t*>(mask.data)[at] != 0
              : mask.type == kInt32 ? static_cast<const int32_t*>(mask.data)[at] != 0
                                    : static_cast<const int64_t*>(mask.data)[at] != 0;
  }
  return kept;
}

// Repeats a past that is 1 on some axes, into the present.
Reals spread(const Tensor& past, const Shape& state, Results present) {
  if (past.shape.rank != 4 || (past.shape[3] != 1 && past.shape[3] != state[3])) past.refuse(state.text());
  const Shape strides = broadcast_strides(past, state);
  const int64_t run = past.shape[3];
  for (int64_t row = 0; row < state.rows(); ++row) {
    const int64_t start = row / state[2] / state[1] * strides[0] + row / state[2] % state[1] * strides[1] +
                          row % state[2] * strides[2];
    for (int64_t at = row * state[3]; at < (row + 1) * state[3]; at += run)
      std::memmove(address_of(present, at), address_of(past.reals(), start), bytes_of(present.type, run));
  }
  return reading(present);
}

template <OnnxType Real, OnnxType State>
class RecurrenceOperator {
 public:
  static constexpr const char* kName = "Recurrence";
  static constexpr Parameter kInputs[] = {{"query", Real},
                                          {"key", Real},
                                          {"value", Real},
                                          {"past", State, kOptional},
                                          {"decay", kAnyType, kOptional},
                                          {"beta", kAnyType, kOptional},
                                          {"gate", Real, kOptional},
                                          {"mask", kAnyType, kOptional},
                                          {"decay_bias", kFloat, kOptional},
                                          {"decay_scale", kFloat, kOptional},
                                          {"skip", kFloat, kOptional},
                                          {"gain", kFloat, kOptional}};
  static constexpr Parameter kOutputs[] = {{"Y", Real}, {"present", State}};

  explicit RecurrenceOperator(const Attributes& attributes)
      : form_(form_of(attributes)),
        broadcast_(attributes.flag("broadcast")),
        kernels_(default_isa().kernels) {
    for (Input input : {kQuery, kKey, kValue, kDecay, kBeta, kGate})
      starts_[input] = attributes.up_to((kInputs[input].name + std::string("_start")).c_str(), kMaxDimension);
  }

  void compute(const Call& call) const {
    Recurrence r{};
    static_cast<RecurrenceForm&>(r) = form_;
    const Tensor query = call.input(kQuery);
    if (query.shape.rank != 3) query.refuse("[batch, tokens, columns]");
    r.batch = query.shape[0], r.tokens = query.shape[1];
    for (int input = kKey; broadcast_ && input <= kMask; ++input) {
      const std::optional<Tensor> x = call.optional_input(input);
      if (!x || x->shape.rank < 2) continue;
      r.batch = broadcast_size(r.batch, x->shape[0]);
      if (input != kPast && input != kMask) r.tokens = broadcast_size(r.tokens, x->shape[1]);
    }
    in_range("the batch", r.batch, 0, kMaxDimension);
    const auto rows = [&](Input input, int64_t width) -> TokenRows {
      const std::optional<Tensor> x = call.optional_input(input);
      if (!x) return {};
      const Shape &shape = x->shape, least{r.batch, r.tokens, starts_[input] + width};
      if (shape.rank != 3 || !fits(shape[0], r.batch) || !fits(shape[1], r.tokens) || shape[2] < least[2])
        x->refuse(least.text() + " or wider");
      if (shape.count() == 0) return {};
      return {from(x->reals(), starts_[input]), shape[0] > 1 ? shape[1] * shape[2] : 0,
              shape[1] > 1 ? shape[2] : 0};
    };
    const int64_t width = r.heads * r.value_size, channels = r.heads * r.key_size;
    const int64_t decays = r.channel_decay ? channels : r.heads;
    r.query = rows(kQuery, r.key_heads * r.key_size), r.key = rows(kKey, r.key_heads * r.key_size);
    r.value = rows(kValue, width), r.gate = rows(kGate, width);
    r.decay = rows(kDecay, decays), r.beta = rows(kBeta, r.heads);
    r.channel_decay &= r.decay.first.data != nullptr;
    r.decay_bias = call.optional_reals(kDecayBias, {decays});
    if (const std::optional<Tensor> scale = call.optional_input(kDecayScale)) {
      r.channel_scale = scale->shape != Shape{r.heads};
      r.decay_scale = scale->reals({r.channel_scale ? channels : r.heads});
    }
    r.skip = call.optional_reals(kSkip, {width}), r.gain = call.optional_reals(kGain, {width});
    const std::optional<Tensor> mask = call.optional_input(kMask);
    if (mask && (mask->shape.rank != 2 || !fits(mask->shape[0], r.batch) || mask->shape[1] < r.tokens))
      mask->refuse(Shape{r.batch, r.tokens}.text() + " or wider");
    const std::vector<uint8_t> kept = mask ? kept_by(*mask, r.batch, r.tokens) : std::vector<uint8_t>();
    r.kept = mask ? kept.data() : nullptr;

    const Shape state = r.values_first ? Shape{r.batch, r.heads, r.value_size, r.key_size}
                                       : Shape{r.batch, r.heads, r.key_size, r.value_size};
    r.y = call.results(0, {r.batch, r.tokens, width}, query.reals().type);
    r.present = describe(call.output(1, state), "present").array();
    if (const std::optional<Tensor> past = call.optional_input(kPast)) {
      const bool is_spread = broadcast_ && past->shape != state;
      r.past = is_spread ? spread(*past, state, r.present) : past->reals(state);
    }
    recur(kernels_, r, call.executor());
  }

  static void infer(const Inference& inference) {
    const std::optional<Inferred> query = inference.input(kQuery), past = inference.input(kPast);
    const int64_t heads = inference.integer("heads");
    int64_t rows = inference.integer("key_size"), columns = inference.integer("value_size");
    if (!query || query->dims.size() != 3 || std::min({heads, rows, columns}) < 1) return;
    Dimension batch, tokens;
    if (!inference.integer("broadcast")) batch = query->dims[0], tokens = query->dims[1];
    inference.declare(0, {query->type, {batch, tokens, {heads * columns}}});
    if (inference.integer("values_first")) std::swap(rows, columns);
    if (past) inference.declare(1, {past->type, {batch, {heads}, {rows}, {columns}}});
  }

 private:
  bool fits(int64_t size, int64_t whole) const { return size == whole || (broadcast_ && size == 1); }

  RecurrenceForm form_;
  bool broadcast_;
  int64_t starts_[kGate + 1] = {};
  const KernelSet& kernels_;
};

}  // namespace

Definitions recurrence_operators() {
  return {
      definition<RecurrenceOperator<kFloat, kFloat>>(), definition<RecurrenceOperator<kFloat16, kFloat16>>(),
      definition<RecurrenceOperator<kFloat16, kFloat>>(), definition<RecurrenceOperator<kFloat, kFloat16>>()};
}

}  // namespace fuser::ort
