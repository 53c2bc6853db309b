#include "matmul/gather.h"

#include <algorithm>

#include "core/half.h"

namespace fuser {

void dequantize_column(const Layout& layout, const uint8_t* weight, int64_t column, void* out, bool half) {
  const int64_t lane = column % kTileN;
  const uint32_t mask = (1u << layout.bits) - 1;
  const uint8_t* block = weight + column / kTileN * layout.tile_bytes;
  for (int64_t step = 0; step < layout.k; block += layout.code_bytes + layout.trailer_bytes) {
    const uint8_t* scales = block + layout.code_bytes;
    const uint8_t* zeros = scales + (layout.half_scales ? 2 : 4) * kTileN;
    const float scale = load_scalar(scales, lane, layout.half_scales);
    const float zero = layout.zero_point == ZeroPoint::kNone ? float(1 << (layout.bits - 1))
                       : layout.zero_point == ZeroPoint::kPacked
                           ? float(zeros[lane])
                           : load_scalar(zeros, lane, layout.half_scales);
    const int64_t end = std::min(layout.k, step + layout.block_size);
    for (int64_t index = lane; step < end; index += kTileN) {
      const uint32_t word = load<uint32_t>(block + 4 * index);
      for (int shift = 0; shift < 32 && step < end; shift += layout.bits, ++step) {
        store_scalar(out, step, half, (float(word >> shift & mask) - zero) * scale);
      }
    }
  }
}

}  // namespace fuser
