// The kernel of kernel.h. A lane is a channel, and the last tokens lie in a ring of rows.
#pragma once

#include <type_traits>

#include "layers/activation/micro.h"
#include "layers/convolution/kernel.h"
#include "simd/arrays.h"
#include "simd/lanes.h"

namespace fuser {
namespace {

constexpr int kFewTaps = 4;  // up to so many, the loops over taps are unrolled
constexpr int kTokensAhead = 2;

// Vector `To` of a transposed [Rows, Columns] matrix takes its lanes from vector `From`, and keeps the
// others.
template <int Rows, int Columns, int To, int From>
struct Turn {
  static constexpr int source(int lane) {
    const int place = To * kLanes + lane, index = place % Rows * Columns + place / Rows;
    return index / kLanes == From ? kLanes + index % kLanes : From == 1 ? index % kLanes : lane;
  }
};

template <int Rows, int Columns, int To, int From = Rows * Columns / kLanes - 1>
FUSER_INLINE Floats turned(const Floats* matrix) {
  if constexpr (From == 0) {
    return matrix[0];
  } else {
    return shuffle<Turn<Rows, Columns, To, From>>(turned<Rows, Columns, To, From - 1>(matrix), matrix[From],
                                                  AllLanes{});
  }
}

// Transposes a matrix whose vectors read(i) gives, and hands those of the result to write(i, vector).
template <int Rows, int Columns, class Read, class Write, int... Index>
FUSER_INLINE void turn(Read read, Write write, std::integer_sequence<int, Index...>) {
  const Floats matrix[] = {read(Index)...};
  (write(Index, turned<Rows, Columns, Index>(matrix)), ...);
}

// Copies between [count, length] in memory and the rows that row(place) gives: to them, or else from them.
template <class Memory, class Row>
FUSER_INLINE void exchange(View<Memory> array, int64_t count, int64_t length, Row row) {
  constexpr bool kReads = std::is_const_v<Memory>;
  const int64_t whole = length >= 1 && length <= kFewTaps ? count - count % kLanes : 0;
  with_constant<kFewTaps>(length, [&](auto constant) FUSER_LAMBDA {
    constexpr int kLength = decltype(constant)::value;
    constexpr std::make_integer_sequence<int, kLength> each;
    if (!whole) return;
    float* rows[kLength];
    for (int place = 0; place < kLength; ++place) rows[place] = row(place);
    for (int64_t c = 0; c < whole; c += kLanes) {
      if constexpr (kReads) {
        turn<kLanes, kLength>([&](int i) FUSER_LAMBDA { return get(array, c * kLength + i * kLanes); },
                              [&](int i, Floats x) FUSER_LAMBDA { store(rows[i] + c, x); }, each);
      } else {
        turn<kLength, kLanes>([&](int i) FUSER_LAMBDA { return load<Floats>(rows[i] + c); },
                              [&](int i, Floats x) FUSER_LAMBDA { put(array, c * kLength + i * kLanes, x); },
                              each);
      }
    }
  });
  for (int64_t place = 0; place < length; ++place) {
    float* own = row(place);
    for (int64_t c = whole; c < count; ++c) {
      if constexpr (kReads) {
        own[c] = load_scalar(array, c * length + place);
      } else if (array.type == ElementType::kFloat16) {
        store(address_of(array, c * length + place), to_half(own[c]));
      } else {
        store(address_of(array, c * length + place), own[c]);
      }
    }
  }
}

// Some channels of one sequence. Every row of its scratch is a whole number of vectors.
class ChannelStrip {
 public:
  ChannelStrip(const Convolution& all, int64_t first, int64_t count, int64_t depth, float* scratch)
      : all_(all),
        first_(first),
        count_(count),
        depth_(depth),
        bias_(scratch),
        weights_(scratch + kRingStride),
        ring_(weights_ + all.taps * kRingStride) {
    const int64_t filled = all.past.data ? all.past_length : 0, last = count - 1 - (count - 1) % kLanes;
    for (int64_t row = 0; row <= all.taps + depth; ++row) store(scratch + row * kRingStride + last, Floats{});
    for (int64_t age = filled; age < depth - 1; ++age) clear(into(token(age)));
    all.bias.data ? convert(from(all.bias, first), into(bias_), count) : clear(into(bias_));
    exchange(from(all.weight, first * all.taps), count, all.taps,
             [&](int64_t tap) { return weights_ + tap * kRingStride; });
    if (all.past.data) exchange_state(all.past, all.past_length);
  }

  template <class Memory>
  void exchange_state(View<Memory> state, int64_t length) const {
    const auto row = [&](int64_t place) { return token(length - 1 - place); };
    if (!all_.state_in_rows) return exchange(from(state, first_ * length), count_, length, row);
    for (int64_t place = 0; place < length; ++place) {
      const View<Memory> own = from(state, place * all_.channels + first_);
      if constexpr (std::is_const_v<Memory>) {
        convert(own, into(row(place)), count_);
      } else {
        convert(floats(row(place)), own, count_);
      }
    }
  }

