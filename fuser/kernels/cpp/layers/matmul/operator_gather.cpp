// ai.fuser::TiledGather reads embedding rows out of a tiled weight.
#include <cstring>

#include "layers/matmul/operator.h"

namespace fuser::ort {
namespace {

using std::to_string;

class Gather {
 public:
  static constexpr const char* kName = "TiledGather";
  static constexpr Parameter kInputs[] = {{"W", kUint8}, {"indices", kAnyType}};
  // The one output is variadic, as onnxruntime guesses the type of any other kind from the inputs.
  static constexpr Parameter kOutputs[] = {{"Y", kAnyType, kVariadic}};

  explicit Gather(const Attributes& attributes)
      : weight_(attributes),
        kernels_(default_isa().kernels.matmul),
        zero_outside_(attributes.flag("zero_outside")) {
    weight_.expect_outputs(attributes.output_count());
    if (weight_.widths.size() != 1)
      throw Error("N must have one entry, got " + to_string(weight_.widths.size()));
    const int64_t type = attributes.integer("output_type");
    if (type != kFloat && type != kFloat16) {
      throw Error("output_type must be 1 (float32) or 10 (float16), got " + to_string(type));
    }
    type_ = OnnxType(type);
  }

  void compute(const Call& call) const {
    const uint8_t* weight = weight_.bytes(call.input(0));
    const Tensor given = call.input(1);
    const Indices indices(given, weight_.columns, !zero_outside_);
    const int64_t k = weight_.layout.k, count = given.shape.count();
    Shape shape = given.shape;
    shape.dims[shape.rank++] = k;
    const Tensor result = describe(call.output(0, shape), "Y");
    if (result.type != type_) throw Error("the output is declared with a type other than output_type");

    const Results y = result.array();
    for_rows(call.executor(), count, k, [&](Range some) {
      for (int64_t i = some.begin; i < some.end; ++i) {
        const Results row = from(y, i * k);
        if (indices.names_one(i)) {
          kernels_.gather(weight_.layout, weight, indices[i], row);
        } else {
          std::memset(row.data, 0, bytes_of(row.type, k));
        }
      }
    });
  }

  static void infer(const Inference& inference) {
    const int64_t k = inference.integer("K"), type = inference.integer("output_type");
    std::optional<Inferred> y = inference.input(1);
    if (!y || k == 0 || (type != kFloat && type != kFloat16)) return;
    y->type = OnnxType(type);
    y->dims.push_back({k});
    inference.declare(0, *y);
  }

 private:
  TiledWeight weight_;
  const MatmulKernels& kernels_;
  bool zero_outside_;
  OnnxType type_;
};

}  // namespace

Definitions gather_operators() { return {definition<Gather>()}; }

}  // namespace fuser::ort
