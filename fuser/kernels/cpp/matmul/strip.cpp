#include "matmul/strip.h"

#include <cstring>

#include "core/checks.h"

namespace fuser {

void Strip::multiply(const uint8_t* weight, int64_t tiles, float* sums) const {
  for (int64_t r = 0; r < rows; ++r) std::memset(sums + r * kStripStride, 0, tiles * kTileN * sizeof(float));
  const int64_t spans = kernel.unpack ? ceil_div(groups.size(), kernel.panel_groups) : 1;
  for (int64_t index = 0; index < spans; ++index) {
    const Range depth = groups.piece(index, spans);
    const int64_t first = offset_of(depth.begin), after = offset_of(depth.end),
                  trailer = trailer_of(depth.begin);
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const uint8_t* base = weight + tile * layout.tile_bytes;
      // What is unpacked next: this depth of the next tile, or the next depth of the strip's first.
      const int64_t upcoming = tile + 1 < tiles    ? layout.tile_bytes + first
                               : index + 1 < spans ? after - tile * layout.tile_bytes
                                                   : layout.tile_bytes + offset_of(groups.begin);
      const Span span{&layout,      base + first, base + trailer,
                      depth.size(), panel,        reinterpret_cast<uintptr_t>(base) + upcoming};
      if (kernel.unpack) kernel.unpack(span, panel);
      multiply_span(span, after - first, depth.begin, sums + tile * kTileN);
    }
  }
}

void Strip::multiply_span(Span span, int64_t packed_bytes, int64_t first_group, float* sums) const {
  const int64_t prefetched = span.groups * kPanelPrefetchLines * kCacheLine;
  for (int64_t row = 0; row < rows; row += kernel.rows) {
    const int64_t count = std::min<int64_t>(kernel.rows, rows - row);
    kernel.multiply[count - 1](span, records + row * row_bytes + first_group * count * kernel.record_bytes,
                               sums + row * kStripStride);
    // The bands share out the prefetching of the next span; once it is covered, they aim at L1.
    packed_bytes -= prefetched;
    span.upcoming = packed_bytes > 0 ? span.upcoming + prefetched : reinterpret_cast<uintptr_t>(span.panel);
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
