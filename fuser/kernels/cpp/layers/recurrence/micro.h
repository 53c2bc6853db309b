// The kernels of kernel.h. The tokens that are no padding are taken a chunk at a time, so a sequence gets the
// same results however it is padded.
#pragma once

#include "layers/recurrence/micro/chunk.h"
#include "layers/recurrence/micro/gates.h"
#include "layers/recurrence/micro/step.h"

namespace fuser {
namespace {

// Fewer tokens do not pay for bringing the state into strips and back.
constexpr int64_t kLeastForChunks = 10;

// Where the parts of a task's scratch memory start.
struct Room {
  int64_t key_size, value_size, state_size;  // padded
  int64_t keys, turned, values, results, states;

  explicit Room(const RecurrenceForm& form)
      : key_size(padded(form.key_size, kChunk)),
        value_size(padded(form.value_size, kStrip)),
        state_size(key_size * value_size),
        keys(kChunk * key_size),
        turned(keys + kChunk * key_size),
        values(turned + kChunk * key_size),
        results(values + kChunk * value_size),
        states(results + kChunk * value_size) {}
};

class SpanWalk {
 public:
  SpanWalk(const Recurrence& recurrence, HeadSpan span, float* unfinished, float* scratch)
      : r_(recurrence),
        span_(span),
        room_(recurrence),
        unfinished_(unfinished),
        scratch_(scratch),
        key_column_(span.first / (r_.heads / r_.key_heads) * r_.key_size) {
    chunk_.stride = room_.key_size, chunk_.queries = scratch, chunk_.keys = scratch + room_.keys;
    int64_t count = r_.tokens;
    for (int64_t token = 0; r_.kept && token < r_.tokens; ++token) count -= is_padding(token);
    in_chunks_ = count >= kLeastForChunks && !has_channels();
    const bool is_float = r_.past.data && r_.past.type == ElementType::kFloat32;
    in_place_ = !in_chunks_ && is_float && count > 0;
  }

  void run() {
    const int64_t last = span_.first + span_.count;
    for (int64_t head = span_.first; head < last && !in_place_; ++head) load_state(head);
    for (bool is_first = true; take_chunk(); is_first = false) {
      if (in_chunks_) compare_tokens(r_, chunk_, scratch_ + room_.turned);
      if (is_narrow()) {
        for_vectors(span_.count,
                    [&](int64_t i, int n) FUSER_LAMBDA { advance_narrow(span_.first + i, n, is_first); });
        continue;
      }
      for (int64_t head = span_.first; head < last; ++head) {
        load_values(head);
        in_chunks_ ? advance_chunk(head) : advance_steps(head, is_first);
        write_results(head);
      }
    }
    for (int64_t head = span_.first; head < last && !in_place_; ++head) store_state(head);
  }

 private:
  // Whether the places of a key decay at different rates.
  bool has_channels() const { return r_.channel_decay || r_.channel_scale; }
  // As in Mamba-1, which has thousands of heads of one value.
  bool is_narrow() const {
    return r_.value_size == 1 && r_.channel_scale && !r_.channel_decay && !r_.delta && r_.norm_size != 1;
  }
  int64_t state_size() const { return r_.key_size * r_.value_size; }
  int64_t state_start(int64_t head) const { return (span_.sequence * r_.heads + head) * state_size(); }
  int64_t result_start(int64_t token, int64_t head) const {
    return ((span_.sequence * r_.tokens + token) * r_.heads + head) * r_.value_size;
  }
  bool is_padding(int64_t token) const { return r_.kept && !r_.kept[span_.sequence * r_.tokens + token]; }
  Reals row(TokenRows rows, int64_t token, int64_t column) const {
    return row_of(rows, span_.sequence, token, column);
  }
  float* own_state(int64_t head) const {
    return scratch_ + room_.states + (head - span_.first) * room_.state_size;
  }
  Strips strips(int64_t head) const { return {r_, room_.key_size, own_state(head)}; }
  float* values(int t) const { return scratch_ + room_.values + t * room_.value_size; }
  float* results(int t) const { return scratch_ + room_.results + t * room_.value_size; }

  void load_state(int64_t head) const {
    const Reals past = from(r_.past, state_start(head));
    if (in_chunks_) return strips(head).fill(past);
    if (past.data) return convert(past, into(own_state(head)), state_size());
    __builtin_memset(own_state(head), 0, state_size() * sizeof(float));
  }

