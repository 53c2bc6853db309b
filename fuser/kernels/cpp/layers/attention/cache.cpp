#include "layers/attention/attention.h"

#include <cstring>

namespace fuser {
namespace {

bool is_in_place(const History& history) { return history.past.data == history.present.data; }

// Calls action(position, bytes) for each run of memory that some positions of one head take.
template <class Action>
void for_runs(const Strided& array, Range positions, Action action) {
  const int64_t run = array.token_stride == array.size ? positions.size() : 1;
  for (int64_t position = positions.begin; position < positions.end; position += run) {
    action(position, size_t(run * array.row_bytes()));
  }
}

void append(const KernelSet& kernels, const Attention& a, const History& history, bool turned,
            int64_t batch, int64_t head, int64_t token) {
  if (!history.present.data || !history.holds(batch, a.batch)) return;
  const Reals x = reading(history.fresh.row(batch, head, token));
  const Results y = history.present.row(batch, head, a.past_lengths[batch] + token);
  if (!turned) return kernels.convert(x, y, history.fresh.size);
  kernels.rotary.rotate(a.rotary, x, reading(a.cos.row(batch, 0, token)), reading(a.sin.row(batch, 0, token)),
                        y, history.fresh.size);
}

void clear_unused(const Attention& a, const History& history, int64_t batch) {
  if (!a.cached || is_in_place(history) || !history.holds(batch, a.batch)) return;
  for (int64_t head = 0; head < a.kv_heads; ++head) {
    for_runs(history.present, {a.keys_of(batch), a.capacity}, [&](int64_t position, size_t bytes) {
      std::memset(history.present.row(batch, head, position).data, 0, bytes);
    });
  }
}

}  // namespace

void append_fresh(const KernelSet& kernels, const Attention& a, const Executor& executor) {
  if (!a.key.present.data && !a.value.present.data) return;
  for_rows(executor, a.cached_batch() * a.kv_heads * a.fresh_keys, a.key.fresh.size + a.value.fresh.size,
           [&](Range rows) {
             for (int64_t row = rows.begin; row < rows.end; ++row) {
               const int64_t head = row % a.kv_heads, token = row / a.kv_heads % a.fresh_keys;
               const int64_t batch = row / a.fresh_keys / a.kv_heads;
               append(kernels, a, a.key, a.rotary.width > 0, batch, head, token);
               append(kernels, a, a.value, false, batch, head, token);
             }
           });
  for (int64_t batch = 0; batch < a.cached_batch(); ++batch) {
    clear_unused(a, a.key, batch);
    clear_unused(a, a.value, batch);
  }
}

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

void copy_past(const Attention& a, const Executor& executor) {
  if (!a.cached || (is_in_place(a.key) && is_in_place(a.value))) return;
  const int64_t values = (a.keys - a.fresh_keys) * (a.key.fresh.size + a.value.fresh.size);
  for_rows(executor, a.cached_batch() * a.kv_heads, values, [&](Range heads) {
    for (int64_t i = heads.begin; i < heads.end; ++i)
      copy_past(a, i / a.kv_heads, i % a.kv_heads, {0, a.keys});
  });
}

}  // namespace fuser
