// ai.fuser::Activation gives f(gate) * up, from two tensors or from the halves of one.
#include "ort/definition.h"

namespace fuser::ort {
namespace {

enum Halves { kWhole, kGateFirst, kUpFirst };

template <OnnxType Real>
class ActivationOperator {
 public:
  static constexpr const char* kName = "Activation";
  static constexpr Parameter kInputs[] = {{"X", Real}, {"up", Real, kOptional}};
  static constexpr Parameter kOutputs[] = {{"Y", Real}};

  explicit ActivationOperator(const Attributes& attributes)
      : activation_{
            Nonlinearity(attributes.choice("function", {"silu", "gelu", "gelu_tanh", "relu", "relu2"})),
            attributes.real("alpha", 1)},
        halves_(Halves(attributes.up_to("halves", kUpFirst))),
        kernels_(default_isa().kernels.activation) {}

  void compute(const Call& call) const {
    const Tensor x = call.input(0);
    if (halves_ != kWhole) return compute_halves(call, x);
    const Reals gate = x.reals(), up = call.optional_reals(1, x.shape);
    const Results y = call.results(0, x.shape, gate.type);
    // Tasks take whole runs, so that no two of them write one cache line.
    constexpr int64_t kRun = 256;
    const int64_t count = x.shape.count();
    for_rows(call.executor(), ceil_div(count, kRun), kRun, [&](Range runs) {
      const int64_t at = runs.begin * kRun;
      kernels_.activate(activation_, from(gate, at), from(up, at), from(y, at),
                        std::min(count, runs.end * kRun) - at);
    });
  }

  static void infer(const Inference& inference) {
    std::optional<Inferred> y = inference.input(0);
    if (!y) return;
    Dimension& last = y->dims.back();
    if (inference.integer("halves") != kWhole) last = {last.size < 0 ? -1 : last.size / 2};
    inference.declare(0, *y);
  }

 private:
  void compute_halves(const Call& call, const Tensor& x) const {
    if (call.optional_input(1)) throw Error("there can be no input up when X holds both halves");
    if (x.shape.rank == 0 || x.shape.last() % 2) x.refuse("even in its last axis");
    Shape shape = x.shape;
    const int64_t size = shape.dims[shape.rank - 1] /= 2;
    const Reals gate = from(x.reals(), halves_ == kGateFirst ? 0 : size);
    const Reals up = from(x.reals(), halves_ == kGateFirst ? size : 0);
    const Results y = call.results(0, shape, gate.type);
    for_rows(call.executor(), shape.rows(), size, [&](Range rows) {
      for (int64_t at = rows.begin * size; at < rows.end * size; at += size) {
        kernels_.activate(activation_, from(gate, 2 * at), from(up, 2 * at), from(y, at), size);
      }
    });
  }

  Activation activation_;
  Halves halves_;
  const ActivationKernels& kernels_;
};

}  // namespace

Definitions activation_operators() { return for_both_types<ActivationOperator>(); }

}  // namespace fuser::ort
