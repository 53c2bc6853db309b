// What the attention driver and its per-instruction-set code share.
#pragma once

#include "core/arrays.h"

namespace fuser {

constexpr int kMostQueries = 64;  // in a block, on any instruction set
constexpr int kKeyTile = 64;      // the keys whose scores exist at one time
constexpr int kRowPadding = 16;   // rows of working memory are whole vectors on any instruction set

// A row of an int8 cache is its codes, a multiple of 4, and then their scale as a bfloat16. The row is spread
// before it is rounded, so that no outlying feature sets the scale.
constexpr int kScaleBytes = 2;

// A key under a mask this low is expected to have no weight. The driver checks that before it skips one.
constexpr float kHiddenLevel = -1000;

// score = keep ? cap(scale * q.k) + bias : fill, and with `keep_first` the fill gets the bias too.
struct Scoring {
  float scale, softcap, fill;
  bool one_bias, one_keep;  // a row of that mask is a single entry, which serves all keys
  bool keep_first;
};

// One row of both masks. Either may be absent.
struct MaskRow {
  Reals bias;
  const uint8_t* keep;
};

struct MaskSummary {
  int32_t begin, end;  // every key outside these is hidden
  float hidden;        // the highest mask value of a hidden key
  bool plain;          // the mask leaves every key from `begin` to `end` as it is
};

// The keys or the values of one head, a row for each position.
struct Positions {
  Reals rows;
  int64_t size, stride;
};

struct Query {
  MaskRow mask;
  int64_t begin, end;  // keys outside these do not exist for this query, whatever the mask says
};

// Queries that read one head of keys.
struct Block {
  Scoring scoring;
  Positions keys, values;
  Positions key_start;  // if it has a size, the features of each key that come before those in `keys`
  int64_t count;
  const float* features;  // [count, feature_stride], padded with zeros
  int64_t feature_stride;
  int64_t sum_stride;              // of a Partial's sums
  int64_t plain_begin, plain_end;  // among these keys, no query's score is masked in any way
  Query queries[kMostQueries];
};

// A block's softmax over some of its keys, before the division.
struct Partial {
  float* most;   // [count]: the highest score, NaN aside
  float* total;  // [count]: the sum of exp(score - most)
  float* sums;   // [count, sum_stride]: the values, weighted likewise
};

// The most rows of a latent attention's matrix, and of the other operand, that a kernel takes at one time.
constexpr int kMatrixRows = 16, kOtherRows = 96;

struct FloatRows {
  const float* data;
  int64_t count, stride;
};

// Fills `partial` from the keys from `begin` to `end`, of which there may be none.
using Attend = void (*)(const Block& block, int64_t begin, int64_t end, const Partial& partial, float* work);

constexpr int kSampleRows = 32;  // from which a head's means and spreads are estimated

// Rows that the thread will need next. They lie far apart, so the processor would not foresee that.
struct Upcoming {
  Positions positions;
  int64_t count;
};

// The keys and values of one head from `begin` to `end`, and the memory of their integer codes.
struct CodedHead {
  Positions keys, values;
  int64_t begin, end;
  float* codes;
  Upcoming upcoming[4] = {};  // fetched a few at a time while a block is computed
};

// All null on an instruction set that gains nothing. Both steps give false where integers would be too
// coarse.
struct IntegerAttention {
  int64_t (*size)(const CodedHead& head);  // of `codes`
  // `queries` is a sample, padded as a block's are. `work` holds kSampleRows padded keys, and as many values.
  bool (*encode)(const CodedHead& head, FloatRows queries, float scale, float* work);
  // As Attend, on some of the head's keys. The partial's `most` is only within 40 of the highest score.
  bool (*attend)(const Block& block, const CodedHead& head, int64_t begin, int64_t end,
                 const Partial& partial, float* work);
};

struct AttentionKernels {
  int block_queries;
  // `work` holds (kKeyTile + kMostQueries) * (feature_stride + sum_stride) + kKeyTile * kMostQueries floats.
  Attend attend;
  MaskSummary (*summarize)(const Scoring& scoring, MaskRow mask, int64_t keys);
  // The largest magnitude in some positions, or infinity if one is NaN.
  float (*magnitude)(const Positions& positions, int64_t begin, int64_t end);
  // The orthonormal Hadamard transform, in the longest blocks that divide `size`. It is its own inverse.
  void (*spread)(float* x, int64_t size);
  // `x` is overwritten, and so is its padding.
  void (*write_byte_row)(float* x, int64_t size, uint8_t* row);
  // y = a * x + b * y
  void (*blend)(float a, const float* x, float b, float* y, int64_t size);
  void (*divide)(const float* x, float divisor, Results y, int64_t size);
  // y[i, j] = x[i] . matrix[j], of rows that are `size` long
  void (*dot_rows)(FloatRows x, FloatRows matrix, int64_t size, Results y, int64_t stride);
  // y[i] += the sum over j of weights[i, j] * matrix[j]
  void (*add_rows)(FloatRows weights, FloatRows matrix, int64_t size, float* y, int64_t stride);
  IntegerAttention integer;
};

}  // namespace fuser
