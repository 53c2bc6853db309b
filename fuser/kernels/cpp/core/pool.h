// Threads for callers that have none of their own. The onnxruntime operators never use them.
#pragma once

#include "core/parallel.h"

namespace fuser {

// Runs tasks on the calling thread and up to `threads - 1` others. While one caller has the pool, the
// others run their tasks themselves.
Executor pool_executor(int64_t threads);

}  // namespace fuser
