// The loops that one task runs around the micro-kernels, from the outside in:
//
//   strip       up to kStripTiles tiles, whose sums stay in cache until they are stored
//   span        a panel's depth of K, or all of it for a stream kernel
//   tiles       one or two, unpacked here, for a panel kernel
//   rows        one register tile
#pragma once

#include "core/parallel.h"
#include "layers/matmul/plan.h"

namespace fuser {

constexpr int64_t kStripFloats = kBlockRows * kStripStride;  // the sums of a block of rows

inline Kernel kernel_for(const Isa& isa, const Layout& layout, Accuracy accuracy, Algorithm algorithm) {
  const bool exact = accuracy == Accuracy::kExact || (layout.codebook.used && !layout.codebook.whole);
  return exact ? isa.kernels.matmul.exact(layout, algorithm)
               : isa.kernels.matmul.integer(layout, accuracy, algorithm);
}

// The room for one row's records. Rows a multiple of 2 KB apart would crowd a block into a few of L2's sets.
inline int64_t record_row_bytes(const Kernel& kernel, int64_t k) {
  const int64_t bytes = ceil_div(k, kernel.group) * kernel.record_bytes;
  return bytes % 2048 ? bytes : bytes + 1024;
}

// The memory that a strip's results will touch. It is prefetched little by little during the arithmetic, as
// its rows lie too far apart for the processor to foresee them.
struct Destination {
  Reals result, residual;  // either may be absent
  int64_t columns, stride;

  void prefetch(Range rows, Range tiles) const;
};

struct Strip {
  const Kernel& kernel;
  const Layout& layout;
  const uint8_t* records;  // of the first row
  int64_t row_bytes;       // of records
  int64_t rows;
  Range groups;    // the part of K
  uint8_t* panel;  // kPanelBytes of scratch memory

  // Sets `sums`, whose rows are kStripStride apart, to the product with the `tiles` tiles at `weight`.
  // A panel that is left with a spare slot repeats its last tile there, and adds that to spare sums.
  void multiply(const uint8_t* weight, int64_t tiles, float* sums, const Destination& destination) const;

 private:
  int64_t offset_of(int64_t group) const;
  int64_t trailer_of(int64_t group) const;
};

}  // namespace fuser
