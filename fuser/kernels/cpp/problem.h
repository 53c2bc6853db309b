// Checked descriptions of a weight and of a product. Whatever is wrong is thrown as an Error.
#pragma once

#include <stdexcept>
#include <string>

#include "kernel.h"

namespace fuser {

constexpr int64_t kLayoutVersion = 1;
constexpr int64_t kMaxDimension = INT32_MAX;
constexpr int64_t kMaxBlockSize = 1 << 20;

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Problem {
  Layout layout;
  int64_t m;
  int64_t tiles;
  Accuracy accuracy;
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Gives `value` back if it is from `least` to `most`.
int64_t in_range(const char* name, int64_t value, int64_t least, int64_t most);

Layout make_layout(int64_t k, int64_t bits, int64_t block_size, ZeroPoint zero_point, bool half_scales);

void check_weight_size(const Layout& layout, int64_t tiles, int64_t bytes);

}  // namespace fuser
