// Checked descriptions of a weight and of a product.
#pragma once

#include "core/checks.h"
#include "matmul/kernel.h"

namespace fuser {

constexpr int64_t kLayoutVersion = 1;
constexpr int64_t kMaxBlockSize = 1 << 20;

struct Problem {
  Layout layout;
  int64_t m;
  int64_t tiles;
  Accuracy accuracy;
};

Layout make_layout(int64_t k, int64_t bits, int64_t block_size, ZeroPoint zero_point, ScaleType scale_type);

void check_weight_size(const Layout& layout, int64_t tiles, int64_t bytes);

}  // namespace fuser
