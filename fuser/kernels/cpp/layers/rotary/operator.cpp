// ai.fuser::Rotary turns pairs of features by the angles whose cosines and sines it is given.
#include "layers/rotary/operator.h"

namespace fuser::ort {
namespace {

template <OnnxType Real>
class RotaryOperator {
 public:
  static constexpr const char* kName = "Rotary";
  static constexpr Parameter kInputs[] = {{"X", Real}, {"cos", kAnyType}, {"sin", kAnyType}};
  static constexpr Parameter kOutputs[] = {{"Y", Real}};

  explicit RotaryOperator(const Attributes& attributes)
      : rotary_(rotary_of(attributes, "width")),
        broadcast_(attributes.flag("broadcast")),
        kernels_(default_isa().kernels.rotary) {
    if (attributes.integer("width") == 0) throw Error("width must not be 0");
  }

  void compute(const Call& call) const {
    const Tensor input = call.input(0), cosines = call.input(1), sines = call.input(2);
    Shape shape = input.shape;
    if (shape.rank == 0) input.refuse("of one axis or more");
    const int64_t size = shape.last();
    const Pairing rotary = with_tables(rotary_, cosines, sines, size);
    for (size_t back = 2; broadcast_ && back <= std::min(shape.rank, cosines.shape.rank); ++back) {
      int64_t& length = shape.dims[shape.rank - back];
      for (const Tensor* table : {&cosines, &sines})
        length = broadcast_size(length, table->shape[table->shape.rank - back]);
    }
    const Shape x_strides = broadcast_strides(input, shape), cos_strides = broadcast_strides(cosines, shape),
                sin_strides = broadcast_strides(sines, shape);
    const Reals x = input.reals(), cos = cosines.reals(), sin = sines.reals();
    const Results y = call.results(0, shape, x.type);

    for_rows(call.executor(), shape.rows(), size, [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        int64_t in_x = 0, in_cos = 0, in_sin = 0, rest = row;
        for (size_t axis = x_strides.rank; axis-- > 0; rest /= shape[axis]) {
          const int64_t index = rest % shape[axis];
          in_x += index * x_strides[axis];
          in_cos += index * cos_strides[axis];
          in_sin += index * sin_strides[axis];
        }
        rotary.turn(kernels_, from(x, in_x), from(cos, in_cos), from(sin, in_sin), from(y, row * size), size);
      }
    });
  }

  static void infer(const Inference& inference) {
    std::optional<Inferred> y = inference.input(0);
    if (!y) return;
    if (inference.integer("broadcast")) std::fill(y->dims.begin(), y->dims.end() - 1, Dimension{});
    inference.declare(0, *y);
  }

 private:
  Pairing rotary_;
  bool broadcast_;
  const RotaryKernels& kernels_;
};

}  // namespace

Definitions rotary_operators() { return for_both_types<RotaryOperator>(); }

}  // namespace fuser::ort
