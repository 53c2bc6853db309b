// What the product's driver and its per-instruction-set code share.
#pragma once

#include "layers/activation/kernel.h"

namespace fuser {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the tiled layout is little-endian");

constexpr int kTileN = 16;
constexpr int kMaxRows = 12;  // of any register tile

// Kernels add into a strip of sums. Its rows are a tile longer than they need be, so that they fall
// in different cache sets.
constexpr int kStripTiles = 8;
constexpr int kStripStride = (kStripTiles + 1) * kTileN;

constexpr int kPanelBytes = 24 * 1024;  // an unpacked panel stays in L1

enum class ZeroPoint { kNone, kPacked, kFloat };
enum class ScaleType { kFloat32, kFloat16, kBfloat16 };
enum class Accuracy { kExact, kInt16, kInt8 };
enum class Algorithm { kStream, kPanel };

constexpr int kCodebookLevels = 16;

// Where it is used, a 4-bit code stands for levels[code], and there are no zero points.
struct Codebook {
  bool used;
  bool whole;  // whether each level is an int8, without which there is only the exact mode
  float levels[kCodebookLevels];
  uint8_t bytes[kCodebookLevels];  // whole levels as 8-bit codes with the default zero point
};

// The blob that tiled.py writes. A block of a tile is its codes, then a trailer of scales and zero points.
struct Layout {
  int64_t k;
  int bits;
  int64_t block_size;
  ZeroPoint zero_point;
  ScaleType scale_type;
  int64_t code_bytes;
  int64_t trailer_bytes;
  int64_t tile_bytes;
  Codebook codebook;
  // 0, or a bound on the Euclidean norm of 8-bit codes less 128. It holds for two sets of 16 in every 32
  // steps of a column: the first two of each four steps, and the last two. It lets int8 sum longer in
  // integers.
  int code_norm = 0;
};

// Consecutive groups of one tile. A group is from 16 to 128 steps along K, and never crosses a block.
struct Span {
  const Layout* layout;
  const uint8_t* codes;    // of the first group
  const uint8_t* trailer;  // of that group's block
  int64_t groups;
  const uint8_t* panel;  // the span unpacked, for a panel kernel
  uintptr_t upcoming;    // where a panel kernel prefetches
};

// Adds the product of some rows and a span to a strip of sums. The rows' prepared activations are
// records, ordered by group and then by row.
using Multiply = void (*)(const Span& span, const uint8_t* records, float* sums);

// One way to multiply, for one layout and accuracy.
struct Kernel {
  int group;
  int rows;
  int prefetch_lines;  // of the next panel's packed bytes, per group that a panel kernel multiplies
  int tiles;           // that a panel holds side by side; 1 for a stream kernel
  int record_bytes;
  int code_norm;     // the layout's, where the records depend on it
  int panel_groups;  // the longest span that a panel holds; 0 for a stream kernel
  // Writes one row's records, `stride` bytes apart. False if the row holds NaN, Inf or values near
  // overflow or underflow, which this kernel would not treat as IEEE arithmetic does.
  bool (*prepare)(const Kernel& kernel, Reals row, int64_t k, uint8_t* records, int64_t stride);
  // Fills the panel's tile number `slot`.
  void (*unpack)(const Span& span, int slot, uint8_t* panel);
  Multiply multiply[kMaxRows];  // by number of rows, less one
};

// result = activation(sums + bias) * (up + up_bias) + residual, where all but the sums may be absent.
struct Finishing {
  int64_t rows, columns;
  const float *sums, *up;
  int64_t sum_stride;
  Reals bias, up_bias;
  Activation activation;
  Reals residual;
  Results result;
  int64_t result_stride;  // and the residual's
};

struct MatmulKernels {
  Kernel (*exact)(const Layout& layout, Algorithm algorithm);
  Kernel (*integer)(const Layout& layout, Accuracy accuracy, Algorithm algorithm);
  void (*finish)(const Finishing& finishing);
  // Writes the k weights of one column, which is a row of an embedding table.
  void (*gather)(const Layout& layout, const uint8_t* weight, int64_t column, Results row);
};

}  // namespace fuser
