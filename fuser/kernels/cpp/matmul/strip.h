// The loops that one task runs around the micro-kernels, from the outside in:
//
//   strip       up to kStripTiles tiles, whose sums stay in cache until they are stored
//   span        a panel's depth of K, or all of it for a stream kernel
//   tile        unpacked here, for a panel kernel
//   rows        one register tile
#pragma once

#include "core/parallel.h"
#include "matmul/kernel.h"

namespace fuser {

struct Strip {
  const Kernel& kernel;
  const Layout& layout;
  const uint8_t* records;  // of the first row
  int64_t row_bytes;       // of records
  int64_t rows;
  Range groups;    // the part of K
  uint8_t* panel;  // kPanelBytes of scratch memory

  // Sets `sums`, whose rows are kStripStride apart, to the product with the `tiles` tiles at `weight`.
  void multiply(const uint8_t* weight, int64_t tiles, float* sums) const;

 private:
  void multiply_span(Span span, int64_t packed_bytes, int64_t first_group, float* sums) const;
  int64_t offset_of(int64_t group) const;
  int64_t trailer_of(int64_t group) const;
};

}  // namespace fuser
