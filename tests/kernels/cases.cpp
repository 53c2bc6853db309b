// Runs every kernel of the named instruction sets against double precision, for builds that Python cannot
// load: under sanitizers, or for another architecture. The cases are in cases/. See .ci/kernels.
#include "cases.h"

#include <cstdio>

#include "core/checks.h"

namespace {

int checks = 0, failures = 0;

// Relative L2 error; infinite if a NaN or an Inf differs.
double error_of(const std::vector<double>& actual, const std::vector<double>& expected) {
  double difference = 0, norm = 1e-300;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (std::isfinite(expected[i])) {
      difference += std::pow(actual.at(i) - expected[i], 2);
      norm += std::pow(expected[i], 2);
    } else if (std::isnan(expected[i]) ? !std::isnan(actual.at(i)) : actual.at(i) != expected[i]) {
      return INFINITY;
    }
  }
  return std::sqrt(difference / norm);
}

}  // namespace

void judge(const fuser::Isa& isa, const std::string& what, const std::vector<double>& actual,
           const std::vector<double>& expected, double tolerance, fuser::ElementType type) {
  const double error = error_of(actual, expected);
  ++checks;
  if (error < tolerance + (type == kHalf ? 0x1p-11 : 0)) return;
  ++failures;
  std::printf("%s, %s: error %g\n", isa.name, what.c_str(), error);
}

int main(int argc, char** argv) try {
  for (int named = 1; named < argc; ++named) {
    for (const auto check : {check_products, check_stacks, check_experts, check_rowwise, check_attention,
                             check_integer_attention, check_recurrences, check_convolutions}) {
      random_bits.seed(2024);
      check(fuser::isa_named(argv[named]));
    }
  }
  std::printf("%d checks, %d failed\n", checks, failures);
  return failures > 0 || argc < 2;
} catch (const fuser::Error& error) {
  std::printf("cannot run: %s\n", error.what());
  return 2;
}
