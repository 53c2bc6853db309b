// A LevelTable for instruction sets whose only fast lookup is of bytes. Each of a float's four bytes is
// looked up apart, for four codes of each lane at once, and the results are zipped into floats.
//
// It needs ByteTable, and shuffle_bytes, zip_bytes and zip_shorts, which each work within 16 bytes.
#pragma once

namespace fuser {
namespace {

class LevelTable {
 public:
  static constexpr bool kInPairs = false;

  FUSER_INLINE explicit LevelTable(const float* levels) {
    for (int plane = 0; plane < 4; ++plane) {
      uint8_t bytes[16];
      for (int code = 0; code < 16; ++code) bytes[code] = uint8_t(load<uint32_t>(levels + code) >> 8 * plane);
      planes_[plane] = ByteTable(bytes);
    }
  }

  template <class Take>
  FUSER_INLINE void expand(const uint8_t* words, Take take) const {
    // Zipping turns a lane's four bytes into four lanes, so each square of bytes is transposed first.
    constexpr uint8_t kTransposed[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    const Words turned = shuffle_bytes(load<Words>(words), ByteTable(kTransposed).bytes);
    FUSER_UNROLL
    for (int nibble = 0; nibble < 2; ++nibble) {
      const Words codes = turned >> 4 * nibble & 0x0F0F0F0F;
      Words bytes[4];
      FUSER_UNROLL
      for (int plane = 0; plane < 4; ++plane) bytes[plane] = planes_[plane].look_up(codes);
      FUSER_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Words low = zip_bytes(bytes[0], bytes[1], half), high = zip_bytes(bytes[2], bytes[3], half);
        take(4 * half + nibble, Floats(zip_shorts(low, high, 0)));
        take(4 * half + 2 + nibble, Floats(zip_shorts(low, high, 1)));
      }
    }
  }

 private:
  ByteTable planes_[4];
};

}  // namespace
}  // namespace fuser
