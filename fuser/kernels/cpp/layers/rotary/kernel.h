// Rotary position embedding, a row at a time.
#pragma once

#include "core/arrays.h"

namespace fuser {

struct Rotary {
  int64_t width;     // the features that turn, an even number; those after them pass through
  bool interleaved;  // pairs are (2i, 2i + 1), and otherwise (i, i + width / 2)
  bool per_feature;  // the tables have an entry for each feature, and otherwise one for each pair
};

struct RotaryKernels {
  void (*rotate)(const Rotary& rotary, Reals x, Reals cos, Reals sin, Results y, int64_t size);
};

}  // namespace fuser
