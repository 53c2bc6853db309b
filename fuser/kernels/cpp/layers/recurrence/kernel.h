// The gated delta rule and Mamba-2. For each token and head:
//
//   S = factor * S + k (x) u, where u = rate * (v - k . (factor * S)) with `delta`, and rate * v without
//   y = scale * q . S + skip * v, and then a gate and an RMS norm
#pragma once

#include "core/arrays.h"

namespace fuser {

// An input with a row for each token, of which only some columns may be read.
struct TokenRows {
  Reals first;                            // the first column that is read. It may be absent
  int64_t sequence_stride, token_stride;  // 0 where it is broadcast
};

// The attributes of these names in docs/reference/operators.md.
struct RecurrenceForm {
  int64_t heads, key_heads, key_size, value_size, norm_size;
  bool delta, values_first, channel_decay, softplus, stepped, beta_sigmoid;
  bool unit_query, unit_key, gate_first, gate_sigmoid;
  float scale, step_min, step_max, beta_scale, unit_epsilon, unit_floor, epsilon;
};

struct Recurrence : RecurrenceForm {
  int64_t batch, tokens;
  TokenRows query, key, value, decay, beta, gate;
  const uint8_t* kept;  // [batch, tokens], with 0 for padding. Null if there is none
  Reals decay_bias, decay_scale, skip, gain;
  bool channel_scale;  // decay_scale has a number for each place of each head's key
  Reals past;          // zeros if it is absent. It may be `present`
  Results y, present;
};

// What one task advances: some heads of one sequence, which read the same key head.
struct HeadSpan {
  int64_t sequence, first, count;
};

struct RecurrenceKernels {
  // The floats of scratch memory that `advance` needs for so many heads.
  int64_t (*room)(const Recurrence& recurrence, int64_t heads);
  // Takes the heads through all tokens. With `unfinished`, y goes there without its gate and its norm.
  void (*advance)(const Recurrence& recurrence, HeadSpan span, float* unfinished, float* scratch);
  // Writes `size` results of a token from `column` on, which are one run of the norm. It changes `y`.
  void (*finish)(const Recurrence& recurrence, int64_t sequence, int64_t token, int64_t column, float* y,
                 int64_t size);
};

}  // namespace fuser
