#include "matmul/problem.h"

#include <cmath>

namespace fuser {

using std::to_string;

Layout make_layout(int64_t k, int64_t bits, int64_t block_size, ZeroPoint zero_point, ScaleType scale_type) {
  in_range("K", k, 1, kMaxDimension);
  if (bits != 2 && bits != 4 && bits != 8) throw Error("bits must be 2, 4 or 8, got " + to_string(bits));
  in_range("block_size", block_size, 16, kMaxBlockSize);
  if (block_size & (block_size - 1)) {
    throw Error("block_size must be a power of two, got " + to_string(block_size));
  }
  const int64_t real = scale_type == ScaleType::kFloat32 ? 4 : 2;
  const int64_t zero = zero_point == ZeroPoint::kNone ? 0 : zero_point == ZeroPoint::kPacked ? 1 : real;
  const int64_t code_bytes = block_size * bits / 8 * kTileN, trailer_bytes = (real + zero) * kTileN;
  const int64_t tile_bytes = ceil_div(k, block_size) * (code_bytes + trailer_bytes);
  return {k, int(bits), block_size, zero_point, scale_type, code_bytes, trailer_bytes, tile_bytes, {}};
}

Layout with_codebook(Layout layout, const float* levels) {
  if (layout.bits != 4 || layout.zero_point != ZeroPoint::kNone)
    throw Error("a codebook needs 4 bits and no zero points");
  Codebook& book = layout.codebook;
  book.used = book.whole = true;
  for (int code = 0; code < kCodebookLevels; ++code) {
    const float level = book.levels[code] = levels[code];
    if (!(std::fabs(level) <= kLargestLevel)) {
      throw Error("the levels of a codebook must be from -" + to_string(kLargestLevel) + " to " +
                  to_string(kLargestLevel));
    }
    book.whole &= level == float(int(level)) && level >= -128 && level <= 127;
    book.bytes[code] = uint8_t(int(level) + 128);
  }
  return layout;
}

void check_weight_size(const Layout& layout, int64_t tiles, int64_t bytes) {
  // By division, as the product may overflow.
  if (bytes % layout.tile_bytes == 0 && bytes / layout.tile_bytes == tiles) return;
  throw Error("W must hold " + to_string(tiles) + " tiles of " + to_string(layout.tile_bytes) +
              " bytes, got " + to_string(bytes) + " bytes");
}

}  // namespace fuser