  void store_state(int64_t head) const {
    const Results present = from(r_.present, state_start(head));
    in_chunks_ ? strips(head).write(present) : convert(floats(own_state(head)), present, state_size());
  }

  // Loads the next queries and keys, and gives zeros to the padding among them. False at the end.
  bool take_chunk() {
    int& count = chunk_.count;
    for (count = 0; count < kChunk && next_ < r_.tokens; ++next_) {
      if (is_padding(next_)) {
        __builtin_memset(address_of(r_.y, result_start(next_, span_.first)), 0,
                         bytes_of(r_.y.type, span_.count * r_.value_size));
        continue;
      }
      const int64_t at = count * chunk_.stride;
      load_head(r_, row(r_.query, next_, key_column_), r_.unit_query, r_.scale, chunk_.queries + at,
                chunk_.stride);
      load_head(r_, row(r_.key, next_, key_column_), r_.unit_key, 1, chunk_.keys + at, chunk_.stride);
      tokens_[count++] = next_;
    }
    return count > 0;
  }

  // A head's values, and its gates with a lane for each token.
  void load_values(int64_t head) {
    const bool has_step = r_.decay.first.data && !r_.channel_decay, has_beta = r_.beta.first.data;
    for (int t = 0; t < chunk_.count; ++t) {
      copy_padded(row(r_.value, tokens_[t], head * r_.value_size), r_.value_size, values(t),
                  room_.value_size);
      steps_[t] = has_step ? load_scalar(row(r_.decay, tokens_[t], head), 0) : 1;
      rates_[t] = has_beta ? load_scalar(row(r_.beta, tokens_[t], head), 0) : 1;
    }
    const float bias = has_step && r_.decay_bias.data ? load_scalar(r_.decay_bias, head) : 0;
    const float scale = r_.decay_scale.data ? load_scalar(r_.decay_scale, head) : r_.decay.first.data ? 1 : 0;
    for (int t = 0; t < chunk_.count; t += kLanes) {
      const Gates gates(r_, load<Floats>(steps_ + t) + bias, load<Floats>(rates_ + t));
      store(steps_ + t, gates.step);
      store(rates_ + t, gates.rate);
      store(factors_ + t, has_channels() ? splat(scale) : exponential(gates.step * scale));
    }
  }

  // A token's factor for each place of the key. With channels, `factors_` holds the head's scale.
  void spread_factors(int64_t head, int t, float* to) const {
    const int64_t column = head * r_.key_size;
    for_vectors(r_.key_size, [&](int64_t i, int n) FUSER_LAMBDA {
      if (!has_channels()) return store(to + i, splat(factors_[t]));
      Floats step = splat(steps_[t]);
      if (r_.channel_decay) {
        step = get(row(r_.decay, tokens_[t], column), i, n);
        step = step_of(r_, r_.decay_bias.data ? step + get(r_.decay_bias, column + i, n) : step);
      }
      store(to + i,
            exponential(step * (r_.channel_scale ? get(r_.decay_scale, column + i, n) : splat(factors_[t]))));
    });
  }

  // Where a step writes a head's state, and where it reads it.
  float* state_after(int64_t head) const {
    return in_place_ ? static_cast<float*>(r_.present.data) + state_start(head) : own_state(head);
  }

  const float* state_before(int64_t head, bool is_first) const {
    return in_place_ && is_first ? static_cast<const float*>(r_.past.data) + state_start(head)
                                 : state_after(head);
  }

  void advance_steps(int64_t head, bool is_first) const {
    const float* past = state_before(head, is_first);
    float* const present = state_after(head);
    float* const factors = scratch_ + room_.turned;
    for (int t = 0; t < chunk_.count; ++t, past = present) {
      spread_factors(head, t, factors);
      const int64_t at = t * chunk_.stride;
      step(r_, {chunk_.queries + at, chunk_.keys + at, values(t), factors, rates_[t], results(t)}, past,
           present);
    }
  }