  // Takes token t into the ring. Past the end there are zeros.
  void push(int64_t t) {
    newest_ = newest_ + 1 == depth_ ? 0 : newest_ + 1;
    if (t >= all_.tokens) return clear(into(token(0)));
    const int64_t at = t * all_.x_stride + first_;
    with_element_type(all_.x.type, [&](auto type) FUSER_LAMBDA {
      const Reals x{from(all_.x, at).data, type.value}, before{from(all_.before, at).data, type.value};
      float* const row = token(0);
      for_vectors(count_, [&](int64_t c, int n) FUSER_LAMBDA {
        store(row + c, before.data ? get(x, c, n) * get(before, c, n) : get(x, c, n));
      });
    });
  }

  // Writes the result of token t, once its last tap is in the ring.
  void filter(int64_t t) const {
    with_element_type(all_.y.type, [&](auto type) FUSER_LAMBDA {
      with_function(all_.activation,
                    [&](auto function) FUSER_LAMBDA { filter<decltype(type)::value>(t, function); });
    });
  }

  void skip(int64_t t) const { clear(from(all_.y, t * all_.channels + first_)); }

 private:
  // The row of the token that lies so far before the newest.
  float* token(int64_t age) const {
    return ring_ + (newest_ - age + (age > newest_ ? depth_ : 0)) * kRingStride;
  }

  void clear(Results row) const { __builtin_memset(row.data, 0, bytes_of(row.type, count_)); }

  // Adds the taps from `tap` on to `sums`, and hands each vector to finish(index, count, vector).
  template <int Taps, class Finish>
  FUSER_INLINE void add_taps(int64_t tap, const float* sums, Finish finish) const {
    const float* const weights = weights_ + tap * kRingStride;
    const int64_t lag = greater<int64_t>(-all_.ahead, 0);
    const float* rows[Taps];
    for (int i = 0; i < Taps; ++i) rows[i] = token(lag + (all_.taps - 1 - tap - i) * all_.dilation);
    for_vectors(count_, [&](int64_t c, int n) FUSER_LAMBDA {
      Floats sum = load<Floats>(sums + c);
      FUSER_UNROLL
      for (int i = 0; i < Taps; ++i)
        sum = fma(load<Floats>(weights + i * kRingStride + c), load<Floats>(rows[i] + c), sum);
      finish(c, n, sum);
    });
  }

  template <ElementType Type, class Function>
  FUSER_INLINE void filter(int64_t t, Function function) const {
    const int64_t at = t * all_.x_stride + first_;
    const Reals after{from(all_.after, at).data, Type};
    const Results y{address_of(all_.y, t * all_.channels + first_), Type};
    // A strip's rows lie far apart, which the processor does not foresee.
    const auto soon = [&](Reals array) {
      return reinterpret_cast<uintptr_t>(address_of(array.data ? array : all_.x, at)) +
             bytes_of(Type, (kTokensAhead + all_.ahead) * all_.x_stride);
    };
    const uintptr_t next[] = {
        soon(all_.x), soon(all_.before), soon(all_.after),
        reinterpret_cast<uintptr_t>(y.data) + bytes_of(Type, kTokensAhead * all_.channels)};
    alignas(kCacheLine) float partial[kRingStride];
    const float* sums = bias_;
    int64_t tap = 0;
    for (; all_.taps - tap > kFewTaps; tap += kFewTaps, sums = partial)
      add_taps<kFewTaps>(tap, sums,
                         [&](int64_t c, int, Floats sum) FUSER_LAMBDA { store(partial + c, sum); });
    with_constant<kFewTaps>(all_.taps - tap, [&](auto taps) FUSER_LAMBDA {
      add_taps<decltype(taps)::value>(tap, sums, [&](int64_t c, int n, Floats sum) FUSER_LAMBDA {
        for (const uintptr_t row : next) prefetch<1, kToL2>(row + bytes_of(Type, c));
        const Floats value = function(sum);
        put(y, c, after.data ? value * get(after, c, n) : value, n);
      });
    });
  }

  const Convolution& all_;
  const int64_t first_, count_, depth_;
  float *const bias_, *const weights_, *const ring_;
  int64_t newest_ = 0;
};

inline void convolve(const Convolution& all, int64_t first, int64_t count, int64_t depth, float* scratch) {
  ChannelStrip strip(all, first, count, depth, scratch);
  const int64_t ahead = greater<int64_t>(all.ahead, 0);
  const auto step = [&](int64_t t) {
    strip.push(t);
    if (t >= ahead) strip.filter(t - ahead);
  };
  for (int64_t t = 0; t < all.tokens; ++t) all.mask && !all.mask[t] ? strip.skip(t) : step(t);
  if (all.present.data) strip.exchange_state(all.present, all.kept);
  for (int64_t t = all.tokens; t < all.tokens + ahead; ++t) step(t);
}

inline ConvolutionKernels convolution_kernels() { return {convolve}; }

}  // namespace
}  // namespace fuser
