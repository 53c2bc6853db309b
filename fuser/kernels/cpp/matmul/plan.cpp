#include "matmul/plan.h"

#include <algorithm>
#include <atomic>
#include <thread>

namespace fuser {
namespace {

// A rough model of cost in cycles, which only sets the number of tasks.
constexpr double kProductsPerCycle[3] = {14, 20, 40};  // by Accuracy
constexpr double kBytesPerCycle = 10;
constexpr double kTaskCycles = 12000;  // less than this does not pay for handing it to another thread
constexpr int64_t kTasksPerProcessor = 4;

// Sessions read these while `tune` may write them; any mixture of old and new is a valid tuning.
struct SharedTuning {
  std::atomic<int64_t> panel_rows[3], split_depth;

  SharedTuning() { assign(Tuning{}); }

  void assign(const Tuning& tuning) {
    std::copy_n(tuning.panel_rows, 3, panel_rows);
    split_depth = tuning.split_depth;
  }
};

SharedTuning tunings[kIsaCount];

// A power of two, which the usual numbers of threads divide.
int64_t tasks_worth(const Problem& problem) {
  static const int64_t most = kTasksPerProcessor * std::clamp(std::thread::hardware_concurrency(), 2u, 128u);
  const double products = double(problem.m) * double(problem.layout.k) * kTileN;
  const double tile_cycles = products / kProductsPerCycle[int(problem.accuracy)] +
                             double(problem.layout.tile_bytes) / kBytesPerCycle;
  const double worth = tile_cycles * double(problem.tiles) / kTaskCycles;
  int64_t tasks = 1;
  while (tasks < most && double(2 * tasks) <= worth) tasks *= 2;
  return std::min(tasks, most);
}

}  // namespace

Tuning tuning_of(const Isa& isa) {
  const SharedTuning& shared = tunings[isa.index];
  return {{shared.panel_rows[0], shared.panel_rows[1], shared.panel_rows[2]}, shared.split_depth};
}

void set_tuning(const Isa& isa, const Tuning& tuning) {
  for (int64_t rows : tuning.panel_rows) in_range("panel_rows", rows, 1, kMaxDimension);
  in_range("split_depth", tuning.split_depth, 1, kMaxDimension);
  tunings[isa.index].assign(tuning);
}

Plan make_plan(const Isa& isa, const Problem& problem, std::optional<Algorithm> algorithm,
               std::optional<int64_t> split_k) {
  const Tuning tuning = tuning_of(isa);
  const int64_t k = problem.layout.k, tasks = tasks_worth(problem);
  if (!algorithm) {
    algorithm =
        problem.m >= tuning.panel_rows[int(problem.accuracy)] ? Algorithm::kPanel : Algorithm::kStream;
  }
  if (!split_k) {
    const int64_t unsplit = std::max<int64_t>(1, problem.tiles * ceil_div(problem.m, kBlockRows));
    split_k = std::min(tasks / unsplit, k / tuning.split_depth);
    // An even number of parts evens out an odd number of tiles.
    if (*split_k > 1) *split_k -= *split_k % 2;
  }
  return {*algorithm, std::clamp<int64_t>(*split_k, 1, ceil_div(k, 32)), tasks};
}

}  // namespace fuser
