// A task is a block of one key head's queries. Where a head has only one block, as in decoding, its keys
// are split into chunks instead. The tasks depend on the sizes alone, so the result does not depend on the
// threads.
#include "layers/attention/attention.h"

#include <cstring>

#include "core/checks.h"
#include "layers/attention/integer.h"
#include "layers/attention/latent.h"
#include "layers/attention/query_block.h"

namespace fuser {
namespace {

constexpr int64_t kChunkKeys = 256;

thread_local Scratch turned_keys;

bool is_in_place(const History& history) { return history.past.data == history.present.data; }

// Calls action(position, bytes) for each run of memory that some positions of one head take.
template <class Action>
void for_runs(const Strided& array, Range positions, Action action) {
  const int64_t run = array.token_stride == array.size ? positions.size() : 1;
  for (int64_t position = positions.begin; position < positions.end; position += run) {
    action(position, size_t(run * array.row_bytes()));
  }
}

void append(const KernelSet& kernels, const Attention& a, const History& history, bool turned, int64_t batch,
            int64_t head, int64_t token) {
  if (!history.present.data || !history.holds(batch, a.batch)) return;
  const Reals x = reading(history.fresh.row(batch, head, token));
  const Results row = history.present.row(batch, head, a.place_of(batch, token));
  const int64_t size = history.fresh.size;
  float* wide = a.has_byte_rows() ? task_scratch.reserve<float>(round_up(size, kRowPadding)) : nullptr;
  const Results y = wide ? into(wide) : row;
  turned ? a.key_turn.apply(kernels, x, y, size, batch, token) : kernels.convert(x, y, size);
  if (wide) kernels.attention.write_byte_row(wide, size, address_of(row, 0));
}

void clear_unused(const Attention& a, const History& history, int64_t batch) {
  if (!a.cached || is_in_place(history) || !history.holds(batch, a.batch)) return;
  for (int64_t head = 0; head < a.kv_heads; ++head) {
    for_runs(history.present, {a.keys_of(batch), a.capacity}, [&](int64_t position, size_t bytes) {
      std::memset(history.present.row(batch, head, position).data, 0, bytes);
    });
  }
}

// Writes the fresh keys, turned, and the fresh values after the past ones, wherever there is a `present`.
// Unless `present` is the memory of `past`, its positions after them become zeros.
void append_fresh(const KernelSet& kernels, const Attention& a, const Executor& executor) {
  if (!a.key.present.data && !a.value.present.data) return;
  // Of several tokens with one place, the last stays. So one task takes all of a head's, in order.
  const int64_t run = a.places ? a.fresh_keys : 1, runs = a.places ? 1 : a.fresh_keys;
  for_rows(executor, a.cached_batch() * a.kv_heads * runs, run * (a.key.fresh.size + a.value.fresh.size),
           [&](Range rows) {
             for (int64_t row = rows.begin; row < rows.end; ++row) {
               const int64_t head = row % a.kv_heads, first = row / a.kv_heads % runs;
               const int64_t batch = row / runs / a.kv_heads;
               for (int64_t token = first; token < first + run; ++token) {
                 append(kernels, a, a.key, a.key_turn.width > 0, batch, head, token);
                 append(kernels, a, a.value, false, batch, head, token);
               }
             }
           });
  for (int64_t batch = 0; batch < a.cached_batch(); ++batch) {
    clear_unused(a, a.key, batch);
    clear_unused(a, a.value, batch);
  }
}

// Copies one head's `positions` from `past` to `present`, as far as they are valid and not already there.
void copy_past(const Attention& a, int64_t batch, int64_t head, Range positions) {
  for (const History* history : {&a.key, &a.value}) {
    if (is_in_place(*history) || !history->holds(batch, a.batch)) continue;
    for_runs(history->past, positions.within({0, a.past_lengths[batch]}),
             [&](int64_t position, size_t bytes) {
               std::memcpy(history->present.row(batch, head, position).data,
                           history->past.row(batch, head, position).data, bytes);
             });
  }
}

// The cost of attending to `keys` keys, in values of light work.
int64_t cost(const Attention& a, int64_t queries, int64_t keys) {
  return std::min(kValuesPerTask, (keys + kRowPadding) * (a.queries.size + a.result.size)) *
         ceil_div(queries, 4);
}

void attend_by_blocks(const KernelSet& kernels, const Attention& a, const Masks& masks,
                      const Executor& executor) {
  const int64_t queries = a.tokens * a.group(), most = kernels.attention.block_queries;
  const int64_t blocks = ceil_div(queries, most);
  copy_past(a, executor);
  for_rows(executor, a.batch * a.kv_heads * blocks, cost(a, most, a.keys), [&](Range tasks) {
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      // Under a causal mask the last queries take longest, so they start first.
      const int64_t head = task / blocks, first = (blocks - 1 - task % blocks) * most;
      const QueryBlock block(kernels, a, masks, head / a.kv_heads, head % a.kv_heads,
                             {first, std::min(queries, first + most)});
      block.attend({0, a.keys}, block.own_partial());
      block.finish(block.own_partial());
    }
  });
}

// Each chunk of the past is copied just before it is read. Whichever task finishes a head's last chunk
// joins them all, first to last.
void attend_by_chunks(const KernelSet& kernels, const Attention& a, const Masks& masks,
                      const Executor& executor) {
  const int64_t queries = a.tokens * a.group(), heads = a.batch * a.kv_heads;
  const int64_t chunks = std::max<int64_t>(1, ceil_div(a.keys, kChunkKeys));
  const int64_t length = round_up(ceil_div(a.keys, chunks), kRowPadding);
  const int64_t size = QueryBlock::partial_size(a, queries), shared = chunks > 1 ? heads * chunks * size : 0;
  float* partials = call_scratch.reserve<float>(shared + heads);
  static_assert(sizeof(std::atomic<int32_t>) == sizeof(float));
  auto* finished = reinterpret_cast<std::atomic<int32_t>*>(partials + shared);
  std::uninitialized_fill_n(finished, heads, 0);

  for_rows(executor, heads * chunks, cost(a, queries, length), [&](Range tasks) {
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const int64_t head = task / chunks, batch = head / a.kv_heads;
      const Range keys{task % chunks * length, (task % chunks + 1) * length};
      copy_past(a, batch, head % a.kv_heads, keys);
      const QueryBlock block(kernels, a, masks, batch, head % a.kv_heads, {0, queries});
      const auto partial = [&](int64_t chunk) {
        return chunks > 1 ? block.partial_at(partials + (head * chunks + chunk) * size) : block.own_partial();
      };
      block.attend(keys, partial(task % chunks));
      if (++finished[head] < chunks) continue;
      for (int64_t chunk = 1; chunk < chunks; ++chunk) block.merge(partial(chunk), partial(0));
      block.finish(partial(0));
    }
  });
}

