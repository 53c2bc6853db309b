// Arrays of float32 or float16, as the kernels take them.
#pragma once

#include <cstdint>

namespace fuser {

constexpr int kCacheLine = 64;

// An array that is read. An optional one that is absent has null data.
struct Reals {
  const void* data;
  bool half;
};

// An array that is written.
struct Results {
  void* data;
  bool half;
};

// Each translation unit gets its own copy of these, compiled for its own instruction set.
namespace {

constexpr int64_t real_bytes(bool half) { return half ? 2 : 4; }

inline Reals floats(const float* data) { return {data, false}; }
inline Results into(float* data) { return {data, false}; }
inline Reals reading(Results array) { return {array.data, array.half}; }

// The array from `index` on. An absent array stays absent.
inline Reals from(Reals array, int64_t index) {
  if (array.data) array.data = static_cast<const uint8_t*>(array.data) + index * real_bytes(array.half);
  return array;
}

inline Results from(Results array, int64_t index) {
  if (array.data) array.data = static_cast<uint8_t*>(array.data) + index * real_bytes(array.half);
  return array;
}

// Asks for `count` values ahead of their use, where the processor would not foresee it.
inline void prefetch_values(Reals array, int64_t count) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(array.data);
  const uintptr_t end = start + count * real_bytes(array.half);
  for (uintptr_t line = start - start % kCacheLine; line < end; line += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
}

}  // namespace
}  // namespace fuser
