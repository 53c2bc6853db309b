// Runs a recurrence on a caller's threads.
#pragma once

#include "core/isa.h"
#include "core/parallel.h"

namespace fuser {

// The sizes must have been checked. The results do not depend on the threads.
void recur(const KernelSet& kernels, const Recurrence& recurrence, const Executor& executor);

}  // namespace fuser
