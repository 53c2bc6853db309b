// The two products of float rows with a few rows of a latent attention's matrix.
#pragma once

#include "simd/arrays.h"
#include "simd/lanes.h"

namespace fuser {
namespace {

constexpr int kRowTileWidth = 4, kRowTileHeight = (kRegisters - 1) / (kRowTileWidth + 1);

template <int Height>
FUSER_INLINE void dot_tile(const float* x, int64_t stride, const float* const* others, int64_t size,
                           float* dots) {
  Floats sums[Height][kRowTileWidth];
  FUSER_UNROLL
  for (int r = 0; r < Height; ++r) {
    FUSER_UNROLL
    for (int c = 0; c < kRowTileWidth; ++c) sums[r][c] = Floats{};
  }
  int64_t done = 0;
  for (; done + kLanes <= size; done += kLanes) {
    Floats own[Height];
    FUSER_UNROLL
    for (int r = 0; r < Height; ++r) own[r] = load<Floats>(x + r * stride + done);
    FUSER_UNROLL
    for (int c = 0; c < kRowTileWidth; ++c) {
      const Floats other = load<Floats>(others[c] + done);
      FUSER_UNROLL
      for (int r = 0; r < Height; ++r) accumulate(sums[r][c], own[r], other);
    }
  }
  FUSER_UNROLL
  for (int r = 0; r < Height; ++r) {
    Floats folded = fold<kRowTileWidth>(sums[r]);
    FUSER_UNROLL
    for (int count = kLanes; count > kRowTileWidth; count /= 2) {
      const Pair pair = unzip(folded, folded);
      folded = pair.first + pair.second;
    }
    __builtin_memcpy(dots + r * kMatrixRows, &folded, kRowTileWidth * sizeof(float));
  }
  // A partial vector in the loop above would cost the sums their registers.
  for (; done < size; ++done) {
    for (int r = 0; r < Height; ++r)
      for (int c = 0; c < kRowTileWidth; ++c)
        dots[r * kMatrixRows + c] += x[r * stride + done] * others[c][done];
  }
}

inline void dot_rows(FloatRows x, FloatRows matrix, int64_t size, Results y, int64_t stride) {
  float dots[kOtherRows * kMatrixRows];
  for (int64_t column = 0; column < matrix.count; column += kRowTileWidth) {
    const float* others[kRowTileWidth];
    for (int c = 0; c < kRowTileWidth; ++c)
      others[c] = matrix.data + lesser(column + c, matrix.count - 1) * matrix.stride;
    for (int64_t row = 0; row < x.count; row += kRowTileHeight) {
      with_constant<kRowTileHeight>(x.count - row, [&](auto height) FUSER_LAMBDA {
        dot_tile<decltype(height)::value>(x.data + row * x.stride, x.stride, others, size,
                                          dots + row * kMatrixRows + column);
      });
    }
  }
  for (int64_t row = 0; row < x.count; ++row)
    convert(floats(dots + row * kMatrixRows), from(y, row * stride), matrix.count);
}

inline void add_rows(FloatRows weights, FloatRows matrix, int64_t size, float* y, int64_t stride) {
  for (int64_t row = 0; row < weights.count; ++row, y += stride) {
    const auto columns = [&](auto width, int64_t column, int n) FUSER_LAMBDA {
      constexpr int kCount = decltype(width)::value;
      Floats sums[kCount];
      FUSER_UNROLL
      for (int v = 0; v < kCount; ++v) sums[v] = get(floats(y), column + v * kLanes, n);
      for (int64_t k = 0; k < matrix.count; ++k) {
        const Floats weight = splat(weights.data[row * weights.stride + k]);
        FUSER_UNROLL
        for (int v = 0; v < kCount; ++v)
          accumulate(sums[v], get(floats(matrix.data), k * matrix.stride + column + v * kLanes, n), weight);
      }
      FUSER_UNROLL
      for (int v = 0; v < kCount; ++v) put(into(y), column + v * kLanes, sums[v], n);
    };
    constexpr int kWidth = 8;
    int64_t done = 0;
    for (; done + kWidth * kLanes <= size; done += kWidth * kLanes) columns(Constant<kWidth>{}, done, kLanes);
    for_vectors(size - done, [&](int64_t i, int n) FUSER_LAMBDA { columns(Constant<1>{}, done + i, n); });
  }
}

}  // namespace
}  // namespace fuser
