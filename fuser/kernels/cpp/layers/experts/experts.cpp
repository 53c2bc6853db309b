// The choices of a pass of rows are sorted by expert, and cut into blocks. Three rounds of tasks follow:
//
//   prepare   the rows become records, which are copied into the blocks
//   inward    a block and a strip of gate and up. Their gating goes straight into records for down
//   outward   a strip of down, for every block in turn. One task thus owns its columns of the result
#include "layers/experts/experts.h"

#include <cstring>

#include "layers/matmul/strip.h"

namespace fuser {
namespace {

// Of records. The more rows a pass has, the more of them share each reading of an expert.
constexpr int64_t kPassBytes = 64 << 20;
constexpr int64_t kPassRows = 4096;
// A strip is made of these, so that its columns are whole groups of down's input.
constexpr int64_t kUnitTiles = 2;

thread_local Scratch row_scratch;

// Choices of one expert.
struct Block {
  int64_t expert, rows;
  const int64_t* choices;  // each a row times the choices of a row, plus the choice's number
  int64_t inputs, inners;  // where its records start, for gate and up, and for down
};

struct Records {
  uint8_t* first;
  int64_t stride;
};

// One of an expert's two products, with a kernel for few rows and one for many.
class Product {
 public:
  // Only a `careful` one treats NaN, Inf and the ends of the range as IEEE arithmetic does.
  Product(const Isa& isa, const Matrices& matrices, bool careful)
      : isa_(isa), matrices_(matrices), tiles_(ceil_div(matrices.n, kTileN)) {
    const Layout& layout = matrices.layout;
    const Accuracy accuracy = careful ? Accuracy::kExact : matrices.accuracy;
    const ElementType type = layout.bits == 16 ? ElementType::kFloat16 : ElementType::kFloat32;
    for (const Algorithm algorithm : {Algorithm::kStream, Algorithm::kPanel}) {
      kernels_[int(algorithm)] = holds_floats(layout) ? isa.kernels.experts.floats(type, algorithm)
                                                      : kernel_for(isa, layout, accuracy, algorithm);
    }
    panel_rows_ = holds_floats(layout) ? kernels_[0].rows + 1
                  : careful            ? 1
                                       : tuning_of(isa).panel_rows[int(accuracy)];
  }

  const Kernel& kernel(int64_t rows) const { return kernels_[rows >= panel_rows_]; }
  int64_t row_bytes(int64_t rows) const { return record_row_bytes(kernel(rows), matrices_.layout.k); }

  // How many tasks it is worth, for so many blocks with so many rows in all.
  int64_t tasks(int64_t blocks, int64_t rows, int64_t halves) const {
    const Problem problem{matrices_.layout, ceil_div(rows, blocks), blocks * tiles_ * halves,
                          matrices_.accuracy};
    return make_plan(isa_, problem, std::nullopt, 1).tasks;
  }

  // The number of strips, a multiple of `parts` if there are tiles enough.
  int64_t strips(int64_t parts) const {
    return std::min(units(), round_up(ceil_div(tiles_, kStripTiles), parts));
  }

  Range columns(int64_t strip, int64_t strips) const {
    const Range some = Range{0, units()}.piece(strip, strips);
    return Range{some.begin * kUnitTiles * kTileN, some.end * kUnitTiles * kTileN}.within({0, matrices_.n});
  }

  // Where the records of one of a block's `rows` rows lie, from a column on.
  Records records_of(uint8_t* records, int64_t rows, int64_t row, int64_t column) const {
    const Kernel& own = kernel(rows);
    const int64_t band = row - row % own.rows;
    const int64_t stride = std::min<int64_t>(own.rows, rows - band) * own.record_bytes;
    return {records + band * row_bytes(rows) + (row - band) * own.record_bytes + column / own.group * stride,
            stride};
  }

  // By some columns of the block's expert, among `tiles`.
  void multiply(const uint8_t* records, const Block& block, const uint8_t* tiles, Range columns,
                uint8_t* panel, float* sums) const {
    const Layout& layout = matrices_.layout;
    const Kernel& own = kernel(block.rows);
    const Strip strip{
        own, layout, records, row_bytes(block.rows), block.rows, {0, ceil_div(layout.k, own.group)}, panel};
    const int64_t first = block.expert * tiles_ + columns.begin / kTileN;
    strip.multiply(tiles + first * layout.tile_bytes, ceil_div(columns.size(), kTileN), sums, {});
  }

 private:
  int64_t units() const { return ceil_div(tiles_, kUnitTiles); }

