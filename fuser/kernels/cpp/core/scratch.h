// Working memory that belongs to a thread and only grows, so that a steady state allocates nothing.
#pragma once

#include <memory>

#include "core/reals.h"

namespace fuser {

class Scratch {
 public:
  // Room for `count` values, starting on a cache line. What an earlier call gave is no longer valid.
  template <class Value = uint8_t>
  Value* reserve(int64_t count) {
    const int64_t bytes = count * int64_t(sizeof(Value));
    if (bytes > capacity_) {
      capacity_ = -1;
      memory_.reset();
      memory_.reset(new uint8_t[bytes + kCacheLine - 1]);
      capacity_ = bytes;
    }
    return reinterpret_cast<Value*>(memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % kCacheLine);
  }

 private:
  std::unique_ptr<uint8_t[]> memory_;
  int64_t capacity_ = -1;
};

// The first is for what the tasks of one call share, and the second for what one task uses alone.
inline thread_local Scratch call_scratch, task_scratch;

}  // namespace fuser
