// A checked description of a product, and the choice of its algorithm, its split-K and its number of tasks.
#pragma once

#include <optional>

#include "core/checks.h"
#include "core/isa.h"

namespace fuser {

constexpr int64_t kLayoutVersion = 1, kCodebookVersion = 2, kSplitVersion = 3;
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

Layout with_code_norm(Layout layout, int64_t norm);

void check_weight_size(const Layout& layout, int64_t tiles, int64_t bytes);

// The rows that a task takes at once. A panel's depth of their activations stays in L2, and a panel is
// unpacked once per block. It is a multiple of every register tile.
constexpr int64_t kBlockRows = 144;

// What `onnx-fuser tune` measures. These are the shipped defaults.
struct Tuning {
  int64_t panel_rows[3] = {24, 12, 16};  // by Accuracy: the fewest rows that go to the panel kernel
  int64_t split_depth = 256;             // the least of K that a part is given when K is split unasked
};

Tuning tuning_of(const Isa& isa);
void set_tuning(const Isa& isa, const Tuning& tuning);

struct Plan {
  Algorithm algorithm;
  int64_t split_k;  // the parts of K that are summed separately, and then added in order
  int64_t tasks;    // how many the work is worth
};

// What is asked for is kept, but K has no more parts than groups of 32. The plan depends on the
// machine and not on the threads in use, so neither does the result.
Plan make_plan(const Isa& isa, const Problem& problem, std::optional<Algorithm> algorithm,
               std::optional<int64_t> split_k);

}  // namespace fuser
