// ai.fuser::TiledMatMulNBits multiplies by a tiled weight.
#include "matmul/gemm.h"
#include "ort/definition.h"
#include "ort/tiled_weight.h"

namespace fuser::ort {
namespace {

template <ElementType Real>
class MatMul {
 public:
  static constexpr const char* kName = "TiledMatMulNBits";
  static constexpr Parameter kInputs[] = {{"A", Real}, {"W", kUint8}, {"bias", Real, kOptional}};
  static constexpr Parameter kOutputs[] = {{"Y", Real, kVariadic}};

  explicit MatMul(const Attributes& attributes)
      : weight_(attributes),
        accuracy_(Accuracy(attributes.choice("accuracy", {"exact", "int16", "int8"}))),
        isa_(default_isa()) {
    weight_.expect_outputs(attributes.output_count());
    if (attributes.has("split_k"))
      split_k_ = in_range("split_k", attributes.integer("split_k"), 1, kMaxDimension);
  }

  void compute(const Call& call) const {
    const Tensor a = call.input(0);
    if (a.shape.rank == 0 || a.shape.last() != weight_.layout.k) {
      throw Error("the last axis of A must be K=" + std::to_string(weight_.layout.k) + ", got shape " +
                  a.shape.text());
    }
    const int64_t m = in_range("M", a.shape.rows(), 0, kMaxDimension);
    const uint8_t* weight = weight_.bytes(call.input(1));
    const Reals bias = call.optional_reals(2, {weight_.columns});

    thread_local std::vector<Member> members;
    members.clear();
    Shape shape = a.shape;
    for (int64_t n : weight_.widths) {
      shape.dims[shape.rank - 1] = n;
      members.push_back({n, call.results(members.size(), shape, Real).data});
    }
    const Problem problem{weight_.layout, m, weight_.tiles, accuracy_};
    const Operands operands{a.data, Real == kFloat16, weight, bias.data, bias.half, members.data()};
    gemm(isa_, problem, make_plan(isa_, problem, std::nullopt, split_k_), operands, call.executor());
  }

  static void infer(const Inference& inference) {
    std::optional<Inferred> y = inference.input(0);
    if (!y) return;
    size_t index = 0;
    for (int64_t n : inference.integers("N")) {
      y->dims.back() = {n};
      inference.declare(index++, *y);
    }
  }

 private:
  TiledWeight weight_;
  Accuracy accuracy_;
  std::optional<int64_t> split_k_;
  const Isa& isa_;
};

}  // namespace

Definitions matmul_operators() { return for_both_types<MatMul>(); }

}  // namespace fuser::ort
