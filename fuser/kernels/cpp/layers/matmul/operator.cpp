// ai.fuser::TiledMatMulNBits multiplies by a tiled weight. ai.fuser::TiledLayerMatMul does the same, with a
// norm before the product, and an activation, a gate and a residual after it.
#include "layers/matmul/operator.h"

namespace fuser::ort {
namespace {

enum Input { kA, kWeight, kBias, kGain, kShift, kResidual };

template <OnnxType Real>
class MatMul {
 public:
  static constexpr const char* kName = "TiledMatMulNBits";
  static constexpr Parameter kInputs[] = {{"A", Real}, {"W", kUint8}, {"bias", Real, kOptional}};
  static constexpr Parameter kOutputs[] = {{"Y", Real, kVariadic}};

  explicit MatMul(const Attributes& attributes, bool gated = false)
      : weight_(attributes), gated_(gated), accuracy_(accuracy_of(attributes)), isa_(default_isa()) {
    const std::vector<int64_t>& widths = weight_.widths;
    if (!gated) {
      weight_.expect_outputs(attributes.output_count());
    } else if (widths.size() != 2 || widths[0] != widths[1] || attributes.output_count() != 1) {
      throw Error("a gated product has two equal entries in N, and one output");
    }
    if (attributes.has("split_k"))
      split_k_ = in_range("split_k", attributes.integer("split_k"), 1, kMaxDimension);
  }

  void compute(const Call& call) const { multiply(call, nullptr, {}); }

  static void infer(const Inference& inference) {
    std::optional<Inferred> y = inference.input(kA);
    if (!y) return;
    size_t index = 0;
    for (int64_t n : inference.integers("N")) {
      y->dims.back() = {n};
      inference.declare(index++, *y);
    }
  }

 protected:
  void multiply(const Call& call, const Norm* norm, Activation activation) const {
    const Tensor a = call.input(kA);
    if (a.shape.rank == 0 || a.shape.last() != weight_.layout.k) {
      throw Error("the last axis of A must be K=" + std::to_string(weight_.layout.k) + ", got shape " +
                  a.shape.text());
    }
    const int64_t m = in_range("M", a.shape.rows(), 0, kMaxDimension);
    const uint8_t* weight = weight_.bytes(call.input(kWeight));
    const Reals bias = call.optional_reals(kBias, {weight_.columns});

    thread_local std::vector<Member> members;
    members.resize(gated_ ? 1 : weight_.widths.size());
    Shape shape = a.shape;
    for (size_t i = 0; i < members.size(); ++i) {
      shape.dims[shape.rank - 1] = weight_.widths[i];
      members[i] = {weight_.widths[i], call.results(i, shape, a.reals().type)};
    }
    if (members.size() > 1 && call.optional_input(kResidual))
      throw Error("a residual needs a node of one output");
    const Operands operands{a.reals(), weight,     bias,   members.data(),
                            norm,      activation, gated_, call.optional_reals(kResidual, shape)};
    const Problem problem{weight_.layout, m, weight_.tiles, accuracy_};
    gemm(isa_, problem, make_plan(isa_, problem, std::nullopt, split_k_), operands, call.executor());
  }

  TiledWeight weight_;

 private:
  bool gated_;
  Accuracy accuracy_;
  std::optional<int64_t> split_k_;
  const Isa& isa_;
};

template <OnnxType Real>
class LayerMatMul : public MatMul<Real> {
 public:
  static constexpr const char* kName = "TiledLayerMatMul";
  static constexpr Parameter kInputs[] = {{"A", Real},
                                          {"W", kUint8},
                                          {"bias", Real, kOptional},
                                          {"gain", kFloat, kOptional},
                                          {"shift", kFloat, kOptional},
                                          {"residual", Real, kOptional}};

  explicit LayerMatMul(const Attributes& attributes) : MatMul<Real>(attributes, attributes.flag("gated")) {
    const int kind = attributes.has("norm") ? attributes.choice("norm", {"none", "rms", "layer"}) : 0;
    if (kind > 0)
      norm_ = {kind == 2,
               attributes.real("epsilon", 0),
               attributes.real("offset", 0),
               attributes.real("floor", 0),
               {},
               {}};
    activation_ = activation_of(attributes);
  }

  void compute(const Call& call) const {
    const Shape row{this->weight_.layout.k};
    Norm norm = norm_.value_or(Norm{});
    norm.gain = call.optional_reals(kGain, row);
    norm.bias = call.optional_reals(kShift, row);
    if (!norm_ && (norm.gain.data || norm.bias.data)) throw Error("gain and shift need a norm");
    this->multiply(call, norm_ ? &norm : nullptr, activation_);
  }

 private:
  std::optional<Norm> norm_;
  Activation activation_;
};

}  // namespace

Definitions matmul_operators() {
  return joined({for_both_types<MatMul>(), for_both_types<LayerMatMul>(), conv_operators(),
                 gather_operators(), stack_operators()});
}

}  // namespace fuser::ort
