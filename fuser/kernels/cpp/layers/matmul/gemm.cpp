// The loops around strip.h, from the outside in:
//
//   pass        as many rows as fit the scratch memory; their activations are prepared once
//   task        a part of K, a block of rows and a range of tiles, of both members if they are gate and up
#include "layers/matmul/gemm.h"

#include <cstring>

#include "layers/matmul/strip.h"

namespace fuser {
namespace {

constexpr int64_t kPassBytes = 32 << 20;  // of prepared activations and partial sums

// Where some columns start: among those of the tiles at hand, and among all the members' unpadded ones.
struct FirstColumn {
  int64_t in_tiles, unpadded;
};

// Calls action(member, columns, first) for each member that has a part in `tiles`, with its own columns.
template <class Action>
void for_members(const Operands& operands, Range tiles, Action action) {
  const Range columns{tiles.begin * kTileN, tiles.end * kTileN};
  int64_t start = 0, unpadded = 0;
  for (const Member* member = operands.members; start < columns.end; ++member) {
    const Range own = Range{columns.begin - start, columns.end - start}.within({0, member->n});
    if (own.size() > 0)
      action(*member, own, FirstColumn{start + own.begin - columns.begin, unpadded + own.begin});
    start += round_up(member->n, kTileN);
    unpadded += member->n;
  }
}

// Writes the results of some rows and tiles. A gated product has the up member's sums for the same tiles in
// `up`.
void write_results(const MatmulKernels& kernels, const Operands& operands, Range rows, Range tiles,
                   const float* sums, const float* up, int64_t stride) {
  for_members(operands, tiles, [&](const Member& member, Range columns, FirstColumn first) {
    const int64_t at = rows.begin * member.n + columns.begin;
    const Reals bias = from(operands.bias, first.unpadded);
    kernels.finish({rows.size(), columns.size(), sums + first.in_tiles,
                    operands.gated ? up + first.in_tiles : nullptr, stride, bias,
                    operands.gated ? from(bias, member.n) : Reals{}, operands.activation,
                    from(operands.residual, at), from(member.result, at), member.n});
  });
}

// Where write_results will put the first member's part of some rows and tiles.
Destination destination_of(const Operands& operands, Range rows, Range tiles) {
  Destination found{};
  for_members(operands, tiles, [&](const Member& member, Range columns, FirstColumn) {
    if (found.result.data) return;
    const int64_t at = rows.begin * member.n + columns.begin;
    found = {reading(from(member.result, at)), from(operands.residual, at), columns.size(), member.n};
  });
  return found;
}

class Product {
 public:
  Product(const Isa& isa, const Problem& problem, const Plan& plan, const Operands& operands,
          const Executor& executor)
      : isa_(isa),
        layout_(problem.layout),
        tiles_(problem.tiles),
        plan_(plan),
        operands_(operands),
        executor_(executor),
        kernel_(kernel_for(isa, layout_, problem.accuracy, plan.algorithm)),
        groups_(ceil_div(layout_.k, kernel_.group)),
        row_bytes_(record_row_bytes(kernel_, layout_.k)),
        halves_(operands.gated ? 2 : 1) {}

  void run(Range rows) {
    const int64_t partial_bytes = plan_.split_k > 1 ? plan_.split_k * tiles_ * kTileN * sizeof(float) : 0;
    const int64_t fitting = std::max<int64_t>(kernel_.rows, kPassBytes / (row_bytes_ + partial_bytes));
    const int64_t passes = ceil_div(rows.size(), fitting), most = ceil_div(rows.size(), passes);
    for (int64_t pass = 0; pass < passes; ++pass) {
      rows_ = {rows.begin + pass * most, std::min(rows.end, rows.begin + (pass + 1) * most)};
      const int64_t record_bytes = round_up(most * row_bytes_, kCacheLine);
      records_ = call_scratch.reserve(record_bytes + most * partial_bytes);
      partials_ = reinterpret_cast<float*>(records_ + record_bytes);
      if (prepare()) {
        multiply();
        if (plan_.split_k > 1) reduce();
      } else {
        // Only this kernel treats NaN, Inf and the ends of the range as IEEE arithmetic does.
        const Problem exact{layout_, rows_.size(), tiles_, Accuracy::kExact};
        Product(isa_, exact, {Algorithm::kPanel, plan_.split_k, plan_.tasks}, operands_, executor_)
            .run(rows_);
      }
    }
  }

 private:
  // From here on, rows are counted from the start of the pass. A band is the rows of one register tile.
  Range all_bands() const { return {0, ceil_div(rows_.size(), kernel_.rows)}; }

  Range rows_of(Range bands) const {
    return {bands.begin * kernel_.rows, std::min(rows_.size(), bands.end * kernel_.rows)};
  }

  int64_t tasks_for(int64_t values, int64_t units) const {
    return std::clamp<int64_t>(values / kValuesPerTask, 1, std::min(units, plan_.tasks));
  }

