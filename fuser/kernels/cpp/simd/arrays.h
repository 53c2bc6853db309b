// Walking arrays of float32 or float16 a vector at a time. Include one instruction set's header first.
#pragma once

namespace fuser {
namespace {

template <class Number>
constexpr Number lesser(Number a, Number b) {
  return a < b ? a : b;
}

template <class Number>
constexpr Number greater(Number a, Number b) {
  return a > b ? a : b;
}

// A number or an element type that a generic lambda can use as a template argument.
template <auto Value>
struct Constant {
  static constexpr auto value = Value;
};

// Calls `action` with Constant<count>, where `count` is from 1 to Most.
template <int Most, class Action>
FUSER_INLINE void with_constant(int64_t count, Action action) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, action);
  }
  action(Constant<Most>{});
}

// Calls `action` with Constant<type>, so that its loops are compiled for each type and never ask for it.
template <class Action>
FUSER_INLINE void with_element_type(ElementType type, Action action) {
  if (type == ElementType::kFloat16) return action(Constant<ElementType::kFloat16>{});
  action(Constant<ElementType::kFloat32>{});
}

#ifndef FUSER_MASKED_MEMORY
__attribute__((noinline)) inline Floats load_some(Reals array, int count) {
  uint8_t padded[kVectorBytes] = {};
  __builtin_memcpy(padded, array.data, bytes_of(array.type, count));
  return array.type == ElementType::kFloat16 ? load_halves(padded) : load<Floats>(padded);
}

__attribute__((noinline)) inline void store_some(Results array, Floats x, int count) {
  uint8_t padded[kVectorBytes];
  array.type == ElementType::kFloat16 ? store_halves(padded, x) : store(padded, x);
  __builtin_memcpy(array.data, padded, bytes_of(array.type, count));
}
#endif

// Reads `count` values from `index` on. The lanes past them are 0, and their memory is not touched.
FUSER_INLINE Floats get(Reals array, int64_t index, int count = kLanes) {
  const uint8_t* at = address_of(array, index);
  if (count != kLanes) return load_some({at, array.type}, count);
  return array.type == ElementType::kFloat16 ? load_halves(at) : load<Floats>(at);
}

FUSER_INLINE void put(Results array, int64_t index, Floats x, int count = kLanes) {
  uint8_t* at = address_of(array, index);
  if (count != kLanes) return store_some({at, array.type}, x, count);
  array.type == ElementType::kFloat16 ? store_halves(at, x) : store(at, x);
}

// Calls step(index, count) for each vector of an array. Only the last count can be below kLanes.
template <class Step>
FUSER_INLINE void for_vectors(int64_t size, Step step) {
  int64_t index = 0;
  for (; index + kLanes <= size; index += kLanes) step(index, kLanes);
  if (index < size) step(index, int(size - index));
}

inline void convert(Reals x, Results y, int64_t size) {
  for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA { put(y, i, get(x, i, n), n); });
}

constexpr int kToL1 = 3, kToL2 = 2;  // __builtin_prefetch's localities

// The address is an integer because it may lie past the end of an array; a prefetch never faults.
template <int Lines, int Locality>
FUSER_INLINE void prefetch(uintptr_t address) {
  FUSER_UNROLL
  for (int line = 0; line < Lines; ++line) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + line * kCacheLine), 0, Locality);
  }
}

}  // namespace
}  // namespace fuser
