// The vector types that the micro-kernels are written in. A lane is 32 bits, and holds one output column.
//
// Each instruction set's header defines FUSER_LANES, includes this one, and adds what the compiler's
// vector operators do not give:
//
//   splat, splat_word, fma
//   accumulate, pin                    an FMA, or any result, kept in a register and in program order
//   load_halves, store_halves, load_shorts, load_bytes, max_lane, sum_lanes, narrow
//   dot_small, widen                   4 codes below 16 times 4 int8 per lane; up to 8 add up before widen
//   dot_bytes, kByteBias               the same for (code - kByteBias) of 8 bits, added up in 32 bits
//   dot_shorts                         2 int16 times 2 int16 per lane, added up in 32 bits
//   kWideSmallDots                     whether dot_small's sums have 32 bits even before widen
//   ByteTable                          look_up(codes) gives one of 16 bytes for each byte, which is below 16
//   LevelTable                         expand(words, take) calls take(i, levels) in any order, with one of 16
//                                      floats for nibble i of each lane's word. With kInPairs it also has
//                                      pairs and repeated, which spare a product the transposing
//   kRegisters, kPanelTiles, k...Rows  the register tiles of the products
//   kQueryVectors                      the width of attention's register tile
//
// A header that defines FUSER_MASKED_MEMORY also gives load_some and store_some, for part of a vector.
// FUSER_SHORT_DOTS and FUSER_SLOW_TABLES steer the choice of a product's kernel, in layers/matmul/micro.h.
//
// Everything is in an unnamed namespace, so no function is merged across instruction sets.
#pragma once

#include "core/arrays.h"

#ifdef FUSER_NO_UNROLL  // for sanitizer builds, which would take minutes to compile
#define FUSER_INLINE inline
#define FUSER_LAMBDA
#define FUSER_UNROLL
#else
#define FUSER_INLINE inline __attribute__((always_inline))
#define FUSER_LAMBDA __attribute__((always_inline))
#define FUSER_UNROLL _Pragma("GCC unroll 16")
#endif

namespace fuser {
namespace {

constexpr int kLanes = FUSER_LANES;
constexpr int kVectorBytes = 4 * kLanes;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Bytes16 = uint8_t __attribute__((vector_size(16)));

FUSER_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
FUSER_INLINE Ints to_ints(Floats x) { return __builtin_convertvector(x, Ints); }

}  // namespace
}  // namespace fuser
