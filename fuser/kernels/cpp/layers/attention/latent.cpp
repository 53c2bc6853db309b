// For few queries the matrix is applied to the queries and to the result, and all heads read the latents as
// they are. That triples the work for each pair of a query and a key, so many queries expand the latents
// instead. The choice depends on the sizes alone.
#include "layers/attention/latent.h"

#include "layers/matmul/gemm.h"

namespace fuser {
namespace {

thread_local Scratch head_results;  // The product takes the task's scratch for itself.

// Packed as [batch, tokens, heads * size].
Strided packed(float* memory, int64_t tokens, int64_t heads, int64_t size) {
  return {into(memory), {tokens * heads * size, size, heads * size}, size};
}

class Latent {
 public:
  Latent(const KernelSet& kernels, const Attention& a, const Executor& executor)
      : kernels_(kernels),
        a_(a),
        executor_(executor),
        matrix_(*a.expansion),
        size_(a.value.fresh.size),
        key_size_(a.queries.size - a.key.fresh.size),
        head_rows_(key_size_ + a.result.size) {}

  bool has_few_queries() const {
    const double tokens = a_.tokens, keys = a_.keys, matrix = double(size_) * head_rows_;
    return tokens * (matrix + keys * 2 * size_) <= keys * (matrix + tokens * head_rows_);
  }

  void absorb() const {
    const int64_t shared = a_.key.fresh.size, count = a_.batch * a_.tokens * a_.heads;
    Scratch memory;
    float* start = memory.reserve<float>(count * (2 * size_ + shared));
    Attention inner = a_;
    inner.queries = packed(start, a_.tokens, a_.heads, size_ + shared);
    // A head's rows lie together, as a product takes them.
    inner.result = {into(start + count * (size_ + shared)),
                    {a_.tokens * size_, a_.batch * a_.tokens * size_, size_},
                    size_};
    inner.key_start = a_.value.read();
    inner.query_turn.width = 0;
    for_heads([&](int64_t head, Range rows) { absorb_keys(head, rows, inner.queries); });
    attend_to_history(kernels_, inner, executor_);
    for_heads([&](int64_t head, Range rows) { apply_values(head, rows, inner.result); });
  }

  void expand() const {
    copy_past(a_, executor_);
    Scratch memory;
    const Strided made = packed(memory.reserve<float>(a_.batch * a_.keys * a_.heads * head_rows_), a_.keys,
                                a_.heads, head_rows_);
    for (int64_t b = 0; b < a_.batch; ++b)
      multiply(reading(a_.value.read().row(b, 0, 0)), a_.keys_of(b), made.row(b, 0, 0));

    Attention inner = a_;
    inner.cached = false, inner.kv_heads = a_.heads;
    inner.key_start = made, inner.key_start.size = key_size_;
    inner.key = {a_.key.read(), {}, {}}, inner.key.fresh.head_stride = 0;
    inner.value = {{from<void>(made, key_size_), made, a_.result.size}, {}, {}};
    attend_to_history(kernels_, inner, executor_);
  }

 private:
  // The rows are those of all sequences and tokens.
  template <class Task>
  void for_heads(Task task) const {
    const int64_t rows = a_.batch * a_.tokens, parts = ceil_div(rows, kOtherRows);
    for_rows(executor_, a_.heads * parts, size_ * head_rows_, [&](Range tasks) {
      for (int64_t i = tasks.begin; i < tasks.end; ++i)
        task(i / parts, Range{0, rows}.piece(i % parts, parts));
    });
  }

  // Calls action(floats, place among `rows`, count) for a few of the matrix's rows at a time.
  template <class Action>
  void for_matrix(Range rows, float* room, Action action) const {
    for (int64_t first = rows.begin; first < rows.end; first += kMatrixRows) {
      const int64_t count = std::min<int64_t>(kMatrixRows, rows.end - first);
      const Reals stored = from(matrix_.rows, first * size_);
      const bool is_ready = stored.data && stored.type == ElementType::kFloat32;
      if (stored.data && !is_ready) kernels_.convert(stored, into(room), count * size_);
      for (int64_t i = 0; i < count && !stored.data; ++i)
        kernels_.matmul.gather(matrix_.layout, matrix_.tiles, first + i, into(room + i * size_));
      action(is_ready ? static_cast<const float*>(stored.data) : room, first - rows.begin, count);
    }
  }

