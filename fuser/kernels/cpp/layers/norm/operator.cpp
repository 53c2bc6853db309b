// ai.fuser::Norm is an RMS norm or a layer norm over the last axis, with the residual addition before it.
#include "ort/definition.h"

namespace fuser::ort {
namespace {

template <OnnxType Real>
class NormOperator {
 public:
  static constexpr const char* kName = "Norm";
  static constexpr Parameter kInputs[] = {
      {"X", Real}, {"gain", kFloat, kOptional}, {"bias", kFloat, kOptional}, {"residual", Real, kOptional}};
  static constexpr Parameter kOutputs[] = {{"Y", Real}, {"sum", Real, kOptional}};

  explicit NormOperator(const Attributes& attributes)
      : norm_{attributes.flag("centred"),
              attributes.real("epsilon", 0),
              attributes.real("offset", 0),
              attributes.real("floor", 0),
              {},
              {}},
        kernels_(default_isa().kernels) {}

  void compute(const Call& call) const {
    const Tensor input = call.input(0);
    if (input.shape.rank == 0) input.refuse("of one axis or more");
    const int64_t size = input.shape.last();
    Norm norm = norm_;
    norm.gain = call.optional_reals(1, {size});
    norm.bias = call.optional_reals(2, {size});
    const Reals x = input.reals(), residual = call.optional_reals(3, input.shape);
    const Results y = call.results(0, input.shape, x.type);
    const Value* wanted = call.optional_output(1, input.shape);
    const Results sum = wanted ? Results{data_of(wanted), y.type} : y;

    for_rows(call.executor(), input.shape.rows(), size, [&](Range rows) {
      for (int64_t at = rows.begin * size; at < rows.end * size; at += size) {
        if (wanted && !residual.data) kernels_.convert(from(x, at), from(sum, at), size);
        kernels_.norm.normalize(norm, from(x, at), from(residual, at), from(sum, at), from(y, at), size);
      }
    });
  }

  static void infer(const Inference& inference) {
    if (const auto x = inference.input(0)) {
      inference.declare(0, *x);
      inference.declare(1, *x);
    }
  }

 private:
  Norm norm_;
  const KernelSet& kernels_;
};

}  // namespace

Definitions norm_operators() { return for_both_types<NormOperator>(); }

}  // namespace fuser::ort
