// Element types, and arrays as the kernels take them: a view of memory that knows what it holds.
//
// Sizes in bytes come from `bytes_of` alone, and values go in and out through the functions here and in
// simd/arrays.h. A loop that is to know its type when it is compiled takes it as a template argument.
#pragma once

#include <cstdint>

namespace fuser {

constexpr int kCacheLine = 64;

// Only the attention reads and writes kInt8, in its cache. Elsewhere an array is one of the floats.
enum class ElementType : uint8_t { kFloat32, kFloat16, kInt8 };

// An optional array that is absent has null data.
template <class Memory>
struct View {
  Memory* data;
  ElementType type;
};

using Reals = View<const void>;  // an array that is read
using Results = View<void>;      // one that is written

// Each translation unit gets its own copy of these, compiled for its own instruction set.
namespace {

// The memory that `count` elements take.
constexpr int64_t bytes_of(ElementType type, int64_t count) { return count * (4 >> int(type)); }

inline Reals floats(const float* data) { return {data, ElementType::kFloat32}; }
inline Results into(float* data) { return {data, ElementType::kFloat32}; }
inline Reals reading(Results array) { return {array.data, array.type}; }

inline const uint8_t* address_of(Reals array, int64_t index) {
  return static_cast<const uint8_t*>(array.data) + bytes_of(array.type, index);
}

inline uint8_t* address_of(Results array, int64_t index) {
  return static_cast<uint8_t*>(array.data) + bytes_of(array.type, index);
}

// The array from `index` on. An absent array stays absent.
template <class Memory>
inline View<Memory> from(View<Memory> array, int64_t index) {
  if (array.data) array.data = address_of(array, index);
  return array;
}

// Asks for `count` values ahead of their use, where the processor would not foresee it.
inline void prefetch_values(Reals array, int64_t count) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(array.data);
  const uintptr_t end = start + bytes_of(array.type, count);
  for (uintptr_t line = start - start % kCacheLine; line < end; line += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
}

template <class T>
inline T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
inline void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

inline float from_half(uint16_t half) {
  const uint32_t sign = uint32_t(half & 0x8000) << 16, rest = half & 0x7FFF;
  if (rest < 0x0400) return sign ? -(float(rest) * 0x1p-24f) : float(rest) * 0x1p-24f;
  const uint32_t rebias = rest >= 0x7C00 ? 255 - 31 : 127 - 15;
  const uint32_t bits = sign | ((rest << 13) + (rebias << 23));
  return load<float>(&bits);
}

// Rounds to nearest, ties to even.
inline uint16_t to_half(float value) {
  const uint32_t bits = load<uint32_t>(&value), sign = bits >> 16 & 0x8000, rest = bits & 0x7FFFFFFF;
  if (rest > 0x7F800000) return uint16_t(sign | 0x7E00);
  if (rest >= 0x47800000) return uint16_t(sign | 0x7C00);
  if (rest < 0x38800000) {
    // Beside 0.5 a float's last place is 2^-24, that of a subnormal half: the addition rounds.
    const float aligned = load<float>(&rest) + 0.5f;
    return uint16_t(sign | (load<uint32_t>(&aligned) - 0x3F000000));
  }
  return uint16_t(sign | (rest - ((127 - 15) << 23) + 0xFFF + (rest >> 13 & 1)) >> 13);
}

inline float load_scalar(Reals array, int64_t index) {
  const uint8_t* at = address_of(array, index);
  return array.type == ElementType::kFloat16 ? from_half(load<uint16_t>(at)) : load<float>(at);
}

}  // namespace
}  // namespace fuser
