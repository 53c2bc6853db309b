// Scalar conversions between float and IEEE half precision. Each translation unit gets its own copy.
#pragma once

#include <cstdint>

namespace fuser {
namespace {

template <class T>
inline T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
inline void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

inline float from_half(uint16_t half) {
  const uint32_t sign = uint32_t(half & 0x8000) << 16, rest = half & 0x7FFF;
  if (rest < 0x0400) return sign ? -(float(rest) * 0x1p-24f) : float(rest) * 0x1p-24f;
  const uint32_t rebias = rest >= 0x7C00 ? 255 - 31 : 127 - 15;
  const uint32_t bits = sign | ((rest << 13) + (rebias << 23));
  return load<float>(&bits);
}

// Rounds to nearest, ties to even.
inline uint16_t to_half(float value) {
  const uint32_t bits = load<uint32_t>(&value), sign = bits >> 16 & 0x8000, rest = bits & 0x7FFFFFFF;
  if (rest > 0x7F800000) return uint16_t(sign | 0x7E00);
  if (rest >= 0x47800000) return uint16_t(sign | 0x7C00);
  if (rest < 0x38800000) {
    // Beside 0.5 a float's last place is 2^-24, that of a subnormal half: the addition rounds.
    const float aligned = load<float>(&rest) + 0.5f;
    return uint16_t(sign | (load<uint32_t>(&aligned) - 0x3F000000));
  }
  return uint16_t(sign | (rest - ((127 - 15) << 23) + 0xFFF + (rest >> 13 & 1)) >> 13);
}

inline float load_scalar(const void* values, int64_t index, bool half) {
  const auto* bytes = static_cast<const uint8_t*>(values);
  return half ? from_half(load<uint16_t>(bytes + 2 * index)) : load<float>(bytes + 4 * index);
}

inline void store_scalar(void* values, int64_t index, bool half, float value) {
  auto* bytes = static_cast<uint8_t*>(values);
  half ? store(bytes + 2 * index, to_half(value)) : store(bytes + 4 * index, value);
}

}  // namespace
}  // namespace fuser
