// Attention with rotary and the cache's update, on threads that the caller owns.
#pragma once

#include "core/isa.h"
#include "core/parallel.h"
#include "layers/rotary/rotary.h"

namespace fuser {

// Where the rows of an array lie, one for each batch, head and token. A stride of 0 broadcasts.
struct Strides {
  int64_t batch_stride, head_stride, token_stride;

  int64_t offset(int64_t batch, int64_t head, int64_t token) const {
    return batch * batch_stride + head * head_stride + token * token_stride;
  }
};

// Rows of `size` values. Whatever copies or clears whole rows goes by `row_bytes`.
struct Strided : Results, Strides {
  int64_t size;

  Results row(int64_t batch, int64_t head, int64_t token) const {
    return from<void>(*this, offset(batch, head, token));
  }
  int64_t row_bytes() const { return bytes_of(type, size); }
};

// Rows of bytes, which are 0 for the keys that a mask drops.
struct KeepMask : Strides {
  const uint8_t* data;
};

// One side of the tests that pick the rows of the masks. The tests lie where the heads would.
struct TestSide : Strides {
  const int64_t* data;
};

// The keys or the values. With a cache, the fresh rows are appended to the past ones in `present`, which
// may be the very memory of `past`.
struct History {
  Strided fresh, past, present;
  bool broadcast = false;  // the cache holds one sequence, which serves a batch of another size

  bool holds(int64_t b, int64_t batch) const { return b < (broadcast ? 1 : batch); }
  // The rows that are attended to.
  const Strided& read() const { return present.data ? present : fresh; }
};

// A rotary with its tables. Its width is 0 if there is none.
struct Turn : Pairing {
  Strided cos, sin;

  void apply(const KernelSet& kernels, Reals x, Results y, int64_t size, int64_t batch, int64_t token) const {
    turn(kernels.rotary, x, reading(cos.row(batch, 0, token)), reading(sin.row(batch, 0, token)), y, size);
  }
};

struct Expansion;

// The caller has checked every size. docs/reference/operators.md says what is computed.
struct Attention {
  int64_t batch, heads, kv_heads;
  int64_t tokens, fresh_keys;
  int64_t keys;  // the most that any batch has, and the length of the masks
  Strided queries, result;
  History key, value;

  bool cached;
  bool shared = false;          // the lengths of the past were given
  int64_t capacity;             // the positions in `present`
  const int64_t* past_lengths;  // one for each batch, and at least one

  // If given, the fresh rows replace these of the past, and the cache keeps its length.
  const int64_t* places = nullptr;
  Strides place_strides;

  // For a windowed cache, the positions that each batch loses at its start. `keys` may then exceed
  // `capacity`.
  const int64_t* dropped = nullptr;

  Scoring scoring;
  Strided bias;  // either mask may be absent
  KeepMask keep;
  // If there are tests, a query and a key get the row of the masks whose bit t is marks[t] < bounds[t].
  int64_t tests = 0;
  TestSide marks = {}, bounds = {};
  bool one_mark = false;  // it serves all keys
  bool causal, guard;
  int64_t window;
  const float* sinks;
  bool in_integers = false;  // the two products may be rounded, where that is faster

  Turn query_turn, key_turn;

  const Expansion* expansion = nullptr;  // of a latent attention
  Strided key_start = {};                // if given, the features of each key before those that `key` holds

  bool has_byte_rows() const { return key.present.type == ElementType::kInt8; }
  bool broadcasts_cache() const { return key.broadcast || value.broadcast; }
  int64_t cached_batch() const { return batch == 0 && broadcasts_cache() ? 1 : batch; }
  int64_t group() const { return heads / kv_heads; }
  // Without new keys, the queries of a shared cache are its last positions.
  int64_t first_query(int64_t b) const {
    return shared && fresh_keys == 0 ? std::max<int64_t>(past_lengths[b] - tokens, 0) : past_lengths[b];
  }
  int64_t keys_of(int64_t b) const { return places ? keys : past_lengths[b] + fresh_keys; }
  int64_t place_of(int64_t b, int64_t token) const {
    if (!places) return past_lengths[b] + token;
    const int64_t place = places[place_strides.offset(b, 0, token)];
    return place < 0 ? place + keys : place;
  }
  // As floats, and turned. That is rounded to the query's own type in `spare`, as the Rotary operator gives
  // it. Against an int8 cache it is spread, as the keys are.
  void read_query(const KernelSet& kernels, int64_t b, int64_t head, int64_t token, float* y,
                  float* spare) const {
    Reals x = reading(queries.row(b, head, token));
    if (query_turn.width > 0) {
      query_turn.apply(kernels, x, {spare, x.type}, queries.size, b, token);
      x.data = spare;
    }
    kernels.convert(x, into(y), queries.size);
    if (has_byte_rows()) kernels.attention.spread(y, queries.size);
  }
};

void attend(const KernelSet& kernels, const Attention& attention, const Executor& executor);

// The steps of `attend` after the fresh rows are in their presents. The second includes the first.
void copy_past(const Attention& attention, const Executor& executor);
void attend_to_history(const KernelSet& kernels, const Attention& attention, const Executor& executor);

}  // namespace fuser
