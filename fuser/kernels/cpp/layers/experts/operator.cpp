// ai.fuser::Experts sends each row through its chosen experts, and adds their weighted results.
#include "layers/matmul/operator.h"

#include "layers/experts/experts.h"

namespace fuser::ort {
namespace {

using std::to_string;

constexpr int64_t kVersion = 1;

enum Input { kX, kIds, kWeights, kGate, kUp, kDown, kGateBias, kUpBias, kDownBias };

// A stack is of codes if the node describes them, in attributes with that prefix.
Matrices matrices_of(const Attributes& attributes, const std::string& prefix, int64_t k, int64_t n,
                     ElementType type) {
  if (!attributes.has((prefix + "bits").c_str())) return {float_layout(k, type), Accuracy::kExact, n};
  const Layout layout = layout_of(attributes, prefix);
  if (layout.k != k) throw Error(prefix + "K must be " + to_string(k) + ", got " + to_string(layout.k));
  return {layout, accuracy_of(attributes, prefix), n};
}

template <OnnxType Real>
class ExpertsOperator {
 public:
  static constexpr const char* kName = "Experts";
  static constexpr Parameter kInputs[] = {{"X", Real},
                                          {"ids", kAnyType},
                                          {"weights", kAnyType},
                                          {"gate", kAnyType},
                                          {"up", kAnyType, kOptional},
                                          {"down", kAnyType},
                                          {"gate_bias", kFloat, kOptional},
                                          {"up_bias", kFloat, kOptional},
                                          {"down_bias", kFloat, kOptional}};
  static constexpr Parameter kOutputs[] = {{"Y", Real}};

  explicit ExpertsOperator(const Attributes& attributes) : isa_(default_isa()) {
    if (const int64_t version = attributes.integer("version"); version != kVersion)
      throw Error("version " + to_string(version) + " is unknown: this release reads " + to_string(kVersion));
    const std::vector<int64_t> widths = attributes.integers("widths");
    if (widths.size() != 3) throw Error("widths must have 3 entries, got " + to_string(widths.size()));
    for (int64_t width : widths) in_range("a width", width, 1, kMaxDimension);
    const ElementType type = Real == kFloat ? ElementType::kFloat32 : ElementType::kFloat16;
    experts_.count = in_range("experts", attributes.integer("experts"), 1, kMaxDimension);
    experts_.gate = experts_.up = matrices_of(attributes, "gate_", widths[0], widths[1], type);
    experts_.down = matrices_of(attributes, "down_", widths[1], widths[2], type);
    experts_.gating = {
        {Nonlinearity(attributes.choice("function", {"silu", "gelu", "gelu_tanh", "relu", "relu2"})),
         attributes.real("alpha", 1)},
        {attributes.real("gate_min", Limits{}.least), attributes.real("gate_max", Limits{}.most)},
        {attributes.real("up_min", Limits{}.least), attributes.real("up_max", Limits{}.most)},
        attributes.real("up_offset", 0)};
    experts_.weights_first = attributes.flag("weights_first");
  }

  void compute(const Call& call) const {
    const Tensor x = call.input(kX), given = call.input(kIds), weights = call.input(kWeights);
    const int64_t k = experts_.gate.layout.k;
    if (x.shape.rank == 0 || x.shape.last() != k) x.refuse("[..., " + to_string(k) + "]");
    const int64_t rows = in_range("the number of rows", x.shape.rows(), 0, kMaxDimension);
    if (given.shape.rank == 0 || given.shape.rows() != rows)
      given.refuse("[..., chosen] with the " + to_string(rows) + " rows of X");
    const int64_t chosen = given.shape.last();
    if (weights.shape.rank == 0 || weights.shape.rows() != rows || weights.shape.last() != chosen)
      weights.refuse("[..., " + to_string(chosen) + "] with the " + to_string(rows) + " rows of X");

    Experts experts = experts_;
    bind(call, experts.gate, kGate, kGateBias);
    bind(call, experts.down, kDown, kDownBias);
    if (call.optional_input(kUp)) {
      bind(call, experts.up, kUp, kUpBias);
    } else if (call.optional_input(kUpBias)) {
      throw Error("up_bias needs up");
    }
    const Indices indices(given, experts.count);
    std::vector<int32_t> ids(rows * chosen);
    for (size_t i = 0; i < ids.size(); ++i) ids[i] = int32_t(indices[i]);

    Shape shape = x.shape;
    shape.dims[shape.rank - 1] = experts.down.n;
    const Results y = call.results(0, shape, x.reals().type);
    run_experts(isa_, experts, {rows, chosen, x.reals(), ids.data(), weights.reals(), y}, call.executor());
  }

  static void infer(const Inference& inference) {
    std::optional<Inferred> y = inference.input(kX);
    const std::vector<int64_t> widths = inference.integers("widths");
    if (!y || widths.size() != 3) return;
    y->dims.back() = {widths[2]};
    inference.declare(0, *y);
  }

 private:
  void bind(const Call& call, Matrices& matrices, Input stack, Input bias) const {
    const Tensor tensor = call.input(stack);
    const Layout& layout = matrices.layout;
    const int64_t tiles = ceil_div(matrices.n, kTileN), all = experts_.count * tiles;
    if (holds_floats(layout)) {
      const Shape wanted{experts_.count, tiles, layout.block_size, kTileN};
      if (tensor.type != Real || tensor.shape != wanted) tensor.refuse(wanted.text() + ", of the type of X");
    } else if (tensor.type != kUint8 || tensor.shape.rank != 1 || tensor.shape[0] % layout.tile_bytes ||
               tensor.shape[0] / layout.tile_bytes != all) {
      tensor.refuse("a vector of " + to_string(all) + " tiles of " + to_string(layout.tile_bytes) + " bytes");
    }
    matrices.tiles = static_cast<const uint8_t*>(tensor.data);
    matrices.bias = static_cast<const float*>(call.optional_reals(bias, {experts_.count, matrices.n}).data);
  }

  Experts experts_;  // without their data
  const Isa& isa_;
};

}  // namespace

Definitions experts_operators() { return for_both_types<ExpertsOperator>(); }

}  // namespace fuser::ort