// A step that overfills a windowed cache runs in a longer one, of which `present` then gets the later part.
void attend_staged(const KernelSet& kernels, const Attention& a, const Executor& executor) {
  Attention staged = a;
  staged.capacity = a.keys;
  Scratch keys, values;
  for (const auto& [rows, memory] :
       {std::pair{&staged.key.present, &keys}, {&staged.value.present, &values}}) {
    rows->data = memory->reserve(a.batch * a.kv_heads * a.keys * rows->row_bytes());
    rows->head_stride = a.keys * rows->size, rows->batch_stride = a.kv_heads * rows->head_stride;
  }
  attend(kernels, staged, executor);
  for_rows(executor, a.batch * a.kv_heads, a.capacity * (a.key.fresh.size + a.value.fresh.size),
           [&](Range heads) {
             for (int64_t i = heads.begin; i < heads.end; ++i) {
               const int64_t batch = i / a.kv_heads, head = i % a.kv_heads, first = a.dropped[batch];
               const int64_t kept = std::min(a.capacity, a.keys - first);
               for (History Attention::* part : {&Attention::key, &Attention::value}) {
                 const Strided &source = (staged.*part).present, &target = (a.*part).present;
                 std::memcpy(target.row(batch, head, 0).data, source.row(batch, head, first).data,
                             kept * target.row_bytes());
                 std::memset(target.row(batch, head, kept).data, 0, (a.capacity - kept) * target.row_bytes());
               }
             }
           });
}

}  // namespace

void copy_past(const Attention& a, const Executor& executor) {
  if (!a.cached || (is_in_place(a.key) && is_in_place(a.value))) return;
  const int64_t values = a.keys * (a.key.fresh.size + a.value.fresh.size);
  for_rows(executor, a.cached_batch() * a.kv_heads, values, [&](Range heads) {
    for (int64_t i = heads.begin; i < heads.end; ++i)
      copy_past(a, i / a.kv_heads, i % a.kv_heads, {0, a.keys});
  });
}

void attend(const KernelSet& kernels, const Attention& given, const Executor& executor) {
  if (given.keys > given.capacity && given.batch > 0) return attend_staged(kernels, given, executor);
  Attention a = given;
  if (a.key_turn.width > 0 && !a.cached) {
    // Turned keys need a place even where no cache keeps them.
    const int64_t size = a.key.fresh.size, head = a.fresh_keys * size;
    void* memory = turned_keys.reserve(a.batch * a.kv_heads * a.fresh_keys * a.key.fresh.row_bytes());
    a.key.present = {{memory, a.key.fresh.type}, {a.kv_heads * head, head, size}, size};
  }
  if (a.places) {
    copy_past(a, executor);
    a.key.past = a.key.present, a.value.past = a.value.present;
  }
  append_fresh(kernels, a, executor);
  if (a.batch == 0 || a.tokens == 0) return copy_past(a, executor);
  (a.expansion ? attend_latent : attend_to_history)(kernels, a, executor);
}

void attend_to_history(const KernelSet& kernels, const Attention& a, const Executor& executor) {
  const Masks masks(kernels.attention, a, executor);
  if (gains_by_integers(kernels, a)) {
    copy_past(a, executor);
    return attend_in_integers(kernels, a, masks, executor);
  }
  const bool one_block = a.tokens * a.group() <= kernels.attention.block_queries;
  // A cache that several tasks read must be copied before any of them starts.
  (one_block && !a.broadcasts_cache() ? attend_by_chunks : attend_by_blocks)(kernels, a, masks, executor);
}

}  // namespace fuser
