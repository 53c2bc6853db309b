// The rows of a convolution's product. Each is read from the input as it is prepared, and is never stored.
#pragma once

#include <array>
#include <cstddef>

#include "core/arrays.h"

namespace fuser {

struct Windows {
  static constexpr size_t kAxes = 3;  // one that the input lacks is 1 long

  struct Axis {
    int64_t length = 1, taps = 1, stride = 1, dilation = 1;
    int64_t before = 0;  // zeros in front of the input
    int64_t count = 1;   // of windows
  };

  std::array<Axis, kAxes> axes;
  int64_t channels;
  bool channels_first;

  // Window number `row` of `input`: the channels of one tap after another. It is put together in `scratch`,
  // which has room for that many floats, unless it lies so in the input.
  Reals read(Reals input, int64_t row, void* scratch) const;
};

}  // namespace fuser
