// RMS norm and layer norm, a row at a time.
#pragma once

#include "core/arrays.h"

namespace fuser {

// y = c / max(sqrt(mean(c * c) + epsilon) + offset, floor) * gain + bias, where c is x less its mean if
// `centred`, and x itself otherwise.
struct Norm {
  bool centred;
  float epsilon, offset, floor;
  Reals gain, bias;  // either may be absent
};

struct NormKernels {
  // With a residual, the row that is normalized is x + residual, as it is stored in `sum`. That may be `y`.
  void (*normalize)(const Norm& norm, Reals x, Reals residual, Results sum, Results y, int64_t size);
};

}  // namespace fuser