  const Isa& isa_;
  const Matrices& matrices_;
  int64_t tiles_;
  Kernel kernels_[2];  // by Algorithm
  int64_t panel_rows_;
};

const float* bias_of(const Matrices& matrices, int64_t expert, Range columns) {
  return matrices.bias ? matrices.bias + expert * matrices.n + columns.begin : nullptr;
}

class Pass {
 public:
  Pass(const Isa& isa, const Experts& experts, const Routed& routed, const Executor& executor, bool careful)
      : isa_(isa),
        experts_(experts),
        routed_(routed),
        executor_(executor),
        inward_(isa, experts.gate, careful),
        outward_(isa, experts.down, careful) {}

  int64_t most_rows() const {
    const int64_t bytes = inward_.row_bytes(kBlockRows) + outward_.row_bytes(kBlockRows);
    return std::clamp<int64_t>(kPassBytes / bytes / routed_.chosen, 1, kPassRows);
  }

  // False if a kernel declined some value. Nothing has been written then.
  bool run(Range rows) {
    rows_ = rows;
    sort();
    ordinary_ = true;
    prepare();
    if (ordinary_) inward();
    if (ordinary_) outward();
    return ordinary_;
  }

 private:
  void sort() {
    const Range all{rows_.begin * routed_.chosen, rows_.end * routed_.chosen};
    std::vector<int64_t> places(experts_.count + 1);
    for (int64_t i = all.begin; i < all.end; ++i) ++places[routed_.ids[i] + 1];
    choices_.resize(all.size());
    blocks_.clear();
    int64_t bytes = 0;
    for (int64_t expert = 0; expert < experts_.count; ++expert) {
      const Range own{places[expert], places[expert + 1] += places[expert]};
      // All blocks but the last are whole bands.
      const int64_t parts = ceil_div(own.size(), kBlockRows);
      for (int64_t first = own.begin, rows; first < own.end; first += rows) {
        rows = std::min(own.end - first, round_up(ceil_div(own.size(), parts), kMaxRows));
        const int64_t inners = bytes + round_up(rows * inward_.row_bytes(rows), kCacheLine);
        blocks_.push_back({expert, rows, &choices_[first], bytes, inners});
        bytes = inners + round_up(rows * outward_.row_bytes(rows), kCacheLine);
      }
    }
    for (int64_t i = all.begin; i < all.end; ++i) choices_[places[routed_.ids[i]]++] = i;
    records_ = call_scratch.reserve(bytes);
  }

  // Calls `action` for each index below `count`, on this thread if the work is worth only one task.
  template <class Action>
  void share(int64_t tasks, int64_t count, Action action) const {
    if (tasks > 1) return for_each(executor_, count, action);
    for (int64_t index = 0; index < count; ++index) action(index);
  }

  // A row is quantized once, for the kernel of a usual block. Only another kernel's blocks do it again.
  void prepare() {
    const int64_t k = experts_.gate.layout.k, usual_rows = choices_.size() / blocks_.size();
    const Kernel& usual = inward_.kernel(usual_rows);
    const int64_t size = usual.record_bytes, row_bytes = ceil_div(k, usual.group) * size;
    uint8_t* prepared = row_scratch.reserve(rows_.size() * row_bytes);
    for_rows(executor_, rows_.size(), k, [&](Range some) {
      for (int64_t row = some.begin; row < some.end; ++row) {
        if (!usual.prepare(usual, from(routed_.x, (rows_.begin + row) * k), k, prepared + row * row_bytes,
                           size))
          ordinary_ = false;
      }
    });
    if (!ordinary_) return;
    share(int64_t(choices_.size()) * k / kValuesPerTask, blocks_.size(), [&](int64_t index) {
      const Block& block = blocks_[index];
      const Kernel& own = inward_.kernel(block.rows);
      for (int64_t row = 0; row < block.rows; ++row) {
        auto [place, stride] = inward_.records_of(records_ + block.inputs, block.rows, row, 0);
        const int64_t source = row_of(block, row);
        if (own.prepare == usual.prepare) {
          for (int64_t at = 0; at < row_bytes; at += size, place += stride)
            std::memcpy(place, prepared + source * row_bytes + at, size);
        } else if (!own.prepare(own, from(routed_.x, (rows_.begin + source) * k), k, place, stride)) {
          ordinary_ = false;
        }
      }
    });
  }

