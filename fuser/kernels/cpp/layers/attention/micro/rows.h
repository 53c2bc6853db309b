// The two products of float rows with a few rows of a latent attention's matrix.
#pragma once

#include "simd/arrays.h"
#include "simd/lanes.h"

namespace fuser {
namespace {

constexpr int kRowTileWidth = 4, kRowTileHeight = (kRegisters - 1) / (kRowTileWidth + 1);

inline void dot_rows(Rows x, Rows matrix, int64_t size, Results y, int64_t stride) {
  for (int64_t column = 0; column < matrix.count; column += kRowTileWidth) {
    const float* others[kRowTileWidth];
    for (int c = 0; c < kRowTileWidth; ++c)
      others[c] = matrix.data + lesser(column + c, matrix.count - 1) * matrix.stride;
    for (int64_t row = 0; row < x.count; row += kRowTileHeight) {
      with_constant<kRowTileHeight>(x.count - row, [&](auto height) FUSER_LAMBDA {
        constexpr int kRows = decltype(height)::value;
        Floats sums[kRows][kRowTileWidth] = {};
        for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA {
          Floats own[kRows];
          FUSER_UNROLL
          for (int r = 0; r < kRows; ++r) own[r] = get(floats(x.data), (row + r) * x.stride + i, n);
          FUSER_UNROLL
          for (int c = 0; c < kRowTileWidth; ++c) {
            const Floats other = get(floats(others[c]), i, n);
            FUSER_UNROLL
            for (int r = 0; r < kRows; ++r) accumulate(sums[r][c], own[r], other);
          }
        });
        FUSER_UNROLL
        for (int r = 0; r < kRows; ++r) {
          Floats dots{};
          FUSER_UNROLL
          for (int c = 0; c < kRowTileWidth; ++c) dots[c] = sum_lanes(sums[r][c]);
          put(y, (row + r) * stride + column, dots,
              int(lesser<int64_t>(kRowTileWidth, matrix.count - column)));
        }
      });
    }
  }
}

inline void add_rows(Rows weights, Rows matrix, int64_t size, float* y, int64_t stride) {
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
