// The loops around the micro-kernels, from the outside in:
//
//   pass        as many rows as fit the scratch memory; their activations are prepared once
//   task        a part of K, a block of rows and a range of tiles
//   strip       up to kStripTiles tiles, whose sums stay in cache until they are stored
//   span        a panel's depth of K, or all of it for a stream kernel
//   tile        unpacked here, for a panel kernel
//   rows        one register tile
#include "matmul/gemm.h"

#include <cstring>

#include "core/scratch.h"

namespace fuser {
namespace {

constexpr int64_t kPassBytes = 32 << 20;  // of prepared activations and partial sums
constexpr int64_t kStripBytes = kBlockRows * kStripStride * sizeof(float);

// Rows a multiple of 2 KB apart would crowd a block's activations into a few of L2's sets.
int64_t staggered(int64_t row_bytes) { return row_bytes % 2048 ? row_bytes : row_bytes + 1024; }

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
        kernel_(problem.accuracy == Accuracy::kExact
                    ? isa.kernels.product.exact(layout_, plan.algorithm)
                    : isa.kernels.product.integer(layout_, problem.accuracy, plan.algorithm)),
        groups_(ceil_div(layout_.k, kernel_.group)),
        row_bytes_(staggered(groups_ * kernel_.record_bytes)),
        value_bytes_(operands.half ? 2 : 4) {}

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
        // Integers cannot carry NaN or Inf, and a zero point applied to a sum turns Inf into NaN.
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
    const auto* activations = static_cast<const uint8_t*>(operands_.activations);
    const int64_t tasks = tasks_for(rows_.size() * layout_.k, all_bands().size());
    for_each(executor_, tasks, [&](int64_t task) {
      const Range bands = all_bands().piece(task, tasks);
      for (int64_t band = bands.begin; band < bands.end; ++band) {
        const Range rows = rows_of({band, band + 1});
        uint8_t* records = records_ + rows.begin * row_bytes_;
        for (int64_t row = rows.begin; row < rows.end; ++row, records += kernel_.record_bytes) {
          const uint8_t* values = activations + (rows_.begin + row) * layout_.k * value_bytes_;
          if (!kernel_.prepare(values, operands_.half, layout_.k, records,
                               rows.size() * kernel_.record_bytes)) {
            ordinary = false;
          }
        }
      }
    });
    return ordinary;
  }

  void multiply() const {
    const int64_t blocks = ceil_div(all_bands().size(), kBlockRows / kernel_.rows);
    const int64_t ranges = std::min(tiles_, ceil_div(plan_.tasks, blocks * plan_.split_k));
    for_each(executor_, plan_.split_k * blocks * ranges, [&](int64_t task) {
      const Range tiles = Range{0, tiles_}.piece(task % ranges, ranges);
      const Range rows = rows_of(all_bands().piece(task / ranges % blocks, blocks));
      const int64_t part = task / ranges / blocks, strips = ceil_div(tiles.size(), kStripTiles);
      uint8_t* scratch = task_scratch.reserve(kPanelBytes + kStripBytes);
      for (int64_t strip = 0; strip < strips; ++strip) {
        multiply_strip(part, rows, tiles.piece(strip, strips), scratch);
      }
    });
  }

