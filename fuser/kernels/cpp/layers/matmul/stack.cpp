#include "layers/matmul/gemm.h"

#include <cstring>
#include <tuple>

namespace fuser {
namespace {

// The most rows that are copied together. Enough that reading the matrix again for the next costs little.
constexpr int64_t kGroupRows = 8 * kBlockRows;
// A product worth this many tasks has all the threads to itself. Smaller ones run side by side, if there
// are enough of them.
constexpr int64_t kTasksAlone = 8;
constexpr int64_t kFewestSideBySide = 4;

thread_local Scratch group_scratch;

// Picks of one matrix, which make one product.
class Group {
 public:
  Group(const Isa& isa, const Stack& stack, const Pick* picks, int64_t count)
      : isa_(isa),
        stack_(stack),
        picks_(picks),
        count_(count),
        first_tile_(picks->matrix * stack.n / kTileN),
        skipped_(picks->matrix * stack.n % kTileN),
        plan_(make_plan(isa, problem(), std::nullopt, std::nullopt)) {}

  bool is_small() const { return plan_.tasks < kTasksAlone; }

  // Rows that lie together are read, and written, where they are.
  void multiply(const Executor& executor) const {
    const int64_t m = stack_.m, n = stack_.n, k = stack_.layout.k, width = skipped_ + n;
    const int64_t in = bytes_of(stack_.activations.type, 1), out = bytes_of(stack_.result.type, 1);
    const bool gathers = !is_run(&Pick::source), scatters = skipped_ || !is_run(&Pick::place);
    const int64_t gathered = gathers ? round_up(count_ * m * k * in, kCacheLine) : 0;
    uint8_t* scratch = group_scratch.reserve(gathered + (scatters ? count_ * m * width * out : 0));

    Reals rows = from(stack_.activations, picks_->source * m * k);
    if (gathers) {
      rows.data = scratch;
      for (int64_t i = 0; i < count_; ++i) {
        const Reals batch = from(stack_.activations, picks_[i].source * m * k);
        std::memcpy(scratch + i * m * k * in, batch.data, m * k * in);
      }
    }
    Member member{width, from(stack_.result, picks_->place * m * n)};
    if (scatters) member.result.data = scratch + gathered;
    const uint8_t* weight = stack_.weight + first_tile_ * stack_.layout.tile_bytes;
    gemm(isa_, problem(), plan_, {rows, weight, {}, &member}, executor);
    for (int64_t row = 0; scatters && row < count_ * m; ++row) {
      const Results place = from(stack_.result, (picks_[row / m].place * m + row % m) * n);
      std::memcpy(place.data, from(member.result, row * width + skipped_).data, n * out);
    }
  }

 private:
  Problem problem() const {
    return {stack_.layout, count_ * stack_.m, ceil_div(skipped_ + stack_.n, kTileN), stack_.accuracy};
  }

  bool is_run(int64_t Pick::* batch) const {
    for (int64_t i = 1; i < count_; ++i) {
      if (picks_[i].*batch != picks_[0].*batch + i) return false;
    }
    return true;
  }

  const Isa& isa_;
  const Stack& stack_;
  const Pick* picks_;
  int64_t count_;
  int64_t first_tile_;
  int64_t skipped_;  // the columns of the first tile that belong to earlier matrices
  Plan plan_;
};

}  // namespace

void stack_gemm(const Isa& isa, const Stack& stack, std::vector<Pick>& picks, const Executor& executor) {
  if (stack.m == 0 || stack.n == 0) return;
  std::sort(picks.begin(), picks.end(), [](const Pick& a, const Pick& b) {
    return std::tie(a.matrix, a.place) < std::tie(b.matrix, b.place);
  });
  const int64_t total = picks.size(), most = std::max<int64_t>(1, kGroupRows / stack.m);
  std::vector<Group> small;
  for (int64_t first = 0, count; first < total; first += count) {
    count = 1;
    while (count < most && first + count < total && picks[first + count].matrix == picks[first].matrix)
      ++count;
    const Group group(isa, stack, &picks[first], count);
    if (group.is_small()) {
      small.push_back(group);
    } else {
      group.multiply(executor);
    }
  }
  if (int64_t(small.size()) < kFewestSideBySide) {
    for (const Group& group : small) group.multiply(executor);
    return;
  }
  // A product of one row takes about as long as light work on a quarter of its weights.
  for_rows(executor, small.size(), ceil_div(stack.m * stack.n * stack.layout.k, 4), [&](Range some) {
    for (int64_t index = some.begin; index < some.end; ++index) small[index].multiply(kThisThread);
  });
}

}  // namespace fuser
