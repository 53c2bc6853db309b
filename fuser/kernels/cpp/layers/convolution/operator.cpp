// ai.fuser::ShortConvolution is a depthwise convolution along the tokens, with channels last.
#include "layers/convolution/convolution.h"
#include "ort/definition.h"

namespace fuser::ort {
namespace {

enum Input { kX, kWeight, kBias, kPast, kMask };

constexpr int64_t kAbsent = -1;
constexpr int64_t kFarthest = 1 << 16;  // that the taps reach, so that the scratch stays small

template <OnnxType Real>
class ConvolutionOperator {
 public:
  static constexpr const char* kName = "ShortConvolution";
  static constexpr Parameter kInputs[] = {{"X", Real},
                                          {"weight", Real},
                                          {"bias", Real, kOptional},
                                          {"past", Real, kOptional},
                                          {"mask", kInt64, kOptional}};
  static constexpr Parameter kOutputs[] = {{"Y", Real}, {"present", Real, kOptional}};

  explicit ConvolutionOperator(const Attributes& attributes)
      : start_(attributes.up_to("start", kMaxDimension)),
        before_(optional(attributes, "before")),
        after_(optional(attributes, "after")),
        kept_(optional(attributes, "kept")),
        first_(optional(attributes, "first")),
        kernels_(default_isa().kernels.convolution) {
    settings_.dilation =
        attributes.has("dilation") ? in_range("dilation", attributes.integer("dilation"), 1, kFarthest) : 1;
    settings_.ahead = attributes.up_to("ahead", kFarthest);
    if (kept_ == 0) throw Error("kept must be 1 or more");
    if (first_ != kAbsent && settings_.ahead) throw Error("there can be no ahead beside first");
    settings_.state_in_rows = attributes.flag("state_in_rows");
    if (attributes.has("function")) {
      settings_.activation = {
          Nonlinearity(attributes.choice("function", {"silu", "gelu", "gelu_tanh", "relu", "relu2"})),
          attributes.real("alpha", 1)};
    }
  }

  void compute(const Call& call) const {
    const Tensor x = call.input(kX), weight = call.input(kWeight);
    if (x.shape.rank != 3) x.refuse("[batch, tokens, width]");
    if (weight.shape.rank != 3 || weight.shape[1] != 1 || !weight.shape.count())
      weight.refuse("[channels, 1, taps]");
    Convolution all = settings_;
    const int64_t batch = x.shape[0];
    all.tokens = x.shape[1], all.x_stride = x.shape[2];
    all.channels = weight.shape[0], all.taps = weight.shape[2];
    const int64_t reach =
        in_range("the reach of the taps", (all.taps - 1) * all.dilation, all.ahead, kFarthest);
    if (const int64_t width = std::max({start_, before_, after_}) + all.channels; all.x_stride < width)
      x.refuse("at least " + std::to_string(width) + " wide");
    const auto part = [&](int64_t start) { return start == kAbsent ? Reals{} : from(x.reals(), start); };
    all.x = part(start_), all.before = part(before_), all.after = part(after_);
    all.weight = weight.reals();
    all.bias = call.optional_reals(kBias, {all.channels});

    const std::optional<Tensor> past = call.optional_input(kPast);
    const auto state = [&](int64_t length) {
      return all.state_in_rows ? Shape{batch, length, all.channels} : Shape{batch, all.channels, length};
    };
    all.past_length = past && past->shape.rank == 3 ? past->shape[all.state_in_rows ? 1 : 2] : reach;
    if (past) all.past = past->reals(state(all.past_length));
    all.kept = kept_ == kAbsent ? all.past_length : std::min(kept_, all.past_length + all.tokens);
    if (first_ != kAbsent) all.ahead = std::min(first_ - all.past_length, reach);
    if (const std::optional<Tensor> mask = call.optional_input(kMask)) take_mask(all, *mask, batch);

    all.y = call.results(0, {batch, all.tokens, all.channels}, all.x.type);
    if (const Value* present = call.optional_output(1, state(all.kept)))
      all.present = {data_of(present), all.x.type};
    convolve(kernels_, call.executor(), all, batch);
  }

  static void infer(const Inference& inference) {
    std::optional<Inferred> y = inference.input(kX);
    const std::optional<Inferred> weight = inference.input(kWeight);
    if (!y || !weight) return;
    y->dims.back() = weight->dims.front();
    inference.declare(0, *y);
    Inferred present = inference.input(kPast).value_or(Inferred{y->type, {{}, {}, {}}});
    if (present.dims.size() != 3) return;
    if (inference.integer("kept")) present.dims[inference.integer("state_in_rows") ? 1 : 2] = {};
    inference.declare(1, present);
  }

 private:
  static int64_t optional(const Attributes& attributes, const char* name) {
    return attributes.has(name) ? attributes.up_to(name, kMaxDimension) : kAbsent;
  }

  static void take_mask(Convolution& all, const Tensor& mask, int64_t batch) {
    const Shape& shape = mask.shape;
    if (all.ahead) throw Error("there can be no mask unless each token is its own last tap");
    if (shape.rank != 2 || (shape[0] != batch && shape[0] != 1) || shape[1] < all.tokens)
      mask.refuse("[batch, tokens or more]");
    if (shape.count()) all.mask = static_cast<const int64_t*>(mask.data) + shape[1] - all.tokens;
    all.mask_stride = shape[0] == 1 ? 0 : shape[1];
  }

  int64_t start_, before_, after_, kept_, first_;
  Convolution settings_{};
  const ConvolutionKernels& kernels_;
};

}  // namespace

Definitions convolution_operators() { return for_both_types<ConvolutionOperator>(); }

}  // namespace fuser::ort
