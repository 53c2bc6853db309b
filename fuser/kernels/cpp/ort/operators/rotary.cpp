// ai.fuser::Rotary turns pairs of features by the angles whose cosines and sines it is given.
#include "ort/broadcast.h"
#include "ort/definition.h"

namespace fuser::ort {
namespace {

template <ElementType Real>
class RotaryOperator {
 public:
  static constexpr const char* kName = "Rotary";
  static constexpr Parameter kInputs[] = {{"X", Real}, {"cos", kAnyType}, {"sin", kAnyType}};
  static constexpr Parameter kOutputs[] = {{"Y", Real}};

  explicit RotaryOperator(const Attributes& attributes)
      : rotary_{even_width("width", in_range("width", attributes.integer("width"), 2, kMaxDimension)),
                attributes.flag("interleaved"), false},
        rotate_(default_isa().kernels.layer.rotate) {}

  void compute(const Call& call) const {
    const Tensor input = call.input(0), cosines = call.input(1), sines = call.input(2);
    const Shape& shape = input.shape;
    if (shape.rank == 0) input.refuse("of one axis or more");
    const int64_t size = shape.last();
    const Rotary rotary = with_tables(rotary_, cosines, sines, size);
    const Shape strides = broadcast_strides(cosines, shape);
    const Reals x = input.reals(), cos = cosines.reals(), sin = sines.reals();
    const Results y = call.results(0, shape, Real);

    for_rows(call.executor(), shape.rows(), size, [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        int64_t entry = 0, rest = row;
        for (size_t axis = strides.rank; axis-- > 0; rest /= shape[axis])
          entry += rest % shape[axis] * strides[axis];
        rotate_(rotary, from(x, row * size), from(cos, entry), from(sin, entry), from(y, row * size), size);
      }
    });
  }

  static void infer(const Inference& inference) {
    if (const auto x = inference.input(0)) inference.declare(0, *x);
  }

 private:
  Rotary rotary_;
  RotateRow rotate_;
};

}  // namespace

Definitions rotary_operators() { return for_both_types<RotaryOperator>(); }

}  // namespace fuser::ort
