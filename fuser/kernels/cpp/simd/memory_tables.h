// ByteTable and LevelTable for vectors of four lanes that have no lookup of their own.
#pragma once

#include "simd/lanes.h"

namespace fuser {
namespace {

class ByteTable {
 public:
  FUSER_INLINE explicit ByteTable(const uint8_t* from) : bytes_(from) {}

  FUSER_INLINE Words look_up(Words codes) const {
    const auto four = [&](uint32_t word) FUSER_LAMBDA {
      return bytes_[word & 15] | bytes_[word >> 8 & 15] << 8 | bytes_[word >> 16 & 15] << 16 |
             uint32_t(bytes_[word >> 24]) << 24;
    };
    return Words{four(codes[0]), four(codes[1]), four(codes[2]), four(codes[3])};
  }

 private:
  const uint8_t* bytes_;
};

using Pairs = uint64_t __attribute__((vector_size(kVectorBytes)));

// One load fetches the levels of both codes of a byte.
class LevelTable {
 public:
  static constexpr bool kInPairs = true;

  explicit LevelTable(const float* levels) {
    for (int high = 0; high < 16; ++high) {
      const uint64_t second = uint64_t(load<uint32_t>(levels + high)) << 32;
      for (int low = 0; low < 16; ++low) pairs_[16 * high + low] = second | load<uint32_t>(levels + low);
    }
  }

  // Steps 2i and 2i + 1 of the first column, then of the second, and so on.
  FUSER_INLINE Pair pairs(const uint8_t* words, int i) const {
    return {Floats(Pairs{pairs_[words[i]], pairs_[words[4 + i]]}),
            Floats(Pairs{pairs_[words[8 + i]], pairs_[words[12 + i]]})};
  }

  // Two neighbouring values, in the order of pairs().
  static FUSER_INLINE Floats repeated(const float* two) {
    return Floats(Pairs{load<uint64_t>(two), load<uint64_t>(two)});
  }

  template <class Take>
  FUSER_INLINE void expand(const uint8_t* words, Take take) const {
    FUSER_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Pair both = pairs(words, i), levels = unzip(both.first, both.second);
      take(2 * i, levels.first);
      take(2 * i + 1, levels.second);
    }
  }

 private:
  uint64_t pairs_[256];
};

}  // namespace
}  // namespace fuser
