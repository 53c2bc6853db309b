// Recurrences in which every option is drawn independently, against a loop over the tokens.
#include "layers/recurrence/recurrence.h"

#include "cases.h"

using namespace fuser;

namespace {

constexpr double kTolerance = 5e-6;

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

double length_of(const double* x, int64_t size, double epsilon) {
  for (int64_t i = 0; i < size; ++i) epsilon += x[i] * x[i];
  return std::sqrt(epsilon);
}

std::vector<double> columns(TokenRows rows, int64_t sequence, int64_t token, int64_t start, int64_t size) {
  std::vector<double> x(size);
  for (int64_t i = 0; i < size; ++i)
    x[i] = load_scalar(rows.first, sequence * rows.sequence_stride + token * rows.token_stride + start + i);
  return x;
}

void step_head(const Recurrence& r, int64_t sequence, int64_t token, int64_t head, double* state, double* y) {
  const int64_t keys = r.key_size, values = r.value_size, shared = head / (r.heads / r.key_heads) * keys;
  const auto q = columns(r.query, sequence, token, shared, keys),
             k = columns(r.key, sequence, token, shared, keys);
  const double q_factor = r.scale / (r.unit_query ? length_of(q.data(), keys, r.unit_epsilon) : 1);
  const double k_factor = 1 / length_of(k.data(), keys, r.unit_epsilon);
  const auto step_at = [&](int64_t i) {
    const int64_t column = r.channel_decay ? head * keys + i : head;
    return std::log1p(
        std::exp(columns(r.decay, sequence, token, column, 1)[0] + load_scalar(r.decay_bias, column)));
  };
  std::vector<double> factors(keys);
  for (int64_t i = 0; i < keys; ++i)
    factors[i] = std::exp(step_at(i) * load_scalar(r.decay_scale, r.channel_scale ? head * keys + i : head));
  const double rate = r.stepped ? step_at(0) : logistic(columns(r.beta, sequence, token, head, 1)[0]);
  const auto v = columns(r.value, sequence, token, head * values, values);
  for (int64_t j = 0; j < values; ++j) {
    const auto at = [&](int64_t i) -> double& {
      return state[r.values_first ? j * keys + i : i * values + j];
    };
    double held = 0;
    for (int64_t i = 0; i < keys; ++i) held += k[i] * k_factor * (at(i) *= factors[i]);
    y[j] = load_scalar(r.skip, head * values + j) * v[j];
    for (int64_t i = 0; i < keys; ++i)
      y[j] += q[i] * q_factor * (at(i) += k[i] * k_factor * rate * (v[j] - r.delta * held));
  }
}

void gate_and_norm(const Recurrence& r, int64_t sequence, int64_t token, double* y) {
  const int64_t width = r.heads * r.value_size;
  std::vector<double> gate = columns(r.gate, sequence, token, 0, width);
  for (double& z : gate) z = logistic(z) * (r.gate_sigmoid ? 1 : z);
  for (int64_t i = 0; i < width && r.gate_first; ++i) y[i] *= gate[i];
  for (int64_t run = 0; run < width && r.norm_size; run += r.norm_size) {
    const double spread = length_of(y + run, r.norm_size, r.epsilon * r.norm_size) / std::sqrt(r.norm_size);
    for (int64_t i = run; i < run + r.norm_size; ++i) y[i] /= spread;
  }
  for (int64_t i = 0; i < width; ++i) y[i] *= load_scalar(r.gain, i) * (r.gate_first ? 1 : gate[i]);
}

void check_one(const Isa& isa) {
  Recurrence r{};
  r.batch = pick({1, 2}), r.tokens = pick({0, 1, 1, 3, 11, 16, 37});
  r.key_heads = pick({1, 2}), r.heads = r.key_heads * pick({1, 3, 11});
  r.key_size = pick({1, 7, 16, 21}), r.value_size = r.heads > 6 ? pick({1, 9}) : pick({5, 16, 70, 135});
  r.norm_size = r.value_size * pick({0, 1, r.heads / r.key_heads, r.heads});
  for (bool* flag : {&r.delta, &r.values_first, &r.unit_query, &r.gate_first, &r.gate_sigmoid})
    *flag = pick({0, 1});
  r.channel_decay = pick({0, 0, 0, 1}), r.channel_scale = pick({0, 0, 0, 1});
  if (pick({0, 0, 0, 0, 0, 1})) {  // Mamba-1
    r.heads = 300, r.value_size = 1, r.norm_size = pick({0, 150});
    r.channel_scale = true, r.channel_decay = r.delta = false;
  }
  r.stepped = !r.channel_decay && !r.delta, r.softplus = r.beta_sigmoid = r.unit_key = true;
  r.scale = 0.5f, r.beta_scale = 1, r.unit_epsilon = r.epsilon = 0.01f, r.step_max = INFINITY;

  const ElementType type = half_if(pick({0, 0, 1})), state_type = half_if(type == kHalf && pick({0, 1}));
  const int64_t rows = r.batch * r.tokens, width = r.heads * r.value_size, keys = r.key_heads * r.key_size;
  const int64_t channels = r.heads * r.key_size, decays = r.channel_decay ? channels : r.heads;
  const int64_t state_size = r.key_size * r.value_size;
  const Array query(rows * keys, type), key(rows * keys, type), value(rows * width, type),
      gate(rows * width, type, 3);
  const Array decay(rows * decays, type, 3), beta(rows * r.heads, type, 3), bias(decays, kSingle);
  const Array skip(width, kSingle), gain(width, kSingle);
  Array scale(r.channel_scale ? channels : r.heads, kSingle), y(rows * width, type);
  for (int64_t i = 0; i < (r.channel_scale ? channels : r.heads); ++i)
    scale.set(i, -std::exp(uniform(-4, 3)));
  const auto by_tokens = [&](const Array& x, int64_t size) {
    return TokenRows{x.reals(), r.tokens * size, size};
  };
  r.query = by_tokens(query, keys), r.key = by_tokens(key, keys), r.value = by_tokens(value, width);
  r.gate = by_tokens(gate, width), r.decay = by_tokens(decay, decays);
  if (!r.stepped) r.beta = by_tokens(beta, r.heads);
  r.decay_bias = bias.reals(), r.decay_scale = scale.reals(), r.skip = skip.reals(), r.gain = gain.reals();
  Bytes kept(rows);
  for (uint8_t& each : kept) each = pick({0, 1, 1});
  if (pick({0, 1})) r.kept = kept.data();

  const Array past(r.batch * r.heads * state_size, state_type, pick({0, 1, 1}));
  Array present = past;
  if (past[0] != 0) r.past = pick({0, 1}) ? past.reals() : present.reals();
  r.y = y.results(), r.present = present.results();
  recur(isa.kernels, r, pool_executor(pick({1, 3})));

  std::vector<double> state = r.past.data ? past.values() : std::vector<double>(past.values().size()),
                      expected(rows * width);
  for (int64_t row = 0; row < rows; ++row) {
    if (r.kept && !kept[row]) continue;
    const int64_t sequence = row / r.tokens, token = row % r.tokens;
    for (int64_t head = 0; head < r.heads; ++head) {
      step_head(r, sequence, token, head, &state[(sequence * r.heads + head) * state_size],
                &expected[row * width + head * r.value_size]);
    }
    gate_and_norm(r, sequence, token, &expected[row * width]);
  }
  judge(isa, "a recurrence", y.values(), expected, kTolerance, type);
  judge(isa, "the state of a recurrence", present.values(), state, kTolerance, state_type);
}

}  // namespace

void check_recurrences(const Isa& isa) {
  for (int count = 0; count < 150; ++count) check_one(isa);
}
