// What the cases share. Every buffer is exactly as large as it must be, so that AddressSanitizer sees any
// overrun.
#pragma once

#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "core/half.h"
#include "core/isa.h"
#include "core/pool.h"

using Bytes = std::vector<uint8_t>;

inline std::mt19937 random_bits;

inline double uniform(double low, double high) { return low + (high - low) * (random_bits() / 0x1p32); }

inline int64_t pick(std::initializer_list<int64_t> options) {
  return options.begin()[random_bits() % options.size()];
}

namespace {

// Floats or halves, which start as random numbers from -range to range.
struct Array {
  Bytes bytes;
  bool half;

  Array(int64_t size, bool is_half, double range = 1)
      : bytes(size * fuser::real_bytes(is_half)), half(is_half) {
    for (int64_t i = 0; i < size; ++i) set(i, uniform(-range, range));
  }

  double operator[](int64_t index) const { return fuser::load_scalar(bytes.data(), index, half); }
  void set(int64_t index, double value) { fuser::store_scalar(bytes.data(), index, half, float(value)); }
  fuser::Reals reals() const { return {bytes.data(), half}; }
  fuser::Results results() { return {bytes.data(), half}; }

  std::vector<double> values() const {
    std::vector<double> all(bytes.size() / fuser::real_bytes(half));
    for (size_t i = 0; i < all.size(); ++i) all[i] = (*this)[i];
    return all;
  }
};

}  // namespace

// Counts a failure unless the relative L2 error is below `tolerance`, plus one rounding if `half`.
void judge(const fuser::Isa& isa, const std::string& what, const std::vector<double>& actual,
           const std::vector<double>& expected, double tolerance, bool half);

void check_products(const fuser::Isa& isa);
void check_stacks(const fuser::Isa& isa);
void check_rowwise(const fuser::Isa& isa);
void check_attention(const fuser::Isa& isa);
