// Embedding rows out of a tiled weight: a row of the table is a column of the product.
#pragma once

#include "layers/matmul/micro/tile.h"
#include "simd/lanes.h"

namespace fuser {
namespace {

// The codes of kLanes steps of one column, whose first word is at `words`.
template <int Bits>
FUSER_INLINE Ints column_codes(const uint8_t* words, int64_t step) {
  const Words bit = Words(lane_numbers()) * Bits + uint32_t(step * Bits % 32);
  words += step * Bits / 32 * kWordRowBytes;
  Words spread = splat_word(load<uint32_t>(words));
  FUSER_UNROLL
  for (uint32_t w = 1; w < kLanes * Bits / 32; ++w) {
    spread = bit >= 32 * w ? splat_word(load<uint32_t>(words + w * kWordRowBytes)) : spread;
  }
  return Ints(spread >> (bit & 31) & ((1u << Bits) - 1));
}

// Those of the run that begins at `step`, one in each byte.
template <int Bits>
FUSER_INLINE void split_column_codes(const uint8_t* words, int64_t step, uint8_t* codes) {
  words += step * Bits / 32 * kWordRowBytes;
  const auto word = [&](int w) FUSER_LAMBDA { return load<uint32_t>(words + w * kWordRowBytes); };
  FUSER_UNROLL
  for (int i = 0; i < SplitCodes<Bits>::kSteps; ++i)
    store(codes + 4 * i, SplitCodes<Bits>::step(i, word) & 0x01010101u * ((1u << Bits) - 1));
}

FUSER_INLINE Floats levels_of(const Codebook& codebook, Ints codes) {
  Floats levels{};
  FUSER_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) levels[lane] = codebook.levels[codes[lane]];
  return levels;
}

template <int Bits>
void gather_column(const Layout& layout, const uint8_t* weight, int64_t column, Results row) {
  const int64_t lane = column % kTileN;
  const uint8_t* block = weight + column / kTileN * layout.tile_bytes;
  for (int64_t start = 0; start < layout.k; start += layout.block_size) {
    const Span span{&layout, block, block + layout.code_bytes, 1, nullptr, 0};
    const Affine affine = TileReader<Bits, 16>(span).affine();
    const float scale = affine.scale[lane / kLanes][lane % kLanes],
                zero = affine.zero[lane / kLanes][lane % kLanes];
    [[maybe_unused]] uint8_t run[SplitCodes<Bits>::kRun] = {};
    for_vectors(lesser(layout.block_size, layout.k - start), [&](int64_t step, int n) FUSER_LAMBDA {
      Ints codes;
      if constexpr (is_split(Bits)) {
        if (step % sizeof(run) == 0) split_column_codes<Bits>(block + 4 * lane, step, run);
        codes = load_bytes(run + step % sizeof(run));
      } else {
        codes = column_codes<Bits>(block + 4 * lane, step);
      }
      const bool looked_up = Bits == 4 && layout.codebook.used;
      put(row, start + step,
          (looked_up ? levels_of(layout.codebook, codes) : to_floats(codes) - zero) * scale, n);
    });
    block += layout.code_bytes + layout.trailer_bytes;
  }
}

inline void gather(const Layout& layout, const uint8_t* weight, int64_t column, Results row) {
  with_format(layout, [&](auto bits, auto) { gather_column<bits.value>(layout, weight, column, row); });
}

}  // namespace
}  // namespace fuser
