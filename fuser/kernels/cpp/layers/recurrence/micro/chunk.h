// A chunk of tokens on one head's state, as matrix products. With D[t][s] for the decay from token s to t,
// and S for the state before the chunk:
//
//   u[t] = rate[t] * (v[t] - D[t][-1] * k[t] . S - sum over s < t of D[t][s] * (k[t] . k[s]) * u[s])
//   y[t] = D[t][-1] * q[t] . S + sum over s <= t of D[t][s] * (q[t] . k[s]) * u[s]
//   S    = D[last][-1] * S + sum over s of D[last][s] * k[s] (x) u[s]
//
// The columns of S do not meet, so S is kept in strips of columns, each of which stays in the L1 cache for
// all three. No decay is divided by, and no token reads a later one, not even times 0.
#pragma once

#include "simd/arrays.h"
#include "simd/lanes.h"
#include "simd/math.h"

namespace fuser {
namespace {

constexpr int kChunk = 16;
constexpr int kStripVectors = kRegisters == 32 && kLanes == 4 ? 4 : 2, kStrip = kStripVectors * kLanes;
// A register tile has the most rows or the fewest, so the rows of a product are padded to a multiple of 4.
constexpr int kMostRows = kLanes == 16 ? 8 : 6, kFewestRows = 4;

constexpr int64_t padded(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

struct Factor {
  const float* data;
  int64_t row_stride, depth_stride;
};

// c = keep * c + a . b, or without Adds just a . b. The rows of `b` and `c` are Width apart.
template <int Rows, int Vectors, int Width, bool Adds>
FUSER_INLINE void product_tile(Factor a, const float* b, float* c, int64_t depth, float keep) {
  Floats sums[Rows][Vectors];
  FUSER_UNROLL
  for (int r = 0; r < Rows; ++r) {
    FUSER_UNROLL
    for (int v = 0; v < Vectors; ++v)
      sums[r][v] = Adds ? load<Floats>(c + r * Width + v * kLanes) * keep : Floats{};
  }
  for (int64_t d = 0; d < depth; ++d, a.data += a.depth_stride, b += Width) {
    Floats right[Vectors];
    FUSER_UNROLL
    for (int v = 0; v < Vectors; ++v) right[v] = load<Floats>(b + v * kLanes);
    FUSER_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats left = splat(a.data[r * a.row_stride]);
      FUSER_UNROLL
      for (int v = 0; v < Vectors; ++v) accumulate(sums[r][v], left, right[v]);
    }
  }
  FUSER_UNROLL
  for (int r = 0; r < Rows; ++r) {
    FUSER_UNROLL
    for (int v = 0; v < Vectors; ++v) store(c + r * Width + v * kLanes, sums[r][v]);
  }
}

template <int Width, bool Adds>
__attribute__((noinline)) void product(const float* a, int64_t stride, const float* b, float* c, int64_t rows,
                                       int64_t depth, float keep = 0) {
  constexpr int kAcross = lesser(Width / kLanes, kStripVectors);
  for (int column = 0; column < Width; column += kAcross * kLanes) {
    for (int64_t row = 0, left = padded(rows, kFewestRows); left > 0;) {
      // The update reads the keys across, with a row of the state for each of their places.
      const Factor part = Adds ? Factor{a + row, 1, stride} : Factor{a + row * stride, stride, 1};
      float* to = c + row * Width + column;
      const bool is_tall = left == kMostRows || left >= kMostRows + kFewestRows;
      if (is_tall) {
        product_tile<kMostRows, kAcross, Width, Adds>(part, b + column, to, depth, keep);
      } else {
        product_tile<kFewestRows, kAcross, Width, Adds>(part, b + column, to, depth, keep);
      }
      row += is_tall ? kMostRows : kFewestRows, left -= is_tall ? kMostRows : kFewestRows;
    }
  }
}

// The queries and keys of a chunk, which the heads of a span share.
struct Chunk {
  int count;
  int64_t stride;         // of their rows, which end in zeros
  float *queries, *keys;  // kChunk rows each
  alignas(kCacheLine) float query_key[kChunk][kChunk], key_key[kChunk][kChunk];
};

// Fills the two tables of products. `turned` has room for the keys.
inline void compare_tokens(const RecurrenceForm& form, Chunk& chunk, float* turned) {
  const int64_t stride = chunk.stride;
  for (float* rows : {chunk.queries, chunk.keys})
    __builtin_memset(rows + chunk.count * stride, 0, (kChunk - chunk.count) * stride * sizeof(float));
  for (int64_t i = 0; i < form.key_size; i += kLanes) {
    for (int t = 0; t < kChunk; t += kLanes) {
      transposed([&](int lane) FUSER_LAMBDA { return load<Floats>(chunk.keys + (t + lane) * stride + i); },
                 [&](int lane, Floats x) FUSER_LAMBDA { store(turned + (i + lane) * kChunk + t, x); });
    }
  }
  product<kChunk, false>(chunk.queries, stride, turned, chunk.query_key[0], chunk.count, form.key_size);
  if (form.delta)
    product<kChunk, false>(chunk.keys, stride, turned, chunk.key_key[0], chunk.count, form.key_size);
}

// One head's weights for the formulas above.
struct Decays {
  alignas(kCacheLine) float of_results[kChunk][kChunk], of_updates[kChunk][kChunk], to_last[kChunk];
  float from_start[kChunk];