  void inward() {
    const Matrices &gate = experts_.gate, &up = experts_.up;
    const int64_t blocks = blocks_.size(), tasks = inward_.tasks(blocks, choices_.size(), up.tiles ? 2 : 1);
    const int64_t strips = inward_.strips(ceil_div(tasks, blocks));
    share(tasks, blocks * strips, [&](int64_t index) {
      const Block& block = blocks_[index / strips];
      const Range columns = inward_.columns(index % strips, strips);
      uint8_t* panel = task_scratch.reserve(kPanelBytes + 2 * kStripFloats * sizeof(float));
      float *gates = reinterpret_cast<float*>(panel + kPanelBytes), *ups = gates + kStripFloats;
      const uint8_t* records = records_ + block.inputs;
      inward_.multiply(records, block, gate.tiles, columns, panel, gates);
      if (up.tiles) inward_.multiply(records, block, up.tiles, columns, panel, ups);
      const Kernel& next = outward_.kernel(block.rows);
      const float *gate_bias = bias_of(gate, block.expert, columns),
                  *up_bias = bias_of(up, block.expert, columns);
      for (int64_t row = 0; row < block.rows; ++row, gates += kStripStride, ups += kStripStride) {
        isa_.kernels.experts.gate(experts_.gating, {gates, gate_bias}, {up.tiles ? ups : nullptr, up_bias},
                                  experts_.weights_first ? weight_of(block, row) : 1, gates, columns.size());
        const Records inner = outward_.records_of(records_ + block.inners, block.rows, row, columns.begin);
        if (!next.prepare(next, floats(gates), columns.size(), inner.first, inner.stride)) ordinary_ = false;
      }
    });
  }

  void outward() const {
    const Matrices& down = experts_.down;
    const int64_t tasks = outward_.tasks(blocks_.size(), choices_.size(), 1), strips = outward_.strips(tasks);
    share(tasks, strips, [&](int64_t strip) {
      const Range columns = outward_.columns(strip, strips);
      const int64_t width = columns.size(), total_bytes = rows_.size() * width * sizeof(float);
      uint8_t* panel = task_scratch.reserve(kPanelBytes + kStripFloats * sizeof(float) + total_bytes);
      float *sums = reinterpret_cast<float*>(panel + kPanelBytes), *totals = sums + kStripFloats;
      std::memset(totals, 0, total_bytes);
      for (const Block& block : blocks_) {
        outward_.multiply(records_ + block.inners, block, down.tiles, columns, panel, sums);
        const float* bias = bias_of(down, block.expert, columns);
        for (int64_t row = 0; row < block.rows; ++row) {
          float* total = totals + row_of(block, row) * width;
          isa_.kernels.experts.add({sums + row * kStripStride, bias},
                                   experts_.weights_first ? 1 : weight_of(block, row), total, width);
        }
      }
      for (int64_t row = rows_.begin; row < rows_.end; ++row, totals += width)
        isa_.kernels.convert(floats(totals), from(routed_.y, row * down.n + columns.begin), width);
    });
  }

  // Counted from the start of the pass.
  int64_t row_of(const Block& block, int64_t row) const {
    return block.choices[row] / routed_.chosen - rows_.begin;
  }

  float weight_of(const Block& block, int64_t row) const {
    return load_scalar(routed_.weights, block.choices[row]);
  }

  const Isa& isa_;
  const Experts& experts_;
  const Routed& routed_;
  const Executor& executor_;
  const Product inward_, outward_;

  Range rows_{};
  std::vector<int64_t> choices_;  // by expert, and then in order
  std::vector<Block> blocks_;
  uint8_t* records_ = nullptr;
  std::atomic<bool> ordinary_{true};
};

void run_passes(const Isa& isa, const Experts& experts, const Routed& routed, const Executor& executor,
                Range rows, bool careful) {
  Pass pass(isa, experts, routed, executor, careful);
  const int64_t passes = ceil_div(rows.size(), pass.most_rows());
  for (int64_t index = 0; index < passes; ++index) {
    const Range some = rows.piece(index, passes);
    if (!pass.run(some)) run_passes(isa, experts, routed, executor, some, true);
  }
}

}  // namespace

Layout float_layout(int64_t k, ElementType type) {
  const int64_t depth = round_up(k, kFloatGroup), bytes = bytes_of(type, depth * kTileN);
  return {k, int(8 * bytes_of(type, 1)), depth, ZeroPoint::kNone, ScaleType::kFloat32, bytes, 0, bytes, {}};
}

void run_experts(const Isa& isa, const Experts& experts, const Routed& routed, const Executor& executor) {
  if (routed.rows == 0) return;
  if (routed.chosen > 0) return run_passes(isa, experts, routed, executor, {0, routed.rows}, false);
  std::memset(routed.y.data, 0, bytes_of(routed.y.type, routed.rows * experts.down.n));
}

}  // namespace fuser
