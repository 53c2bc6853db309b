// The exponential and its relatives, within a few units in the last place. All of them pass NaN on.
#pragma once

namespace fuser {
namespace {

constexpr float kInfinity = __builtin_inff();

// The exponential of anything below this is given as 0, so that no subnormal number slows what follows.
constexpr float kLeastExponent = -87;

FUSER_INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7FFFFFFF); }

// The larger of the two in each lane, or `b` where either is NaN.
FUSER_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// The coefficients start with that of the highest power.
template <int Count>
FUSER_INLINE Floats polynomial(Floats x, const float (&coefficients)[Count]) {
  Floats y = splat(coefficients[0]);
  FUSER_UNROLL
  for (int i = 1; i < Count; ++i) y = fma(y, x, splat(coefficients[i]));
  return y;
}

// e^x as power * (1 + excess), for x that is not positive.
struct Exponential {
  Floats power, excess;

  FUSER_INLINE explicit Exponential(Floats x) {
    // A minimax fit of (e^r - 1 - r) / r^2 for |r| up to ln(2) / 2.
    constexpr float kSeries[] = {0.00138824887f, 0.00836654287f, 0.0416672006f, 0.166665435f, 0.49999997f};
    // Adding this rounds to a whole number, and leaves that number's float exponent in the low bits.
    constexpr float kRounder = 0x1.8p23f + 127;
    const Floats rounded = fma(x, splat(1.44269504f), splat(kRounder)), n = rounded - kRounder;
    // ln(2) comes in two parts, of which the first times n is exact.
    const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
    power = Floats(Words(rounded) << 23);
    excess = fma(polynomial(r, kSeries), r * r, r);
  }
};

FUSER_INLINE Floats exp_nonpositive(Floats x) {
  const Exponential e(x);
  return x < kLeastExponent ? Floats{} : fma(e.power, e.excess, e.power);
}

FUSER_INLINE Floats sigmoid(Floats x) {
  const Floats e = exp_nonpositive(-magnitude(x));
  return (x < 0.0f ? e : splat(1)) / (e + 1.0f);
}

FUSER_INLINE Floats tanh(Floats x) {
  const Exponential e(larger(splat(kLeastExponent), magnitude(x) * -2.0f));
  const Floats less_one = fma(e.power, e.excess, e.power - 1.0f);
  return Floats(Words(magnitude(less_one / (less_one + 2.0f))) | (Words(x) & 0x80000000));
}

// The distribution function of the standard normal.
FUSER_INLINE Floats normal_distribution(Floats x) {
  // A minimax fit of tail(a) * exp(a^2 / 2) / t, where t = 1 / (1 + a / 4).
  constexpr float kTail[] = {0.0325443372f,  -0.186853185f, 0.368559659f,  -0.291415751f, 0.263129115f,
                             0.00568867009f, 0.111041501f,  0.0974414647f, 0.0998641774f};
  const Floats t = 1.0f / fma(magnitude(x), splat(0.25f), splat(1));
  const Floats tail = exp_nonpositive(x * x * -0.5f) * t * polynomial(t, kTail);
  return x < 0.0f ? tail : 1.0f - tail;
}

}  // namespace
}  // namespace fuser