  // A smaller decay counts as 0, so that no subnormal number slows the products.
  static constexpr float kLeast = 0x1p-60f;

  Decays(const Chunk& chunk, bool delta, const float* factors, const float* rates) {
    for (int first = 0; first < kChunk; first += kLanes) {
      Floats decay = {};
      for (int t = first; t < chunk.count; ++t) {
        decay *= factors[t];
        decay = lane_numbers() == t - first ? splat(1) : decay < kLeast ? Floats{} : decay;
        store(&of_results[t][first], decay * load<Floats>(&chunk.query_key[t][first]));
        if (delta) store(&of_updates[t][first], decay * load<Floats>(&chunk.key_key[t][first]) * -rates[t]);
      }
      store(to_last + first, decay);
    }
    float decay = 1;
    for (int t = 0; t < chunk.count; ++t) {
      decay *= factors[t];
      from_start[t] = decay = decay < kLeast ? 0 : decay;
    }
  }
};

// `rows` has each token's values, `stride` apart, and `y` gets its results likewise.
template <bool Delta>
inline void advance_strip(const Chunk& chunk, const Decays& decays, const float* rates, int64_t key_size,
                          const float* values, float* y, int64_t stride, float* state) {
  alignas(kCacheLine) float read[kChunk][kStrip], updates[kChunk][kStrip];
  const int count = chunk.count;
  product<kStrip, false>(chunk.queries, chunk.stride, state, read[0], count, key_size);
  if (Delta) product<kStrip, false>(chunk.keys, chunk.stride, state, updates[0], count, key_size);
  for (int t = 0; t < count; ++t) {
    Floats update[kStripVectors], result[kStripVectors];
    FUSER_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      update[v] = load<Floats>(values + t * stride + v * kLanes);
      if (Delta)
        update[v] = fma(load<Floats>(&updates[t][v * kLanes]), splat(-decays.from_start[t]), update[v]);
      update[v] *= rates[t];
      result[v] = load<Floats>(&read[t][v * kLanes]) * decays.from_start[t];
    }
    for (int s = 0; s < t; ++s) {
      FUSER_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        const Floats earlier = load<Floats>(&updates[s][v * kLanes]);
        if (Delta) update[v] = fma(splat(decays.of_updates[t][s]), earlier, update[v]);
        result[v] = fma(splat(decays.of_results[t][s]), earlier, result[v]);
      }
    }
    FUSER_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      store(&updates[t][v * kLanes], update[v]);
      store(&read[t][v * kLanes], update[v] * decays.to_last[t]);
      store(y + t * stride + v * kLanes, fma(splat(decays.of_results[t][t]), update[v], result[v]));
    }
  }
  product<kStrip, true>(chunk.keys, chunk.stride, read[0], state, key_size, count,
                        decays.from_start[count - 1]);
}

// A head's state as strips of `height` rows, with zeros around it.
struct Strips {
  const RecurrenceForm& form;
  int64_t height;
  float* data;

  float* at(int64_t row, int64_t column) const {
    return data + (column / kStrip * height + row) * kStrip + column % kStrip;
  }

  void fill(Reals state) const {
    if (!state.data || height != form.key_size || form.value_size % kStrip)
      __builtin_memset(data, 0, padded(form.value_size, kStrip) * height * sizeof(float));
    if (!state.data) return;
    each_square([state](auto move, float* own, int64_t start, int64_t stride, int rows,
                        int columns) FUSER_LAMBDA {
      move([&](int i) FUSER_LAMBDA { return i < rows ? get(state, start + i * stride, columns) : Floats{}; },
           [&](int i, Floats x) FUSER_LAMBDA { store(own + i * kStrip, x); });
    });
  }

  void write(Results state) const {
    each_square([state](auto move, float* own, int64_t start, int64_t stride, int rows, int columns)
                    FUSER_LAMBDA {
                      move([&](int i) FUSER_LAMBDA { return load<Floats>(own + i * kStrip); },
                           [&](int i, Floats x) FUSER_LAMBDA {
                             if (i < rows) put(state, start + i * stride, x, columns);
                           });
                    });
  }

 private:
  // Visits up to kLanes by kLanes values at a time, with where they lie here and in the model's own layout.
  template <class Visit>
  FUSER_INLINE void each_square(Visit visit) const {
    const auto turn = [](auto read, auto write) FUSER_LAMBDA { transposed(read, write); };
    const auto copy = [](auto read, auto write) FUSER_LAMBDA {
      FUSER_UNROLL
      for (int i = 0; i < kLanes; ++i) write(i, read(i));
    };
    const int64_t keys = form.key_size, values = form.value_size;
    if (form.values_first) {
      for (int64_t j = 0; j < values; j += kLanes) {
        const int rows = int(lesser<int64_t>(values - j, kLanes));
        for_vectors(
            keys, [&](int64_t i, int n) FUSER_LAMBDA { visit(turn, at(i, j), j * keys + i, keys, rows, n); });
      }
      return;
    }
    for (int64_t i = 0; i < keys; i += kLanes) {
      const int rows = int(lesser<int64_t>(keys - i, kLanes));
      for_vectors(values, [&](int64_t j, int n)
                              FUSER_LAMBDA { visit(copy, at(i, j), i * values + j, values, rows, n); });
    }
  }
};

}  // namespace
}  // namespace fuser