  // A query's first features become a latent's worth, and its last ones stay.
  void absorb_keys(int64_t head, Range rows, const Strided& absorbed) const {
    const int64_t size = a_.queries.size, stride = absorbed.token_stride;
    float* room = task_scratch.reserve<float>(kMatrixRows * size_ + (rows.size() + 1) * size);
    float *queries = room + kMatrixRows * size_, *spare = queries + rows.size() * size;
    float* results = static_cast<float*>(absorbed.row(0, head, rows.begin).data);
    for (int64_t i = 0; i < rows.size(); ++i) {
      const int64_t row = rows.begin + i;
      a_.read_query(kernels_, row / a_.tokens, head, row % a_.tokens, queries + i * size, spare);
      std::fill_n(results + i * stride, size_, 0.0f);
      std::copy(queries + i * size + key_size_, queries + (i + 1) * size, results + i * stride + size_);
    }
    const int64_t first = head * head_rows_;
    for_matrix({first, first + key_size_}, room, [&](const float* matrix, int64_t place, int64_t count) {
      kernels_.attention.add_rows({queries + place, rows.size(), size}, {matrix, count, size_}, size_,
                                  results, stride);
    });
  }

  void apply_values(int64_t head, Range rows, const Strided& mixed) const {
    const int64_t first = head * head_rows_ + key_size_, size = a_.result.size;
    const float* latents = static_cast<float*>(mixed.row(0, head, rows.begin).data);
    float* results = head_results.reserve<float>(rows.size() * size);
    if (matrix_.tiles && first % kTileN == 0) {
      multiply_tiles(floats(latents), rows.size(), {first, first + size}, into(results), Accuracy::kExact,
                     kThisThread);
    } else {
      float* room = task_scratch.reserve<float>(kMatrixRows * size_);
      for_matrix({first, first + size}, room, [&](const float* matrix, int64_t place, int64_t count) {
        kernels_.attention.dot_rows({latents, rows.size(), size_}, {matrix, count, size_}, size_,
                                    into(results + place), size);
      });
    }
    for (int64_t row = rows.begin; row < rows.end; ++row, results += size)
      kernels_.convert(floats(results), a_.result.row(row / a_.tokens, head, row % a_.tokens), size);
  }

  // `columns` start a tile.
  void multiply_tiles(Reals x, int64_t count, Range columns, Results y, Accuracy accuracy,
                      const Executor& executor) const {
    if (count == 0) return;
    const Problem problem{matrix_.layout, count, ceil_div(columns.size(), kTileN), accuracy};
    const Member member{columns.size(), y};
    const uint8_t* tiles = matrix_.tiles + columns.begin / kTileN * matrix_.layout.tile_bytes;
    gemm(*matrix_.isa, problem, make_plan(*matrix_.isa, problem, std::nullopt, std::nullopt),
         {x, tiles, {}, &member}, executor);
  }

  // The keys and values of `count` latents.
  void multiply(Reals latents, int64_t count, Results made) const {
    const int64_t width = a_.heads * head_rows_, parts = ceil_div(count, kOtherRows);
    if (matrix_.tiles) return multiply_tiles(latents, count, {0, width}, made, matrix_.accuracy, executor_);
    for_rows(executor_, a_.heads * parts, size_ * head_rows_, [&](Range tasks) {
      float* room = task_scratch.reserve<float>((kMatrixRows + kOtherRows) * size_);
      float* wide = room + kMatrixRows * size_;
      for (int64_t i = tasks.begin; i < tasks.end; ++i) {
        const Range rows = Range{0, count}.piece(i % parts, parts);
        const int64_t first = i / parts * head_rows_;
        kernels_.convert(from(latents, rows.begin * size_), into(wide), rows.size() * size_);
        for_matrix({first, first + head_rows_}, room, [&](const float* matrix, int64_t place, int64_t some) {
          kernels_.attention.dot_rows({wide, rows.size(), size_}, {matrix, some, size_}, size_,
                                      from(made, rows.begin * width + first + place), width);
        });
      }
    });
  }

  const KernelSet& kernels_;
  const Attention& a_;
  const Executor& executor_;
  const Expansion& matrix_;
  const int64_t size_;                  // of a latent
  const int64_t key_size_, head_rows_;  // the features that the matrix makes of a key, and of a whole head
};

}  // namespace

void attend_latent(const KernelSet& kernels, const Attention& a, const Executor& executor) {
  const Latent latent(kernels, a, executor);
  latent.has_few_queries() ? latent.absorb() : latent.expand();
}

}  // namespace fuser
