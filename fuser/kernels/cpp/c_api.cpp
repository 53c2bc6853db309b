#include "c_api.h"

#include <cstdio>

#include "layers/matmul/gemm.h"

using namespace fuser;

namespace {

template <class Action>
const char* guarded(Action action) noexcept {
  thread_local char message[512];
  try {
    action();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "out of memory";
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof message, "%s", error.what());
    return message;
  }
}

Problem checked(const FuserProblem& given) {
  const bool has_codebook = in_range("zero_point", given.zero_point, 0, 3) == 3;
  const Layout layout = make_layout(given.k, given.bits, given.block_size,
                                    has_codebook ? ZeroPoint::kNone : ZeroPoint(given.zero_point),
                                    ScaleType(in_range("scale_type", given.scale_type, 0, 2)));
  return {has_codebook ? with_codebook(layout, given.codebook) : layout,
          in_range("M", given.m, 0, kMaxDimension),
          ceil_div(in_range("N", given.n, 0, kMaxDimension), kTileN),
          Accuracy(in_range("accuracy", given.accuracy, 0, 2))};
}

Plan completed(const Isa& isa, const Problem& problem, const FuserPlan& given) {
  std::optional<Algorithm> algorithm;
  std::optional<int64_t> split_k;
  if (in_range("algorithm", given.algorithm, -1, 1) >= 0) algorithm = Algorithm(given.algorithm);
  if (in_range("split_k", given.split_k, 0, kMaxDimension) > 0) split_k = given.split_k;
  return make_plan(isa, problem, algorithm, split_k);
}

}  // namespace

int fuser_abi_version() { return FUSER_ABI_VERSION; }

const char* fuser_check_isa(const char* isa) {
  return guarded([&] { isa_named(isa); });
}

const char* fuser_default_isa(const char** isa) {
  return guarded([&] { *isa = default_isa().name; });
}

const char* fuser_get_tuning(const char* isa, FuserTuning* tuning) {
  return guarded([&] {
    const Tuning now = tuning_of(isa_named(isa));
    *tuning = {{now.panel_rows[0], now.panel_rows[1], now.panel_rows[2]}, now.split_depth};
  });
}

const char* fuser_set_tuning(const char* isa, const FuserTuning* tuning) {
  return guarded([&] {
    if (!tuning) return set_tuning(isa_named(isa), Tuning{});
    const int64_t* rows = tuning->panel_rows;
    set_tuning(isa_named(isa), {{rows[0], rows[1], rows[2]}, tuning->split_depth});
  });
}

const char* fuser_plan(const char* isa, const FuserProblem* problem, FuserPlan* plan) {
  return guarded([&] {
    const Plan made = completed(isa_named(isa), checked(*problem), *plan);
    *plan = {int64_t(made.algorithm), made.split_k};
  });
}

const char* fuser_matmul(const char* isa, const FuserProblem* problem, const FuserPlan* plan,
                         const void* activations, const uint8_t* weight, int64_t weight_bytes,
                         const float* bias, void* result, int64_t threads) {
  return guarded([&] {
    const Isa& named = isa_named(isa);
    const Problem product = checked(*problem);
    check_weight_size(product.layout, product.tiles, weight_bytes);
    const auto type = ElementType(in_range("element_type", problem->element_type, 0, 1));
    const Member member{problem->n, {result, type}};
    const Operands operands{{activations, type}, weight, floats(bias), &member};
    gemm(named, product, completed(named, product, *plan), operands,
         pool_executor(in_range("threads", threads, 1, 1024)));
  });
}
