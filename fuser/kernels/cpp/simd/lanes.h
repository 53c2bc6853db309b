// Moving values between lanes. The compiler finds each instruction set's shuffles for these patterns.
#pragma once

#include <utility>

namespace fuser {
namespace {

using AllLanes = std::make_integer_sequence<int, kLanes>;

// Lane i of the result is lane Pattern::source(i) of `a` followed by `b`.
template <class Pattern, int... Lane>
FUSER_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pattern::source(Lane)...});
#endif
}

template <int Half>
struct Zip {
  static constexpr int source(int lane) { return Half * kLanes / 2 + lane / 2 + lane % 2 * kLanes; }
};

template <int Parity>
struct Unzip {
  static constexpr int source(int lane) { return 2 * lane + Parity; }
};

struct Pair {
  Floats first, second;
};

// a0 b0 a1 b1 and so on.
FUSER_INLINE Pair zip(Floats a, Floats b) {
  return {shuffle<Zip<0>>(a, b, AllLanes{}), shuffle<Zip<1>>(a, b, AllLanes{})};
}

// The even lanes of `a` and `b`, and then their odd lanes.
FUSER_INLINE Pair unzip(Floats a, Floats b) {
  return {shuffle<Unzip<0>>(a, b, AllLanes{}), shuffle<Unzip<1>>(a, b, AllLanes{})};
}

// Adds neighbouring lanes until Count vectors have become one, in which their sums keep their order.
template <int Count>
FUSER_INLINE Floats fold(const Floats* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    const Pair pair = unzip(fold<Count / 2>(vectors), fold<Count / 2>(vectors + Count / 2));
    return pair.first + pair.second;
  }
}

// Reads a square's rows with read(lane), and hands its columns to write(lane, column).
template <class Read, class Write>
FUSER_INLINE void transposed(Read read, Write write) {
  Floats square[kLanes];
  FUSER_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) square[lane] = read(lane);
  FUSER_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Pair pairs[kLanes / 2];
    FUSER_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) pairs[i] = zip(square[i], square[i + kLanes / 2]);
    FUSER_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) square[2 * i] = pairs[i].first, square[2 * i + 1] = pairs[i].second;
  }
  FUSER_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) write(lane, square[lane]);
}

template <int... Lane>
FUSER_INLINE Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}

FUSER_INLINE Ints lane_numbers() { return lane_numbers(AllLanes{}); }

// Keeps the first `count` lanes, and gives the others the value `otherwise`.
FUSER_INLINE Floats first_lanes(Floats x, int count, float otherwise) {
  return count == kLanes ? x : lane_numbers() < count ? x : splat(otherwise);
}

// The largest lane. None may be NaN.
FUSER_INLINE float largest(Floats x) {
  // With the magnitudes of negative floats flipped, floats sort as their bits do.
  const int32_t most = max_lane(Ints(x) ^ (Ints(x) >> 31 & 0x7FFFFFFF));
  const int32_t bits = most ^ (most >> 31 & 0x7FFFFFFF);
  return load<float>(&bits);
}

}  // namespace
}  // namespace fuser
