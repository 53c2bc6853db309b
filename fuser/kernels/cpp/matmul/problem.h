// Checked descriptions of a weight and of a product.
#pragma once

#include "core/checks.h"
#include "matmul/kernel.h"

namespace fuser {

constexpr int64_t kLayoutVersion = 1, kCodebookVersion = 2;
// As with 8-bit codes, a sum of levels times ordinary activations then cannot overflow before it is scaled.
constexpr int kLargestLevel = 256;
constexpr int64_t kMaxBlockSize = 1 << 20;

struct Problem {
  Layout layout;
  int64_t m;
  int64_t tiles;
  Accuracy accuracy;
};

Layout make_layout(int64_t k, int64_t bits, int64_t block_size, ZeroPoint zero_point, ScaleType scale_type);

// The same layout, with its codes as indices into kCodebookLevels `levels`.
Layout with_codebook(Layout layout, const float* levels);

void check_weight_size(const Layout& layout, int64_t tiles, int64_t bytes);

}  // namespace fuser
