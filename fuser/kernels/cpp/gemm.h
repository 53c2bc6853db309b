// The product: activations times a tiled weight, on threads that the caller owns.
#pragma once

#include <cstddef>

#include "plan.h"

namespace fuser {

// Calls task(data, i) once for each i below `count`, in any order and on any threads, and then returns.
struct Executor {
  void (*run)(void* context, void (*task)(void* data, size_t index), void* data, size_t count);
  void* context;
};

// The weight is one or more members side by side, each padded to whole tiles and with a result of its own.
struct Member {
  int64_t n;
  void* result;  // [m, n], of the activations' type
};

struct Operands {
  const void* activations;  // [m, k]
  bool half;
  const uint8_t* weight;
  const void* bias;  // null, or one value for each column of each member, unpadded
  bool half_bias;
  const Member* members;
};

// The caller has checked the operands' sizes against `problem`. Scratch memory belongs to the threads
// and only grows, so in a steady state nothing is allocated.
void gemm(const Isa& isa, const Problem& problem, const Plan& plan, const Operands& operands,
          const Executor& executor);

}  // namespace fuser
