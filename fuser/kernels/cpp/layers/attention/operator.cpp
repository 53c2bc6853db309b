// ai.fuser::TiledAttention is attention with its masks, its rotary embedding and its cache.
#include <cmath>

#include "layers/attention/operator.h"
#include "layers/rotary/operator.h"

namespace fuser::ort {
namespace {

template <OnnxType Real, OnnxType Cache>
class AttentionOperator {
 public:
  static constexpr const char* kName = "TiledAttention";
  static constexpr Parameter kInputs[] = {{"Q", Real},
                                          {"K", Real},
                                          {"V", Real},
                                          {"bias", kAnyType, kOptional},
                                          {"keep", kBool, kOptional},
                                          {"past_key", Cache, kOptional},
                                          {"past_value", Cache, kOptional},
                                          {"cos", kAnyType, kOptional},
                                          {"sin", kAnyType, kOptional},
                                          {"sinks", kFloat, kOptional},
                                          {"past_lengths", kInt64, kOptional},
                                          {"total_length", kInt64, kOptional}};
  static constexpr Parameter kOutputs[] = {
      {"Y", Real}, {"present_key", Cache, kOptional}, {"present_value", Cache, kOptional}};

  explicit AttentionOperator(const Attributes& attributes)
      : form_{attributes.flag("crop"), attributes.flag("tokens_first"), attributes.flag("broadcast")},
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
    a.window = attributes.up_to("window", kMaxDimension);
    if (a.window > 0 && !a.causal) throw Error("a window needs causal=1");
    a.rotary = {even_width("rotary_width", attributes.up_to("rotary_width", kMaxDimension)),
                attributes.flag("interleaved"), false};
    a.cached = attributes.output_count() > 1;
  }

  void compute(const Call& call) const {
    thread_local std::vector<int64_t> past_lengths;
    Attention attention = attributes_;
    bind_attention(call, form_, attention, past_lengths);
    attend(kernels_, attention, call.executor());
  }

  static void infer(const Inference& inference) {
    const std::optional<Inferred> q = inference.input(kQuery), k = inference.input(kKey),
                                  v = inference.input(kValue);
    const int64_t heads = inference.integer("heads"), kv_heads = inference.integer("kv_heads");
    const bool broadcast = inference.integer("broadcast");
    if (has_heads(q) && heads > 0 && kv_heads > 0) {
      const int64_t last = has_heads(v) ? v->dims.back().size : -1;
      const int64_t width =
          last < 0 || last > kMaxDimension ? -1 : heads * (v->dims.size() == 3 ? last / kv_heads : last);
      Inferred y{q->type, {q->dims[0], tokens_of(*q), {width}}};
      if (broadcast) y.dims[0] = y.dims[1] = {};
      inference.declare(0, y);
    }
    const bool grows_by_k = has_heads(k) && !inference.has_input(kTotalLength) && !broadcast;
    const int64_t fresh = grows_by_k ? tokens_of(*k).size : -1;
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
  const KernelSet& kernels_;
};

}  // namespace

Definitions attention_operators() {
  return {definition<AttentionOperator<kFloat, kFloat>>(), definition<AttentionOperator<kFloat, kFloat16>>(),
          definition<AttentionOperator<kFloat16, kFloat16>>()};
}

}  // namespace fuser::ort
