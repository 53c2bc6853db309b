// What the cases share. Every buffer is exactly as large as it must be, so that AddressSanitizer sees any
// overrun.
#pragma once

#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "core/arrays.h"
#include "core/isa.h"
#include "core/parallel.h"

using Bytes = std::vector<uint8_t>;

constexpr fuser::ElementType kSingle = fuser::ElementType::kFloat32, kHalf = fuser::ElementType::kFloat16;

inline std::mt19937 random_bits;

inline double uniform(double low, double high) { return low + (high - low) * (random_bits() / 0x1p32); }

inline int64_t pick(std::initializer_list<int64_t> options) {
  return options.begin()[random_bits() % options.size()];
}

namespace {

inline fuser::ElementType half_if(bool condition) { return condition ? kHalf : kSingle; }

inline void store_scalar(fuser::Results array, int64_t index, float value) {
  uint8_t* at = fuser::address_of(array, index);
  array.type == kHalf ? fuser::store(at, fuser::to_half(value)) : fuser::store(at, value);
}

// Floats or halves, which start as random numbers from -range to range.
struct Array {
  Bytes bytes;
  fuser::ElementType type;

  Array(int64_t size, fuser::ElementType element, double range = 1)
      : bytes(fuser::bytes_of(element, size)), type(element) {
    for (int64_t i = 0; i < size; ++i) set(i, uniform(-range, range));
  }

  double operator[](int64_t index) const { return fuser::load_scalar(reals(), index); }
  void set(int64_t index, double value) { store_scalar(results(), index, float(value)); }
  fuser::Reals reals() const { return {bytes.data(), type}; }
  fuser::Results results() { return {bytes.data(), type}; }

  std::vector<double> values() const {
    std::vector<double> all(bytes.size() / fuser::bytes_of(type, 1));
    for (size_t i = 0; i < all.size(); ++i) all[i] = (*this)[i];
    return all;
  }
};

}  // namespace

// Counts a failure unless the relative L2 error is below `tolerance`, plus one rounding if `type` is a half.
void judge(const fuser::Isa& isa, const std::string& what, const std::vector<double>& actual,
           const std::vector<double>& expected, double tolerance, fuser::ElementType type);

void check_products(const fuser::Isa& isa);
void check_stacks(const fuser::Isa& isa);
void check_experts(const fuser::Isa& isa);
void check_rowwise(const fuser::Isa& isa);
void check_attention(const fuser::Isa& isa);
void check_integer_attention(const fuser::Isa& isa);
void check_recurrences(const fuser::Isa& isa);
void check_convolutions(const fuser::Isa& isa);