  void multiply_strip(int64_t part, Range rows, Range tiles, uint8_t* scratch) const {
    auto* sums = reinterpret_cast<float*>(scratch + kPanelBytes);
    const size_t width = tiles.size() * kTileN * sizeof(float);
    for (int64_t r = 0; r < rows.size(); ++r) std::memset(sums + r * kStripStride, 0, width);

    const Range depth = Range{0, groups_}.piece(part, plan_.split_k);
    const int64_t spans = kernel_.unpack ? ceil_div(depth.size(), kernel_.panel_groups) : 1;
    for (int64_t index = 0; index < spans; ++index) {
      const Range groups = depth.piece(index, spans);
      const int64_t first = offset_of(groups.begin), after = offset_of(groups.end);
      const int64_t trailer = trailer_of(groups.begin);
      for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
        const uint8_t* base = operands_.weight + tile * layout_.tile_bytes;
        // What is unpacked next: this depth of the next tile, or the next depth of the strip's first.
        const int64_t upcoming = tile + 1 < tiles.end ? layout_.tile_bytes + first
                                 : index + 1 < spans  ? after - (tile - tiles.begin) * layout_.tile_bytes
                                                      : layout_.tile_bytes + offset_of(depth.begin);
        const Span span{&layout_,      base + first, base + trailer,
                        groups.size(), scratch,      reinterpret_cast<uintptr_t>(base) + upcoming};
        if (kernel_.unpack) kernel_.unpack(span, scratch);
        multiply_span(span, after - first, groups.begin, rows, sums + (tile - tiles.begin) * kTileN);
      }
    }

    for (int64_t row = rows.begin; row < rows.end; ++row, sums += kStripStride) {
      if (plan_.split_k == 1) {
        store(sums, row, tiles);
      } else {
        std::memcpy(partial(part, row) + tiles.begin * kTileN, sums, width);
      }
    }
  }

  void multiply_span(Span span, int64_t packed_bytes, int64_t first_group, Range rows, float* sums) const {
    const int64_t prefetched = span.groups * kPanelPrefetchLines * kCacheLine;
    for (int64_t row = rows.begin; row < rows.end; row += kernel_.rows) {
      const int64_t count = std::min<int64_t>(kernel_.rows, rows.end - row);
      const uint8_t* records = records_ + row * row_bytes_ + first_group * count * kernel_.record_bytes;
      kernel_.multiply[count - 1](span, records, sums + (row - rows.begin) * kStripStride);
      // The bands share out the prefetching of the next span; once it is covered, they aim at L1.
      packed_bytes -= prefetched;
      span.upcoming = packed_bytes > 0 ? span.upcoming + prefetched : reinterpret_cast<uintptr_t>(span.panel);
    }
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
        store(total, row, {0, tiles_});
      }
    });
  }

  // Writes one row of some tiles to the members that they belong to.
  void store(const float* sums, int64_t row, Range tiles) const {
    const Range columns{tiles.begin * kTileN, tiles.end * kTileN};
    const auto* biases = static_cast<const uint8_t*>(operands_.bias);
    int64_t start = 0, unpadded_start = 0;
    for (const Member* member = operands_.members; start < columns.end; ++member) {
      const Range shared{std::max(start, columns.begin), std::min(start + member->n, columns.end)};
      if (shared.size() > 0) {
        const int64_t column = shared.begin - start;
        const void* bias =
            biases ? biases + (unpadded_start + column) * (operands_.half_bias ? 2 : 4) : nullptr;
        void* out =
            static_cast<uint8_t*>(member->result) + ((rows_.begin + row) * member->n + column) * value_bytes_;
        isa_.kernels.product.store(sums + (shared.begin - columns.begin), shared.size(), bias,
                                   operands_.half_bias, out, operands_.half);
      }
      start += round_up(member->n, kTileN);
      unpadded_start += member->n;
    }
  }

  float* partial(int64_t part, int64_t row) const {
    return partials_ + (part * rows_.size() + row) * tiles_ * kTileN;
  }

  // Where in its tile a group's codes, and its block's trailer, lie.
  int64_t offset_of(int64_t group) const {
    const int64_t step = group * kernel_.group;
    return step * layout_.bits * kTileN / 8 + step / layout_.block_size * layout_.trailer_bytes;
  }

  int64_t trailer_of(int64_t group) const {
    const int64_t block = group * kernel_.group / layout_.block_size;
    return block * (layout_.code_bytes + layout_.trailer_bytes) + layout_.code_bytes;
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
  const int64_t value_bytes_;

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
