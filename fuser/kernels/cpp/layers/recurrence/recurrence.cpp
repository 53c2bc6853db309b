#include "layers/recurrence/recurrence.h"

#include "core/checks.h"

namespace fuser {
namespace {

// Heads that read the same keys share work within a task, as long as their states stay in the L2 cache and
// there are tasks enough.
int64_t spans_of_a_key_head(const Recurrence& r) {
  constexpr int64_t kStateValues = 48 * 1024, kLeastTasks = 16;
  const int64_t group = r.heads / r.key_heads,
                to_fit = ceil_div(group * r.key_size * r.value_size, kStateValues);
  return std::min(group, std::max(to_fit, ceil_div(kLeastTasks, r.batch * r.key_heads)));
}

}  // namespace

void recur(const KernelSet& kernels, const Recurrence& r, const Executor& executor) {
  if (r.batch == 0) return;
  const int64_t rows = r.batch * r.tokens, width = r.heads * r.value_size;
  // A norm over several heads has to wait for all of them.
  float* unfinished = nullptr;
  if (r.norm_size > r.value_size) {
    const bool in_place = r.y.type == ElementType::kFloat32;
    unfinished = in_place ? static_cast<float*>(r.y.data) : call_scratch.reserve<float>(rows * width);
  }

  const int64_t group = r.heads / r.key_heads, spans = spans_of_a_key_head(r), most = ceil_div(group, spans);
  const int64_t work = std::min(most * r.key_size * r.value_size, kValuesPerTask) *
                       std::clamp<int64_t>(r.tokens, 1, kValuesPerTask);
  for_rows(executor, r.batch * r.key_heads * spans, work, [&](Range tasks) {
    float* scratch = task_scratch.reserve<float>(kernels.recurrence.room(r, most));
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const int64_t first = task / spans % r.key_heads * group;
      const Range heads = Range{first, first + group}.piece(task % spans, spans);
      const HeadSpan span{task / spans / r.key_heads, heads.begin, heads.size()};
      kernels.recurrence.advance(r, span, unfinished, scratch);
    }
  });

  if (!unfinished) return;
  for_rows(executor, rows, width, [&](Range some) {
    for (int64_t row = some.begin; row < some.end; ++row) {
      if (r.kept && !r.kept[row]) continue;
      for (int64_t column = 0; column < width; column += r.norm_size)
        kernels.recurrence.finish(r, row / r.tokens, row % r.tokens, column,
                                  unfinished + row * width + column, r.norm_size);
    }
  });
}

}  // namespace fuser
