// Hands finished sums to the members that they belong to.
#pragma once

#include "matmul/gemm.h"
#include "matmul/strip.h"

namespace fuser {

// Where some columns start: among those of the tiles at hand, and among all the members' unpadded ones.
struct FirstColumn {
  int64_t in_tiles, unpadded;
};

// Calls action(member, columns, first) for each member that has a part in `tiles`, with its own columns.
template <class Action>
void for_members(const Operands& operands, Range tiles, Action action) {
  const Range columns{tiles.begin * kTileN, tiles.end * kTileN};
  int64_t start = 0, unpadded = 0;
  for (const Member* member = operands.members; start < columns.end; ++member) {
    const Range own = Range{columns.begin - start, columns.end - start}.within({0, member->n});
    if (own.size() > 0)
      action(*member, own, FirstColumn{start + own.begin - columns.begin, unpadded + own.begin});
    start += round_up(member->n, kTileN);
    unpadded += member->n;
  }
}

// Writes the results of some rows and tiles. A gated product has the up member's sums for the same tiles in
// `up`.
inline void write_results(const ProductKernels& kernels, const Operands& operands, Range rows, Range tiles,
                          const float* sums, const float* up, int64_t stride) {
  for_members(operands, tiles, [&](const Member& member, Range columns, FirstColumn first) {
    const int64_t at = rows.begin * member.n + columns.begin;
    const Reals bias = from(operands.bias, first.unpadded);
    kernels.finish({rows.size(), columns.size(), sums + first.in_tiles,
                    operands.gated ? up + first.in_tiles : nullptr, stride, bias,
                    operands.gated ? from(bias, member.n) : Reals{}, operands.activation,
                    from(operands.residual, at), from(member.result, at), member.n});
  });
}

// Where write_results will put the first member's part of some rows and tiles.
inline Destination destination_of(const Operands& operands, Range rows, Range tiles) {
  Destination found{};
  for_members(operands, tiles, [&](const Member& member, Range columns, FirstColumn) {
    if (found.result.data) return;
    const int64_t at = rows.begin * member.n + columns.begin;
    found = {reading(from(member.result, at)), from(operands.residual, at), columns.size(), member.n};
  });
  return found;
}

}  // namespace fuser
