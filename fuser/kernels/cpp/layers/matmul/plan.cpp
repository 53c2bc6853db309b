#include "layers/matmul/plan.h"

#include <algorithm>
#include <atomic>
#include <cmath>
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

SharedTuning& shared_tuning(const Isa& isa) {
  static SharedTuning* const all = new SharedTuning[isa_count()];  // a session may run while the process ends
  return all[isa.index];
}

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

using std::to_string;

Layout make_layout(int64_t k, int64_t bits, int64_t block_size, ZeroPoint zero_point, ScaleType scale_type) {
  in_range("K", k, 1, kMaxDimension);
  if (bits < 2 || bits == 7 || bits > 8)
    throw Error("bits must be 2, 3, 4, 5, 6 or 8, got " + to_string(bits));
  in_range("block_size", block_size, bits % 2 ? 32 : 16, kMaxBlockSize);
  if (block_size & (block_size - 1)) {
    throw Error("block_size must be a power of two, got " + to_string(block_size));
  }
  const int64_t real = scale_type == ScaleType::kFloat32 ? 4 : 2;
  const int64_t zero = zero_point == ZeroPoint::kNone ? 0 : zero_point == ZeroPoint::kPacked ? 1 : real;
  const int64_t code_bytes = block_size * bits / 8 * kTileN, trailer_bytes = (real + zero) * kTileN;
  const int64_t tile_bytes = ceil_div(k, block_size) * (code_bytes + trailer_bytes);
  return {k, int(bits), block_size, zero_point, scale_type, code_bytes, trailer_bytes, tile_bytes, {}};
}

Layout with_codebook(Layout layout, const float* levels) {
  if (layout.bits != 4 || layout.zero_point != ZeroPoint::kNone)
    throw Error("a codebook needs 4 bits and no zero points");
  Codebook& book = layout.codebook;
  book.used = book.whole = true;
  for (int code = 0; code < kCodebookLevels; ++code) {
    const float level = book.levels[code] = levels[code];
    if (!(std::fabs(level) <= kLargestLevel)) {
      throw Error("the levels of a codebook must be from -" + to_string(kLargestLevel) + " to " +
                  to_string(kLargestLevel));
    }
    book.whole &= level == float(int(level)) && level >= -128 && level <= 127;
    book.bytes[code] = uint8_t(int(level) + 128);
  }
  return layout;
}

Layout with_code_norm(Layout layout, int64_t norm) {
  if (layout.bits != 8 || layout.block_size < 32)
    throw Error("code_norm needs 8 bits, in blocks of 32 or more");
  layout.code_norm = int(in_range("code_norm", norm, 1, 512));
  return layout;
}

void check_weight_size(const Layout& layout, int64_t tiles, int64_t bytes) {
  // By division, as the product may overflow.
  if (bytes % layout.tile_bytes == 0 && bytes / layout.tile_bytes == tiles) return;
  throw Error("W must hold " + to_string(tiles) + " tiles of " + to_string(layout.tile_bytes) +
              " bytes, got " + to_string(bytes) + " bytes");
}

Tuning tuning_of(const Isa& isa) {
  const SharedTuning& shared = shared_tuning(isa);
  return {{shared.panel_rows[0], shared.panel_rows[1], shared.panel_rows[2]}, shared.split_depth};
}

void set_tuning(const Isa& isa, const Tuning& tuning) {
  for (int64_t rows : tuning.panel_rows) in_range("panel_rows", rows, 1, kMaxDimension);
  in_range("split_depth", tuning.split_depth, 1, kMaxDimension);
  shared_tuning(isa).assign(tuning);
}

Plan make_plan(const Isa& isa, const Problem& problem, std::optional<Algorithm> algorithm,
               std::optional<int64_t> split_k) {
  const Tuning tuning = tuning_of(isa);
  const int64_t k = problem.layout.k, tasks = tasks_worth(problem);
  if (!algorithm) {
    // Only a panel kernel gains from a norm, which 5 and 6 bits have by their width, and so pays sooner.
    const Layout& layout = problem.layout;
    const bool bounded = layout.code_norm || (layout.bits > 4 && layout.bits < 8 && layout.block_size >= 32);
    const int64_t worth = bounded && problem.accuracy == Accuracy::kInt8 ? 2 : 1;
    algorithm = problem.m * worth >= tuning.panel_rows[int(problem.accuracy)] ? Algorithm::kPanel
                                                                              : Algorithm::kStream;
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
