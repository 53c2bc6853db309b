// Whatever is wrong with an argument is thrown as an Error, before anything is read.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace fuser {

constexpr int64_t kMaxDimension = INT32_MAX;

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Gives `value` back if it is from `least` to `most`.
inline int64_t in_range(const char* name, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return value;
  throw Error(name + (" must be from " + std::to_string(least) + " to " + std::to_string(most)) + ", got " +
              std::to_string(value));
}

}  // namespace fuser
