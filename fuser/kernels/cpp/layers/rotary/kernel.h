// Rotary position embedding, a row at a time.
#pragma once

#include "core/arrays.h"

namespace fuser {

// A pair is two neighbours (2i, 2i + 1), or else (i, i + width / 2).
struct Rotary {
  int64_t width;  // the features that turn, an even number; the others pass through
  bool at_end;    // they are the last of a row, and otherwise the first
  bool reads_neighbours, writes_neighbours;  // the tables are laid out as the result is
  bool per_feature;  // the tables have an entry for each feature, and otherwise one for each pair
};

struct RotaryKernels {
  void (*rotate)(const Rotary& rotary, Reals x, Reals cos, Reals sin, Results y, int64_t size);
};

}  // namespace fuser