  bool prepare() const {
    std::atomic<bool> ordinary{true};
    const int64_t k = layout_.k, tasks = tasks_for(rows_.size() * k, all_bands().size());
    for_each(executor_, tasks, [&](int64_t task) {
      const Windows* windows = operands_.windows;
      const Results own = into(operands_.norm || windows ? task_scratch.reserve<float>(k) : nullptr);
      const Range bands = all_bands().piece(task, tasks);
      for (int64_t band = bands.begin; band < bands.end; ++band) {
        const Range rows = rows_of({band, band + 1});
        uint8_t* records = records_ + rows.begin * row_bytes_;
        for (int64_t row = rows.begin; row < rows.end; ++row, records += kernel_.record_bytes) {
          const Reals values = windows ? windows->read(operands_.activations, rows_.begin + row, own.data)
                                       : from(operands_.activations, (rows_.begin + row) * k);
          if (operands_.norm) isa_.kernels.norm.normalize(*operands_.norm, values, {}, {}, own, k);
          const int64_t stride = rows.size() * kernel_.record_bytes;
          if (!kernel_.prepare(kernel_, operands_.norm ? reading(own) : values, k, records, stride))
            ordinary = false;
        }
      }
    });
    return ordinary;
  }

  void multiply() const {
    const int64_t blocks = ceil_div(all_bands().size(), kBlockRows / kernel_.rows), width = tiles_ / halves_;
    const int64_t panels = ceil_div(width, kernel_.tiles);
    const int64_t ranges = std::min(panels, ceil_div(plan_.tasks, blocks * plan_.split_k));
    for_each(executor_, plan_.split_k * blocks * ranges, [&](int64_t task) {
      const Range own = Range{0, panels}.piece(task % ranges, ranges);
      const Range rows = rows_of(all_bands().piece(task / ranges % blocks, blocks));
      const int64_t part = task / ranges / blocks, strips = ceil_div(own.size() * kernel_.tiles, kStripTiles);
      uint8_t* scratch = task_scratch.reserve(kPanelBytes + 2 * kStripFloats * sizeof(float));
      const Strip strip{kernel_,    layout_,     records_ + rows.begin * row_bytes_,
                        row_bytes_, rows.size(), Range{0, groups_}.piece(part, plan_.split_k),
                        scratch};
      for (int64_t index = 0; index < strips; ++index) {
        const Range some = own.piece(index, strips);
        const Range tiles{some.begin * kernel_.tiles, std::min(width, some.end * kernel_.tiles)};
        multiply_strip(strip, part, rows, tiles, reinterpret_cast<float*>(scratch + kPanelBytes));
      }
    });
  }

  void multiply_strip(const Strip& strip, int64_t part, Range rows, Range tiles, float* sums) const {
    const Range in_result{rows_.begin + rows.begin, rows_.begin + rows.end};
    for (int64_t half = 0; half < halves_; ++half) {
      const int64_t first = half * tiles_ / 2 + tiles.begin;
      float* own = sums + half * kStripFloats;
      const bool last = half + 1 == halves_ && plan_.split_k == 1;
      strip.multiply(operands_.weight + first * layout_.tile_bytes, tiles.size(), own,
                     last ? destination_of(operands_, in_result, tiles) : Destination{});
      if (plan_.split_k == 1) continue;
      for (int64_t row = rows.begin; row < rows.end; ++row, own += kStripStride) {
        std::memcpy(partial(part, row) + first * kTileN, own, tiles.size() * kTileN * sizeof(float));
      }
    }
    if (plan_.split_k > 1) return;
    write_results(isa_.kernels.matmul, operands_, in_result, tiles, sums, sums + kStripFloats, kStripStride);
  }

  // Parts are added first to last, whichever threads computed them.
  void reduce() const {
    const int64_t columns = tiles_ * kTileN;
    const int64_t tasks = tasks_for(plan_.split_k * rows_.size() * columns, rows_.size());
    for_each(executor_, tasks, [&](int64_t task) {
      const Range rows = Range{0, rows_.size()}.piece(task, tasks);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        float* __restrict total = partial(0, row);
        for (int64_t part = 1; part < plan_.split_k; ++part) {
          const float* __restrict next = partial(part, row);
          for (int64_t i = 0; i < columns; ++i) total[i] += next[i];
        }
        write_results(isa_.kernels.matmul, operands_, {rows_.begin + row, rows_.begin + row + 1},
                      {0, tiles_ / halves_}, total, total + columns / 2, 0);
      }
    });
  }

  float* partial(int64_t part, int64_t row) const {
    return partials_ + (part * rows_.size() + row) * tiles_ * kTileN;
  }

  const Isa& isa_;
  const Layout& layout_;
  const int64_t tiles_;
  const Plan plan_;
  const Operands& operands_;
  const Executor& executor_;
  const Kernel kernel_;
  const int64_t groups_;
  const int64_t row_bytes_;
  const int64_t halves_;  // of the weight, which a task takes the same tiles of

  Range rows_{};  // of the current pass
  uint8_t* records_ = nullptr;
  float* partials_ = nullptr;  // [split_k, rows, tiles * kTileN]
};

}  // namespace

void gemm(const Isa& isa, const Problem& problem, const Plan& plan, const Operands& operands,
          const Executor& executor) {
  if (problem.m > 0 && problem.tiles > 0) Product(isa, problem, plan, operands, executor).run({0, problem.m});
}

}  // namespace fuser
