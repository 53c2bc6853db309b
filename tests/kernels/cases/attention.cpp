// Attention in random forms, against the whole score matrix in double precision.
#include <cstring>
#include <numeric>

#include "cases.h"
#include "layers/attention/latent.h"
#include "layers/attention/packed.h"

using namespace fuser;

namespace {

// The queries and the weights that meet an int8 cache have 16 bits.
constexpr double kOfShorts = 3e-4;

// An array [batch, heads, tokens, size], or [batch, tokens, heads, size], and its description.
struct Rows : Array, Strided {
  Rows(int64_t batch, int64_t heads, int64_t tokens, int64_t width, ElementType element, bool tokens_first)
      : Array(batch * heads * tokens * width, element),
        Strided{results(),
                {heads * tokens * width, tokens_first ? width : tokens * width,
                 tokens_first ? heads * width : width},
                width} {}

  // Makes `count` rows of halves those of an int8 cache, in the same memory.
  void reinterpret_as_bytes(const Isa& isa, int64_t count) {
    Strided& rows = *this;
    rows.type = ElementType::kInt8, rows.size *= 2;
    rows.batch_stride *= 2, rows.head_stride *= 2, rows.token_stride *= 2;
    for (int64_t row = 0; row < count; ++row) {
      Array values(rows.size + kRowPadding, kSingle);
      isa.kernels.attention.write_byte_row(static_cast<float*>(values.results().data),
                                           rows.size - kScaleBytes, address_of(rows, row * rows.size));
    }
  }
};

std::vector<double> decoded(const uint8_t* codes, int64_t size) {
  const uint32_t bits = uint32_t(load<uint16_t>(codes + size)) << 16;
  const int64_t block = size & -size;
  std::vector<double> row(size);
  for (int64_t i = 0; i < size; ++i) {
    for (int64_t j = i - i % block, end = j + block; j < end; ++j)
      row[i] += int8_t(codes[j]) * (__builtin_parityll(i & j & (block - 1)) ? -1 : 1);
    row[i] *= load<float>(&bits) / std::sqrt(double(block));
  }
  return row;
}

std::vector<double> row_of(const Strided& array, int64_t batch, int64_t head, int64_t token) {
  const Reals stored = reading(array.row(batch, head, token));
  if (array.type == ElementType::kInt8) return decoded(address_of(stored, 0), array.size - kScaleBytes);
  std::vector<double> row(array.size);
  for (int64_t i = 0; i < array.size; ++i) row[i] = load_scalar(stored, i);
  return row;
}

// A fresh row as attention sees it: turned if it is a query or a key, and rounded.
std::vector<double> fresh_row(const Isa& isa, const Attention& a, const Strided& array, ElementType type,
                              int64_t batch, int64_t head, int64_t token) {
  const bool is_bytes = type == ElementType::kInt8;
  if (is_bytes) type = kSingle;
  Bytes row(bytes_of(type, array.size + is_bytes * kRowPadding));
  const Turn turn = &array == &a.value.fresh ? Turn{} : &array == &a.queries ? a.query_turn : a.key_turn;
  turn.apply(isa.kernels, reading(array.row(batch, head, token)), {row.data(), type}, array.size, batch,
             token);
  if (!is_bytes) return row_of({{row.data(), type}, {}, array.size}, 0, 0, 0);
  Bytes codes(array.size + kScaleBytes);
  isa.kernels.attention.write_byte_row(reinterpret_cast<float*>(row.data()), array.size, codes.data());
  return decoded(codes.data(), array.size);
}

using Matrix = std::vector<std::vector<double>>;

Matrix history_of(const Isa& isa, const Attention& a, const History& history, int64_t batch, int64_t head) {
  Matrix rows;
  for (int64_t key = 0; key < a.past_lengths[batch]; ++key)
    rows.push_back(row_of(history.past, batch, head, key));
  const ElementType type = a.cached ? history.present.type : history.fresh.type;
  for (int64_t key = 0; key < a.fresh_keys; ++key)
    rows.push_back(fresh_row(isa, a, history.fresh, type, batch, head, key));
  return rows;
}

// The features that a latent attention's matrix makes of each latent, and then those of `ends`.
Matrix expanded(const Attention& a, const Matrix& latents, int64_t first, int64_t count, Matrix ends) {
  ends.resize(latents.size());
  for (size_t key = 0; key < latents.size(); ++key) {
    for (int64_t row = first + count - 1, size = latents[key].size(); row >= first; --row) {
      double sum = 0;
      for (int64_t i = 0; i < size; ++i)
        sum += latents[key][i] * load_scalar(a.expansion->rows, row * size + i);
      ends[key].insert(ends[key].begin(), sum);
    }
  }
  return ends;
}

void append_result(const Attention& a, const std::vector<double>& query, const Matrix& keys,
                   const Matrix& values, int64_t batch, int64_t head, int64_t token,
                   std::vector<double>& results) {
  const int64_t own = a.past_lengths[batch] + token;
  const double sink = a.sinks ? a.sinks[head] : -INFINITY;
  std::vector<double> scores;
  double most = sink;
  for (int64_t key = 0; key < int64_t(keys.size()); ++key) {
    double score = std::inner_product(query.begin(), query.end(), keys[key].begin(), 0.0) * a.scoring.scale;
    if (a.scoring.softcap != 0) score = std::tanh(score / a.scoring.softcap) * a.scoring.softcap;
    int64_t row = a.tests ? 0 : token;
    for (int64_t test = 0; test < a.tests; ++test) {
      const int64_t mark = a.marks.data[a.marks.offset(batch, test, 0) + key];
      row |= (mark < a.bounds.data[a.bounds.offset(batch, test, token)]) << test;
    }
    if (a.bias.data) score += load_scalar(reading(a.bias.row(batch, head, row)), key);
    if (a.keep.data && !a.keep.data[a.keep.offset(batch, head, row) + key]) score = a.scoring.fill;
    if (a.causal && (key > own || (a.window && key <= own - a.window))) score = -INFINITY;
    most = std::max(most, scores.emplace_back(score));
  }
  double total = std::exp(sink - most);
  for (double& score : scores) total += score = std::exp(score - most);
  for (int64_t i = 0; i < a.result.size; ++i) {
    double sum = 0;
    for (size_t key = 0; key < keys.size(); ++key) sum += scores[key] * values[key][i];
    results.push_back(a.guard && std::isnan(total) ? 0 : sum / total);
  }
}

// The results [batch, heads, tokens, size], and then the valid part of the cache.
void check(const Isa& isa, const Attention& a, const Array& result, const std::string& name) {
  std::vector<double> expected, kept, cached;
  std::vector<Matrix> histories;
  for (int64_t head = 0; head < a.batch * a.kv_heads; ++head) {
    const int64_t batch = head / a.kv_heads, own = head % a.kv_heads;
    const Matrix keys = history_of(isa, a, a.key, batch, own),
                 values = history_of(isa, a, a.value, batch, own);
    Matrix own_keys, own_values;
    for (int64_t query = 0; query < a.group() * a.tokens; ++query) {
      const int64_t h = own * a.group() + query / a.tokens, token = query % a.tokens;
      const int64_t more = a.queries.size - a.key.fresh.size, first = h * (more + a.result.size);
      if (token == 0) {
        own_keys = a.expansion ? expanded(a, values, first, more, keys) : keys;
        own_values = a.expansion ? expanded(a, values, first + more, a.result.size, {}) : values;
      }
      append_result(a, fresh_row(isa, a, a.queries, a.queries.type, batch, h, token), own_keys, own_values,
                    batch, h, token, expected);
    }
    histories.insert(histories.end(), {keys, values});
  }
  attend(isa.kernels, a, pool_executor(3));
  judge(isa, name, result.values(), expected, a.has_byte_rows() ? kOfShorts : 1e-5, result.type);
  for (size_t i = 0; a.cached && i < histories.size(); ++i) {
    for (size_t key = 0; key < histories[i].size(); ++key) {
      const auto row = row_of((i % 2 ? a.value : a.key).present, i / 2 / a.kv_heads, i / 2 % a.kv_heads, key);
      cached.insert(cached.end(), row.begin(), row.end());
      kept.insert(kept.end(), histories[i][key].begin(), histories[i][key].end());
    }
  }
  if (a.cached) judge(isa, "the cache of " + name, cached, kept, 1e-30, kSingle);
}

void check_random(const Isa& isa, const std::string& name, bool bytes) {
  Attention a{};
  a.batch = pick({1, 2}), a.kv_heads = pick({1, 2}), a.heads = a.kv_heads * pick({1, 3});
  a.tokens = pick({1, 1, 2, 7, 15, 70}), a.fresh_keys = pick({a.tokens, a.tokens, 67});
  a.cached = bytes || pick({0, 1, 1}), a.causal = pick({0, 1}), a.guard = pick({0, 1}),
  a.window = a.causal * pick({0, 9});
  a.scoring = {0.5f, float(pick({0, 0, 2})), pick({0, 1}) ? -INFINITY : -1e30f, false, false, false};
  const int64_t size = bytes ? pick({4, 24, 64, 80}) : pick({1, 16, 22}),
                value_size = bytes ? pick({12, 64, 72}) : pick({3, 16, 69}), past = a.cached * pick({1, 300});
  const ElementType type = half_if(pick({0, 1})), cache_type = half_if(type == kHalf || pick({0, 1}));
  const bool in_place = pick({0, 1}), order = pick({0, 1});
  const int64_t lengths[] = {past, past / 2};
  a.past_lengths = lengths, a.keys = past + a.fresh_keys, a.capacity = a.keys + pick({0, 5});

  const int64_t more = a.kv_heads == 1 && !bytes ? pick({0, 0, 3, 19}) : 0,
                result_size = more ? pick({2, 18}) : value_size;
  const Array matrix(a.heads * (more + result_size) * value_size, type, 0.25);
  const Expansion expansion{matrix.reals(), nullptr, {}, {}, nullptr};
  if (more) a.expansion = &expansion;

  const Rows q(a.batch, a.heads, a.tokens, more + size, type, pick({0, 1}));
  const Rows k(a.batch, a.kv_heads, a.fresh_keys, size, type, pick({0, 1}));
  const Rows v(a.batch, a.kv_heads, a.fresh_keys, value_size, type, pick({0, 1}));
  const Rows y(a.batch, a.heads, a.tokens, result_size, type, false);
  const auto cache = [&](int64_t positions, int64_t width) {
    if (!bytes) return Rows(a.batch, a.kv_heads, positions, width, cache_type, order);
    Rows rows(a.batch, a.kv_heads, positions, (width + kScaleBytes) / 2, kHalf, order);
    rows.reinterpret_as_bytes(isa, a.batch * a.kv_heads * positions);
    return rows;
  };
  const Rows past_k = cache(past, size), past_v = cache(past, value_size);
  const Rows present_k = cache(a.capacity, size), present_v = cache(a.capacity, value_size);
  a.queries = q, a.key.fresh = k, a.value.fresh = v, a.result = y;
  if (a.cached)
    a.key = {k, in_place ? present_k : past_k, present_k},
    a.value = {v, in_place ? present_v : past_v, present_v};

  const Rows cos(a.batch, 1, a.tokens, size / 2, kSingle, false),
      sin(a.batch, 1, a.tokens, size / 2, kSingle, false);
  const bool neighbours = pick({0, 1});
  if (pick({0, 1}))
    a.query_turn = {
        {{size / 2 * 2, pick({0, 1}) == 1, neighbours, neighbours, false}, size % 4 == 0}, cos, sin};
  if (a.tokens == a.fresh_keys && pick({0, 1, 1})) a.key_turn = a.query_turn;
  const std::vector<float> sinks(a.heads, 0.5f);
  if (pick({0, 0, 1})) a.sinks = sinks.data();

  a.tests = pick({0, 0, 1, 2});
  std::vector<int64_t> marks(a.batch * a.keys), bounds(a.tests * a.tokens);
  const int64_t period = pick({7, a.keys});
  for (size_t i = 0; i < marks.size(); ++i) marks[i] = i % period;
  for (int64_t& bound : bounds) bound = pick({0, 3, a.keys / 2, a.keys});
  a.marks = {{a.keys, 0, 0}, marks.data()}, a.bounds = {{0, a.tokens, 1}, bounds.data()};

  Rows bias(a.batch, a.heads, a.tests ? 1 << a.tests : a.tokens, a.keys, type, false);
  Bytes keep(a.batch * a.keys);
  const int64_t left = pick({0, 5, a.keys / 2, a.keys}), right = a.keys - pick({0, 3});
  for (size_t i = 0; i < keep.size(); ++i) keep[i] = int64_t(i) % a.keys >= left;
  for (int64_t i = 0; i < a.batch * bias.batch_stride; ++i) {
    if (i % a.keys >= right) bias.set(i, type == kHalf ? -INFINITY : -1e30);
  }
  if (pick({0, 1})) a.bias = bias;
  if (pick({0, 1})) a.keep = {{a.keys, 0, 0}, keep.data()};
  check(isa, a, y, name);
}

// Against the padded batch, in which `keep` hides the padding.
void check_packed(const Isa& isa, const std::string& name) {
  Attention a{};
  a.batch = pick({1, 3, 12}), a.kv_heads = pick({1, 2}), a.heads = a.kv_heads * pick({1, 2});
  a.keys = a.capacity = a.fresh_keys = a.tokens = pick({1, 9, 60});
  a.causal = pick({0, 1}), a.scoring = {0.5f, 0, -INFINITY, false, false, false};
  const std::vector<int64_t> no_past(a.batch, 0);
  a.past_lengths = no_past.data();
  Bytes keep(a.batch * a.keys);
  for (int64_t b = 0; b < a.batch; ++b) {
    const int64_t first = pick({0, 0, 2}), end = a.keys - pick({0, 0, 5}), hole = pick({-1, -1, 4});
    for (int64_t i = first; i < end; ++i) keep[b * a.keys + i] = i != hole;
  }
  const PackedTokens tokens{keep.data(), a.batch, a.keys};
  const ElementType type = half_if(pick({0, 1}));
  a.tests = pick({0, 2});
  std::vector<int64_t> marks(a.keys), bounds(a.tests * a.tokens);
  std::iota(marks.begin(), marks.end(), 0);
  for (int64_t& bound : bounds) bound = pick({0, 3, a.keys});
  a.marks = {{0, 0, 0}, marks.data()}, a.bounds = {{0, a.tokens, 1}, bounds.data()};
  const Rows bias(a.batch, a.heads, a.tests ? 1 << a.tests : a.tokens, a.keys, type, false);
  if (a.tests || pick({0, 1})) a.bias = bias;
  a.keep = {{a.keys, 0, 0}, keep.data()};

  // One array serves as the queries, the keys and the values.
  Attention packed = a;
  if (pick({0, 1})) packed.keep = {};
  const Rows x(a.batch, a.heads, a.tokens, 16, type, true), y(a.batch, a.heads, a.tokens, 16, type, true);
  const Rows own_x(1, a.heads, tokens.count(), 16, type, true),
      own_y(1, a.heads, tokens.count(), 16, type, true);
  a.queries = a.key.fresh = a.value.fresh = x, a.result = y;
  packed.queries = packed.key.fresh = packed.value.fresh = own_x, packed.result = own_y;
  attend(isa.kernels, a, pool_executor(1));
  std::vector<double> expected;
  for (int64_t i = 0, next = 0; i < a.batch * a.keys; ++i) {
    for (int64_t head = 0; keep[i] && head < a.heads; ++head) {
      std::memcpy(own_x.row(0, head, next).data, x.row(0, head, i).data, x.row_bytes());
      for (const double value : row_of(y, 0, head, i)) expected.push_back(value);
    }
    next += keep[i];
  }
  attend_packed(isa.kernels, packed, tokens, pool_executor(3));
  if (!expected.empty()) judge(isa, name, own_y.values(), expected, type == kHalf ? 1e-3 : 1e-5, type);
}

}  // namespace

void check_attention(const Isa& isa) {
  for (int index = 0; index < 24; ++index) check_packed(isa, "packed attention " + std::to_string(index));
  for (int index = 0; index < 150; ++index)
    check_random(isa, "attention " + std::to_string(index), index >= 120);
}
