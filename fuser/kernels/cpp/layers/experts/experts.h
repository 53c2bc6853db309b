// All that follows a router: each row goes through its chosen experts, and their results are added.
#pragma once

#include <vector>

#include "core/parallel.h"
#include "layers/matmul/plan.h"

namespace fuser {

// One matrix for each expert, one after another, each padded to whole tiles.
struct Matrices {
  Layout layout;
  Accuracy accuracy;
  int64_t n;
  const uint8_t* tiles = nullptr;
  const float* bias = nullptr;  // absent, or [experts, n]
};

// The layout of tiles of floats, which has more bits than any code, and no scales.
Layout float_layout(int64_t k, ElementType type);
inline bool holds_floats(const Layout& layout) { return layout.bits > 8; }

struct Experts {
  int64_t count;
  Matrices gate, up, down;  // `up` is absent, or differs from `gate` only in its data
  Gating gating;
  bool weights_first;  // whether a routing weight multiplies an expert's input, and not its result
};

struct Routed {
  int64_t rows, chosen;
  Reals x;             // [rows, gate.layout.k]
  const int32_t* ids;  // [rows, chosen], each below the number of experts
  Reals weights;       // [rows, chosen]
  Results y;           // [rows, down.n]
};

// Reads only the experts that are chosen. A row's results are added in the order of the experts' numbers.
void run_experts(const Isa& isa, const Experts& experts, const Routed& routed, const Executor& executor);

}  // namespace fuser
