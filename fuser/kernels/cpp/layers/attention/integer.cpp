// Each head's keys and values are rounded once, for all its blocks of queries. A head or a block that
// integers would spoil is computed in floats.
#include "layers/attention/integer.h"

#include <vector>

#include "core/checks.h"

namespace fuser {
namespace {

constexpr int64_t kLeastQueries = 64, kLeastKeys = 48;

// With so many heads of so few queries, a task is a whole head, whose codes then stay in its core's cache.
constexpr int64_t kManyHeads = 24, kFewQueries = 512;

CodedHead head_of(const Attention& a, int64_t batch, int64_t kv_head, Range keys, float* codes) {
  return {positions_of(a.key.read(), batch, kv_head), positions_of(a.value.read(), batch, kv_head),
          keys.begin, keys.end, codes};
}

// The result has no codes if the head stays in floats.
CodedHead encode(const KernelSet& kernels, const Attention& a, const Masks& masks, int64_t index,
                 float* codes) {
  const int64_t batch = index / a.kv_heads, kv_head = index % a.kv_heads, group = a.group();
  Range keys{0, 0};
  for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    for (int64_t token = 0; token < a.tokens; ++token) {
      const MaskSummary summary = masks.summary(batch, head, token);
      keys = hull(keys, Range{summary.begin, summary.end}.within(existing_keys(a, batch, token)));
    }
  }
  if (keys.size() < kLeastKeys) return {};

  // Where the queries are also the keys, those of the padding stay out of the sample.
  const int64_t first = a.first_query(batch);
  Range tokens = Range{keys.begin - first, keys.end - first}.within({0, a.tokens});
  if (a.tokens != a.fresh_keys || tokens.size() == 0) tokens = {0, a.tokens};
  const int64_t count = std::min<int64_t>(kSampleRows, tokens.size() * group);
  const int64_t width = round_up(a.queries.size, kRowPadding);
  float* sample =
      task_scratch.reserve<float>(kSampleRows * (2 * width + round_up(a.result.size, kRowPadding)));
  float* work = sample + kSampleRows * width;
  std::fill(sample, work, 0.0f);
  for (int64_t i = 0; i < count; ++i) {
    a.read_query(kernels, batch, kv_head * group + i % group,
                 tokens.begin + (2 * i + 1) * tokens.size() / (2 * count), sample + i * width, work);
  }
  const CodedHead head = head_of(a, batch, kv_head, keys, codes);
  return kernels.attention.integer.encode(head, {sample, count, width}, a.scoring.scale, work) ? head
                                                                                               : CodedHead{};
}

// Some tokens of the first of a key head's rows in `array`, which has `heads` for each key head.
Upcoming upcoming(const Attention& a, const Strided& array, int64_t heads, int64_t index, Range tokens) {
  if (index >= a.batch * a.kv_heads || tokens.size() == 0) return {};
  Positions positions = positions_of(array, index / a.kv_heads, index % a.kv_heads * heads);
  positions.rows = from(positions.rows, tokens.begin * positions.stride);
  return {positions, tokens.size()};
}

// While one of a head's blocks is computed, the thread fetches its next block, and a part of its next head.
void look_ahead(const Attention& a, int64_t index, Range queries, CodedHead& head) {
  const bool is_last = queries.end >= a.tokens * a.group();
  const int64_t first = is_last ? 0 : queries.end / a.group();
  const Range tokens{first, std::min(a.tokens, first + queries.size() / a.group())};
  head.upcoming[0] = upcoming(a, a.queries, a.group(), index + is_last, tokens);
  head.upcoming[1] = upcoming(a, a.result, a.group(), index + is_last, tokens);
  head.upcoming[2] = upcoming(a, a.key.read(), 1, index + 1, queries.within({0, a.keys}));
  head.upcoming[3] = upcoming(a, a.value.read(), 1, index + 1, queries.within({0, a.keys}));
}

}  // namespace

bool gains_by_integers(const KernelSet& kernels, const Attention& a) {
  return a.in_integers && kernels.attention.integer.attend && a.key_start.size == 0 &&
         a.tokens * a.group() >= kLeastQueries && a.keys >= kLeastKeys;
}

void attend_in_integers(const KernelSet& kernels, const Attention& a, const Masks& masks,
                        const Executor& executor) {
  const int64_t heads = a.batch * a.kv_heads, queries = a.tokens * a.group();
  const int64_t most = kernels.attention.block_queries, blocks = ceil_div(queries, most);
  const int64_t size = kernels.attention.integer.size(head_of(a, 0, 0, {0, a.keys}, nullptr));
  const auto attend_block = [&](int64_t index, const CodedHead& head, int64_t first) {
    const QueryBlock block(kernels, a, masks, index / a.kv_heads, index % a.kv_heads,
                           {first, std::min(queries, first + most)});
    if (!head.codes || !block.attend(head, block.own_partial()))
      block.attend({0, a.keys}, block.own_partial());
    block.finish(block.own_partial());
  };
  thread_local Scratch codes;
  if (heads >= kManyHeads && queries <= kFewQueries) {
    return for_each(executor, heads, [&](int64_t index) {
      CodedHead head = encode(kernels, a, masks, index, codes.reserve<float>(size));
      for (int64_t first = 0; first < queries; first += most) {
        look_ahead(a, index, {first, first + most}, head);
        attend_block(index, head, first);
      }
    });
  }
  float* shared = codes.reserve<float>(heads * size);
  std::vector<CodedHead> coded(heads);
  for_each(executor, heads,
           [&](int64_t index) { coded[index] = encode(kernels, a, masks, index, shared + index * size); });
  for_rows(executor, heads * blocks, a.keys * (a.queries.size + a.result.size), [&](Range tasks) {
    // Under a causal mask the last queries take longest, so they start first.
    for (int64_t task = tasks.begin; task < tasks.end; ++task)
      attend_block(task / blocks, coded[task / blocks], (blocks - 1 - task % blocks) * most);
  });
}

}  // namespace fuser
