#include "layers/matmul/windows.h"

#include <algorithm>

namespace fuser {
namespace {

using Places = std::array<int64_t, Windows::kAxes>;

bool holds(const Windows::Axis& axis, int64_t place) { return 0 <= place && place < axis.length; }

template <class Element>
void gather(const Windows& windows, const Element* image, const Places& start, Element* row) {
  const auto& [deep, high, wide] = windows.axes;
  const int64_t channels = windows.channels, plane = deep.length * high.length * wide.length;
  for (int64_t i = 0, z = start[0]; i < deep.taps; ++i, z += deep.dilation) {
    for (int64_t j = 0, y = start[1]; j < high.taps; ++j, y += high.dilation) {
      for (int64_t k = 0, x = start[2]; k < wide.taps; ++k, x += wide.dilation, row += channels) {
        if (!holds(deep, z) || !holds(high, y) || !holds(wide, x)) {
          std::fill_n(row, channels, 0);
          continue;
        }
        const int64_t place = (z * high.length + y) * wide.length + x;
        if (windows.channels_first) {
          for (int64_t channel = 0; channel < channels; ++channel)
            row[channel] = image[channel * plane + place];
        } else {
          std::copy_n(image + place * channels, channels, row);
        }
      }
    }
  }
}

}  // namespace

Reals Windows::read(Reals input, int64_t row, void* scratch) const {
  Places start;
  for (size_t i = kAxes; i-- > 0; row /= axes[i].count)
    start[i] = row % axes[i].count * axes[i].stride - axes[i].before;
  const auto& [deep, high, wide] = axes;
  const Reals image = from(input, row * deep.length * high.length * wide.length * channels);
  const bool is_one_run = !channels_first && deep.taps == 1 && high.taps == 1 && wide.dilation == 1;
  if (is_one_run && holds(deep, start[0]) && holds(high, start[1]) && holds(wide, start[2]) &&
      holds(wide, start[2] + wide.taps - 1))
    return from(image, ((start[0] * high.length + start[1]) * wide.length + start[2]) * channels);
  if (input.type == ElementType::kFloat16) {
    gather(*this, static_cast<const uint16_t*>(image.data), start, static_cast<uint16_t*>(scratch));
  } else {
    gather(*this, static_cast<const float*>(image.data), start, static_cast<float*>(scratch));
  }
  return {scratch, input.type};
}

}  // namespace fuser
