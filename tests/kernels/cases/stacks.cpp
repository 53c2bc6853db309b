// Products with the matrices of a stack, against one product with all of them. products.cpp checks that one.
#include "cases.h"
#include "layers/matmul/gemm.h"

using namespace fuser;

namespace {

Bytes random_weight(const Layout& layout, int64_t tiles) {
  Bytes blob(tiles * layout.tile_bytes);
  for (uint8_t& byte : blob) byte = uint8_t(random_bits());
  for (size_t at = layout.code_bytes; at < blob.size(); at += layout.code_bytes + layout.trailer_bytes) {
    for (int lane = 0; lane < kTileN; ++lane) store(&blob[at + 4 * lane], float(uniform(0.05, 0.1)));
  }
  return blob;
}

void check_stack(const Isa& isa, int64_t matrices, int64_t m, int64_t n, int64_t places, ElementType type) {
  const Layout layout = make_layout(70, 4, 32, ZeroPoint::kNone, ScaleType::kFloat32);
  const int64_t columns = matrices * n, tiles = ceil_div(columns, kTileN), sources = pick({1, places});
  const Bytes weight = random_weight(layout, tiles);
  const Array activations(sources * m * layout.k, type);
  Array all(sources * m * columns, type), result(places * m * n, type);
  const Member member{columns, all.results()};
  const Problem problem{layout, sources * m, tiles, Accuracy::kExact};
  gemm(isa, problem, make_plan(isa, problem, std::nullopt, std::nullopt),
       {activations.reals(), weight.data(), {}, &member}, pool_executor(3));

  std::vector<Pick> picks;
  std::vector<double> expected;
  for (int64_t place = 0; place < places; ++place) {
    const Pick& own = picks.emplace_back(Pick{int64_t(random_bits() % matrices), place % sources, place});
    for (int64_t i = 0; i < m * n; ++i)
      expected.push_back(all[(own.source * m + i / n) * columns + own.matrix * n + i % n]);
  }
  stack_gemm(isa, {layout, Accuracy::kExact, m, n, weight.data(), activations.reals(), result.results()},
             picks, pool_executor(3));
  judge(isa, "a stack of " + std::to_string(matrices), result.values(), expected, 1e-5, type);
}

}  // namespace

void check_stacks(const Isa& isa) {
  for (int i = 0; i < 24; ++i) {
    const int64_t matrices = pick({1, 3, 9}), m = pick({1, 2, 7}), n = pick({1, 16, 21, 40});
    check_stack(isa, matrices, m, n, pick({1, 2, 12}), half_if(i % 2));
  }
  check_stack(isa, 2, 500, 9, 7, kSingle);  // more rows for one matrix than are copied together
}
