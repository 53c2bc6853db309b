// Attention in integers against the same in floats, which attention.cpp checks.
#include "cases.h"
#include "layers/attention/attention.h"

using namespace fuser;

namespace {

void check_random(const Isa& isa, const std::string& name) {
  Attention a{};
  a.batch = pick({1, 1, 1, 12}), a.kv_heads = 2, a.heads = a.kv_heads * (a.batch > 1 ? 1 : pick({1, 3}));
  a.tokens = a.batch > 1 ? 64 : pick({65, 81, 100});
  a.fresh_keys = a.keys = a.capacity = pick({a.tokens, a.tokens, 50, 131});
  const int64_t size = a.batch > 1 ? 7 : pick({1, 22, 64, 70}), value_size = pick({3, 16, 33});
  const int64_t lengths[12] = {};
  a.past_lengths = lengths, a.causal = pick({0, 1}), a.window = a.causal * pick({0, 9}), a.guard = true;
  a.scoring = {1 / std::sqrt(float(size)), float(pick({0, 0, 2})), -INFINITY, false, false, false};
  const std::vector<float> sinks(a.heads, 0.5f);
  if (pick({0, 1})) a.sinks = sinks.data();

  const ElementType type = half_if(pick({0, 0, 1}));
  Array q(a.batch * a.tokens * a.heads * size, type), k(a.batch * a.keys * a.kv_heads * size, type),
      v(a.batch * a.keys * a.kv_heads * value_size, type), y(a.batch * a.tokens * a.heads * value_size, type);
  // Equal queries and keys of the largest codes give the largest sums.
  if (pick({0, 0, 1})) {
    for (Array* x : {&q, &k, &v}) {
      for (size_t i = 0, count = x->values().size(); i < count; ++i) x->set(i, i / size / 2 % 2 ? 0.4 : -0.4);
    }
    for (int64_t i = 0; i < a.keys; ++i) v.set(i * a.kv_heads * value_size, i % 5);
  }
  if (pick({0, 0, 0, 1})) (pick({0, 1}) ? k : v).set(40, pick({0, 1}) ? NAN : INFINITY);
  const auto rows = [](Array& x, int64_t tokens, int64_t heads, int64_t width) {
    return Strided{x.results(), {tokens * heads * width, width, heads * width}, width};
  };
  a.queries = rows(q, a.tokens, a.heads, size), a.result = rows(y, a.tokens, a.heads, value_size);
  a.key.fresh = rows(k, a.keys, a.kv_heads, size), a.value.fresh = rows(v, a.keys, a.kv_heads, value_size);

  Array bias(a.tokens * a.keys, type);
  Bytes keep(a.keys, 1);
  std::fill_n(keep.begin(), pick({0, 1, 5}), 0);
  if (pick({0, 0, 1})) a.bias = {bias.results(), {0, 0, a.keys}, a.keys};
  if (pick({0, 1})) a.keep = {{0, 0, 0}, keep.data()};

  attend(isa.kernels, a, pool_executor(3));
  const std::vector<double> expected = y.values();
  a.in_integers = true;
  attend(isa.kernels, a, pool_executor(3));
  judge(isa, name, y.values(), expected, 0.02, type);
}

}  // namespace

void check_integer_attention(const Isa& isa) {
  for (int index = 0; isa.kernels.attention.integer.attend && index < 40; ++index)
    check_random(isa, "integer attention " + std::to_string(index));
}
