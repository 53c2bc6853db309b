#include "matmul/epilogue.h"

namespace fuser {
namespace {

void finish(const KernelSet& kernels, const Operands& operands, float* sums, float* up, int64_t count,
            Reals bias, Reals residual, Results result) {
  const auto store = kernels.product.store;
  if (!operands.gated && operands.activation.function == Nonlinearity::kNone)
    return store(sums, count, bias, residual, result);
  if (bias.data) {
    store(sums, count, bias, {}, into(sums));
    if (operands.gated) store(up, count, from(bias, operands.members->n), {}, into(up));
  }
  kernels.layer.activate(operands.activation, floats(sums), floats(operands.gated ? up : nullptr),
                         residual.data ? into(sums) : result, count);
  if (residual.data) store(sums, count, {}, residual, result);
}

}  // namespace

void write_results(const KernelSet& kernels, const Operands& operands, int64_t row, Range tiles, float* sums,
                   float* up) {
  const Range columns{tiles.begin * kTileN, tiles.end * kTileN};
  int64_t start = 0, unpadded_start = 0;
  for (const Member* member = operands.members; start < columns.end; ++member) {
    const Range shared = Range{start, start + member->n}.within(columns);
    if (shared.size() > 0) {
      const int64_t column = shared.begin - start, at = row * member->n + column,
                    skipped = shared.begin - columns.begin;
      finish(kernels, operands, sums + skipped, up + skipped, shared.size(),
             from(operands.bias, unpadded_start + column), from(operands.residual, at),
             from(member->result, at));
    }
    start += round_up(member->n, kTileN);
    unpadded_start += member->n;
  }
}

}  // namespace fuser
