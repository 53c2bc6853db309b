#include "layers/matmul/strip.h"

#include <cstring>

#include "core/checks.h"

namespace fuser {

void Destination::prefetch(Range rows, Range tiles) const {
  const Range some = Range{tiles.begin * kTileN, tiles.end * kTileN}.within({0, columns});
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    prefetch_values(from(result, row * stride + some.begin), some.size());
    if (residual.data) prefetch_values(from(residual, row * stride + some.begin), some.size());
  }
}

void Strip::multiply(const uint8_t* weight, int64_t tiles, float* sums,
                     const Destination& destination) const {
  for (int64_t r = 0; r < rows; ++r)
    std::memset(sums + r * kStripStride, 0, round_up(tiles, kernel.tiles) * kTileN * sizeof(float));
  const int64_t spans = kernel.unpack ? ceil_div(groups.size(), kernel.panel_groups) : 1;
  for (int64_t index = 0; index < spans; ++index) {
    const Range depth = groups.piece(index, spans);
    const int64_t first = offset_of(depth.begin), after = offset_of(depth.end),
                  trailer = trailer_of(depth.begin);
    for (int64_t tile = 0; tile < tiles; tile += kernel.tiles) {
      Span span{};
      for (int slot = 0; slot < kernel.tiles; ++slot) {
        const uint8_t* base = weight + std::min(tile + slot, tiles - 1) * layout.tile_bytes;
        span = {&layout, base + first, base + trailer, depth.size(), panel, 0};
        if (kernel.unpack) kernel.unpack(span, slot, panel);
      }
      // What is unpacked next: this depth of the next tiles, or the next depth of the strip's first.
      const int64_t upcoming = tile + kernel.tiles < tiles ? (tile + kernel.tiles) * layout.tile_bytes + first
                               : index + 1 < spans ? after
                                                   : tiles * layout.tile_bytes + offset_of(groups.begin);
      const int64_t prefetched = depth.size() * kernel.prefetch_lines * kCacheLine;
      for (int64_t row = 0, slot = 0, covered = 0; row < rows; row += kernel.rows) {
        // The bands share out the prefetching of those spans; once they are covered, they aim at L1.
        span.upcoming = slot < kernel.tiles ? reinterpret_cast<uintptr_t>(weight) + upcoming +
                                                  slot * layout.tile_bytes + covered
                                            : reinterpret_cast<uintptr_t>(panel);
        if ((covered += prefetched) >= after - first) covered = 0, ++slot;
        const int64_t count = std::min<int64_t>(kernel.rows, rows - row);
        if (kernel.unpack && index + 1 == spans)
          destination.prefetch({row, row + count}, {tile, tile + kernel.tiles});
        kernel.multiply[count - 1](span,
                                   records + row * row_bytes + depth.begin * count * kernel.record_bytes,
                                   sums + row * kStripStride + tile * kTileN);
      }
    }
  }
}

// Where in its tile a group's codes lie.
int64_t Strip::offset_of(int64_t group) const {
  const int64_t step = group * kernel.group;
  return step * layout.bits * kTileN / 8 + step / layout.block_size * layout.trailer_bytes;
}

// Where in its tile the trailer of a group's block lies.
int64_t Strip::trailer_of(int64_t group) const {
  const int64_t block = group * kernel.group / layout.block_size;
  return block * (layout.code_bytes + layout.trailer_bytes) + layout.code_bytes;
}

}  // namespace fuser