  // Takes `count` narrow heads through the chunk, with a lane for each in all but the state.
  FUSER_INLINE void advance_narrow(int64_t first, int count, bool is_first) const {
    const int64_t size = r_.key_size;
    for (int t = 0; t < chunk_.count; ++t) {
      const auto own = [&](Reals x, float otherwise)
                           FUSER_LAMBDA { return x.data ? get(x, first, count) : splat(otherwise); };
      const Floats value = own(row(r_.value, tokens_[t], 0), 0);
      const Gates gates(r_, own(row(r_.decay, tokens_[t], 0), 1) + own(r_.decay_bias, 0),
                        own(row(r_.beta, tokens_[t], 0), 1));
      const Floats updates = gates.rate * value;
      const float *query = chunk_.queries + t * chunk_.stride, *key = chunk_.keys + t * chunk_.stride;
      Floats sums[kLanes] = {};
      for (int lane = 0; lane < count; ++lane) {
        const Reals past = floats(state_before(first + lane, is_first && t == 0)),
                    scale = from(r_.decay_scale, (first + lane) * size);
        const Results present = into(state_after(first + lane));
        for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA {
          const Floats factor = exponential(get(scale, i, n) * gates.step[lane]);
          const Floats state = fma(load<Floats>(key + i), splat(updates[lane]), get(past, i, n) * factor);
          put(present, i, state, n);
          sums[lane] = fma(load<Floats>(query + i), first_lanes(state, n, 0), sums[lane]);
        });
      }
      float* y = unfinished_ ? unfinished_ + result_start(tokens_[t], first) : results(0);
      put(into(y), 0, r_.skip.data ? fma(own(r_.skip, 0), value, fold<kLanes>(sums)) : fold<kLanes>(sums),
          count);
      if (!unfinished_) finish(r_, span_.sequence, tokens_[t], first, y, count);
    }
  }

  void advance_chunk(int64_t head) const {
    const Decays decays(chunk_, r_.delta, factors_, rates_);
    const int64_t count = room_.value_size / kStrip;
    for (int64_t strip = 0; strip < count; ++strip) {
      for (int t = int(kChunk * strip / count); t < kChunk * (strip + 1) / count; ++t) foresee(head, t);
      const int64_t column = strip * kStrip;
      (r_.delta ? advance_strip<true> : advance_strip<false>)(chunk_, decays, rates_, r_.key_size,
                                                              values(0) + column, results(0) + column,
                                                              room_.value_size, strips(head).at(0, column));
    }
  }

  // Asks for what is read and written next, as the rows lie too far apart for the processor to guess.
  FUSER_INLINE void foresee(int64_t head, int t) const {
    const int64_t size = r_.value_size;
    if (t < chunk_.count) {
      const int64_t start = result_start(tokens_[t], head);
      prefetch_values(unfinished_ ? floats(unfinished_ + start) : reading(from(r_.y, start)), size);
      if (r_.gate.first.data && !unfinished_) prefetch_values(row(r_.gate, tokens_[t], head * size), size);
    }
    const int64_t token = next_ + t;
    if (token >= r_.tokens) return;
    prefetch_values(row(r_.value, token, head * size), size);
    if (head != span_.first) return;
    for (const TokenRows& rows : {r_.query, r_.key})
      prefetch_values(row(rows, token, key_column_), r_.key_size);
    for (const TokenRows& rows : {r_.decay, r_.beta})
      if (rows.first.data) prefetch_values(row(rows, token, head), 1);
  }

  void write_results(int64_t head) const {
    const int64_t size = r_.value_size, column = head * size;
    for (int t = 0; t < chunk_.count; ++t) {
      float *y = results(t), *to = unfinished_ ? unfinished_ + result_start(tokens_[t], head) : y;
      if (r_.skip.data || unfinished_) {
        const Reals skip = from(r_.skip, column), value = floats(values(t));
        for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA {
          const Floats x = get(floats(y), i, n);
          put(into(to), i, skip.data ? fma(get(skip, i, n), get(value, i, n), x) : x, n);
        });
      }
      if (!unfinished_) finish(r_, span_.sequence, tokens_[t], column, y, size);
    }
  }

  const Recurrence& r_;
  const HeadSpan span_;
  const Room room_;
  float *const unfinished_, *const scratch_;
  const int64_t key_column_;
  int64_t next_ = 0;  // the first token that is not yet taken
  bool in_chunks_, in_place_;
  Chunk chunk_;
  int64_t tokens_[kChunk];
  float steps_[kChunk] = {}, rates_[kChunk] = {}, factors_[kChunk] = {};
};

inline RecurrenceKernels recurrence_kernels() {
  return {[](const Recurrence& r, int64_t heads) { return Room(r).states + heads * Room(r).state_size; },
          [](const Recurrence& r, HeadSpan span, float* unfinished, float* scratch) {
            SpanWalk(r, span, unfinished, scratch).run();
          },
          finish};
}

}  // namespace
}  // namespace fuser
