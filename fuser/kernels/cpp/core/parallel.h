// Running tasks on threads that the caller owns, and the working memory of those threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

#include "core/arrays.h"

namespace fuser {

// Calls task(data, i) once for each i below `count`, in any order and on any threads, and then returns.
struct Executor {
  void (*run)(void* context, void (*task)(void* data, size_t index), void* data, size_t count);
  void* context;
};

// For work inside a task.
inline constexpr Executor kThisThread{[](void*, void (*task)(void*, size_t), void* data, size_t count) {
                                        for (size_t index = 0; index < count; ++index) task(data, index);
                                      },
                                      nullptr};

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }

  // One of `parts` pieces, whose sizes differ by at most 1.
  Range piece(int64_t index, int64_t parts) const {
    return {begin + size() * index / parts, begin + size() * (index + 1) / parts};
  }

  // The part of this range that lies inside `other`.
  Range within(Range other) const {
    return {std::clamp(begin, other.begin, other.end), std::clamp(end, other.begin, other.end)};
  }
};

// Exceptions must not cross the executor, and a task can only fail to get its scratch memory.
template <class Task>
void for_each(const Executor& executor, int64_t count, Task task) {
  if (count == 0) return;
  if (count == 1) return task(0);
  struct Shared {
    Task& task;
    std::atomic<bool> starved{false};
  } shared{task};
  const auto call = [](void* data, size_t index) {
    Shared& state = *static_cast<Shared*>(data);
    try {
      state.task(int64_t(index));
    } catch (const std::bad_alloc&) {
      state.starved = true;
    }
  };
  executor.run(executor.context, call, &shared, size_t(count));
  if (shared.starved) throw std::bad_alloc();
}

// Light work on fewer values than this does not pay for handing it to another thread.
constexpr int64_t kValuesPerTask = 32 * 1024;

// Shares out `rows` rows of `width` values each, and calls `task` with each range of rows.
template <class Task>
void for_rows(const Executor& executor, int64_t rows, int64_t width, Task task) {
  constexpr int64_t kMostTasks = 256;
  if (rows == 0 || width == 0) return;
  const int64_t tasks = std::clamp<int64_t>(rows * width / kValuesPerTask, 1, std::min(rows, kMostTasks));
  for_each(executor, tasks, [&](int64_t index) { task(Range{0, rows}.piece(index, tasks)); });
}

// Threads for callers that have none of their own. The onnxruntime operators never use them.
//
// Runs tasks on the calling thread and up to `threads - 1` others. While one caller has the pool, the
// others run their tasks themselves.
Executor pool_executor(int64_t threads);

// Working memory that belongs to a thread and only grows, so that a steady state allocates nothing.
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
