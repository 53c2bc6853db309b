#include "core/isa.h"

#include <array>
#include <cstdlib>

#include "core/checks.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace fuser {
namespace {

struct Features {
  bool avx2 = false, avxvnni = false, avx512vnni = false, dotprod = false;
};

Features detect() {
  Features found;
#if defined(__x86_64__)
  const auto has = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
  unsigned a = 0, b = 0, c = 0, d = 0, saved_state = 0;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return found;
  __asm__("xgetbv" : "=a"(saved_state), "=d"(d) : "c"(0));  // which registers the system preserves
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return found;
  found.avx2 = has(saved_state, 0x06) && has(b, bit_AVX2);
  found.avx512vnni = found.avx2 && has(saved_state, 0xE0) &&
                     has(b, bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ) &&
                     has(c, bit_AVX512VNNI);
  constexpr unsigned kAvxVnni = 1 << 4;
  found.avxvnni = found.avx2 && a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, kAvxVnni);
#ifdef FUSER_EMULATE_VNNI
  found.avxvnni = found.avx2;
#endif
#elif defined(__aarch64__) && defined(__linux__)
  found.dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  int value = 0;
  size_t size = sizeof value;
  found.dotprod = sysctlbyname("hw.optional.arm.FEAT_DotProd", &value, &size, nullptr, 0) == 0 && value;
#endif
  return found;
}

// Best first.
std::array<Isa, kIsaCount> survey() {
  const char* unbuilt = "it was not built, being for another architecture or a newer compiler";
  std::array<Isa, kIsaCount> all{{{0, "avx512vnni", unbuilt, {}},
                                  {1, "avxvnni", unbuilt, {}},
                                  {2, "avx2", unbuilt, {}},
                                  {3, "neon", unbuilt, {}},
                                  {4, "portable", nullptr, portable_kernels()}}};
  [[maybe_unused]] const Features has = detect();
  // Even the function that lists a set's kernels is compiled for that set.
  [[maybe_unused]] const auto offer = [](Isa& isa, bool runs, KernelSet (*kernels)(), const char* lack) {
    isa.obstacle = runs ? nullptr : lack;
    if (runs) isa.kernels = kernels();
  };
#ifdef FUSER_HAS_AVXVNNI
  offer(all[1], has.avxvnni, avxvnni_kernels, "this processor lacks AVX-VNNI");
#endif
#ifdef FUSER_HAS_AVX512VNNI
  offer(all[0], has.avx512vnni, avx512vnni_kernels, "this processor lacks AVX-512 VNNI");
#endif
#ifdef FUSER_HAS_AVX2
  offer(all[2], has.avx2, avx2_kernels, "this processor lacks AVX2, FMA or F16C");
#endif
#ifdef FUSER_HAS_NEON
  offer(all[3], has.dotprod, neon_kernels, "this processor lacks NEON's dot product");
#endif
  return all;
}

const std::array<Isa, kIsaCount>& all_isas() {
  static const std::array<Isa, kIsaCount> all = survey();
  return all;
}

}  // namespace

const Isa& isa_named(std::string_view name) {
  for (const Isa& isa : all_isas()) {
    if (name != isa.name) continue;
    if (isa.obstacle) throw Error(isa.obstacle);
    return isa;
  }
  std::string known;
  for (const Isa& isa : all_isas()) known += (known.empty() ? "" : ", ") + std::string(isa.name);
  throw Error("it is not one of " + known);
}

const Isa& default_isa() {
  const char* pinned = std::getenv("ONNX_FUSER_ISA");
  if (pinned && *pinned) {
    try {
      return isa_named(pinned);
    } catch (const Error& error) {
      throw Error("ONNX_FUSER_ISA=" + std::string(pinned) + " cannot run: " + error.what());
    }
  }
  for (const Isa& isa : all_isas()) {
    if (!isa.obstacle) return isa;
  }
  return all_isas().back();
}

}  // namespace fuser
