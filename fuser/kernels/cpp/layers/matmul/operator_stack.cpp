// ai.fuser::TiledStackMatMul is MatMul(A, Gather(stack, indices)), for a stack of tiled matrices.
#include "layers/matmul/operator.h"

namespace fuser::ort {
namespace {

using std::to_string;

enum Input { kA, kWeight, kIndices };

// The size of one of the first `rank` axes, counted back from the last of them, which is 1.
int64_t size_back(const Shape& shape, size_t rank, size_t back) {
  return back <= rank ? shape[rank - back] : 1;
}

// The batch axes of A and the axes of the indices, broadcast against each other.
Shape batch_of(const Tensor& a, const Tensor& indices) {
  Shape batch;
  batch.rank = std::max(a.shape.rank - 2, indices.shape.rank);
  if (batch.rank + 2 > Shape::kMaxRank) indices.refuse("of a lower rank");
  for (size_t back = 1; back <= batch.rank; ++back) {
    const int64_t ours = size_back(a.shape, a.shape.rank - 2, back);
    const int64_t theirs = size_back(indices.shape, indices.shape.rank, back);
    if (ours != theirs && ours != 1 && theirs != 1)
      indices.refuse("able to broadcast with the batch axes of A " + a.shape.text());
    batch.dims[batch.rank - back] = broadcast_size(ours, theirs);
  }
  return batch;
}

// Which element of a tensor of the first `rank` axes of `shape` is broadcast to `place` of `batch`.
int64_t origin(int64_t place, const Shape& batch, const Shape& shape, size_t rank) {
  int64_t found = 0, stride = 1;
  for (size_t back = 1; back <= rank; ++back) {
    const int64_t size = shape[rank - back], full = batch[batch.rank - back];
    if (size != 1) found += place % full * stride;
    place /= full;
    stride *= size;
  }
  return found;
}

Dimension broadcast(const Dimension& a, const Dimension& b) {
  if (a.size == 1 || (b.size >= 0 && b.size != 1)) return b;
  return b.size == 1 || a.size >= 0 || a.name == b.name ? a : Dimension{};
}

template <OnnxType Real>
class StackMatMul {
 public:
  static constexpr const char* kName = "TiledStackMatMul";
  static constexpr Parameter kInputs[] = {{"A", Real}, {"W", kUint8}, {"indices", kAnyType}};
  static constexpr Parameter kOutputs[] = {{"Y", Real, kVariadic}};

  explicit StackMatMul(const Attributes& attributes)
      : weight_(attributes),
        matrices_(in_range("matrices", attributes.integer("matrices"), 1, kMaxDimension)),
        accuracy_(accuracy_of(attributes)),
        isa_(default_isa()) {
    weight_.expect_outputs(attributes.output_count());
    if (weight_.widths.size() != 1 || weight_.columns % matrices_)
      throw Error("N must have one entry, a multiple of matrices=" + to_string(matrices_));
  }

  void compute(const Call& call) const {
    const Tensor a = call.input(kA), given = call.input(kIndices);
    if (a.shape.rank < 2 || a.shape.last() != weight_.layout.k)
      a.refuse("[..., M, " + to_string(weight_.layout.k) + "]");
    const uint8_t* weight = weight_.bytes(call.input(kWeight));
    const Indices indices(given, matrices_);
    const int64_t m = in_range("M", a.shape[a.shape.rank - 2], 0, kMaxDimension);
    const int64_t n = weight_.columns / matrices_;
    const Shape batch = batch_of(a, given);
    Shape shape = batch;
    shape.dims[shape.rank++] = m;
    shape.dims[shape.rank++] = n;
    const Results y = call.results(0, shape, a.reals().type);
    if (shape.count() == 0) return;

    std::vector<Pick> picks(batch.count());
    for (int64_t place = 0; place < int64_t(picks.size()); ++place) {
      picks[place] = {indices[origin(place, batch, given.shape, given.shape.rank)],
                      origin(place, batch, a.shape, a.shape.rank - 2), place};
    }
    stack_gemm(isa_, {weight_.layout, accuracy_, m, n, weight, a.reals(), y}, picks, call.executor());
  }

  static void infer(const Inference& inference) {
    std::optional<Inferred> y = inference.input(kA);
    const std::optional<Inferred> indices = inference.input(kIndices);
    const std::vector<int64_t> widths = inference.integers("N");
    const int64_t matrices = inference.integer("matrices");
    if (!y || !indices || y->dims.size() < 2 || widths.size() != 1 || matrices == 0) return;
    std::vector<Dimension>& dims = y->dims;
    const size_t rank = indices->dims.size();
    if (dims.size() < rank + 2) dims.insert(dims.begin(), rank + 2 - dims.size(), Dimension{1});
    for (size_t axis = 0; axis < rank; ++axis) {
      Dimension& own = dims[dims.size() - 2 - rank + axis];
      own = broadcast(own, indices->dims[axis]);
    }
    dims.back() = {widths[0] / matrices};
    inference.declare(0, *y);
  }

 private:
  TiledWeight weight_;
  int64_t matrices_;
  Accuracy accuracy_;
  const Isa& isa_;
};

}  // namespace

Definitions stack_operators() { return for_both_types<StackMatMul>(); }

}  // namespace fuser::ort
