#include "core/isa.h"

#include <array>
#include <cstdlib>
#include <cstring>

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

struct InstructionSet {
  const char* name;
  KernelSet (*kernels)();  // the build makes it null where the compiler lacks the set
  bool Features::* needs;
  const char* lack;
};

// Best first.
constexpr InstructionSet kSets[] = {
    {"avx512vnni", FUSER_AVX512VNNI_KERNELS, &Features::avx512vnni, "this processor lacks AVX-512 VNNI"},
    {"avxvnni", FUSER_AVXVNNI_KERNELS, &Features::avxvnni, "this processor lacks AVX-VNNI"},
    {"avx2", FUSER_AVX2_KERNELS, &Features::avx2, "this processor lacks AVX2, FMA or F16C"},
    {"neon", FUSER_NEON_KERNELS, &Features::dotprod, "this processor lacks NEON's dot product"},
    {"portable", portable_kernels, nullptr, nullptr}};

using Isas = std::array<Isa, std::size(kSets)>;

Isas survey() {
  const char* unbuilt = "it was not built, being for another architecture or a newer compiler";
  const Features has = detect();
  Isas all;
  for (int index = 0; index < isa_count(); ++index) {
    const InstructionSet& set = kSets[index];
    const char* obstacle = !set.kernels ? unbuilt : set.needs && !(has.*set.needs) ? set.lack : nullptr;
    // Even the function that lists a set's kernels is compiled for that set.
    all[index] = {index, set.name, obstacle, obstacle ? KernelSet{} : set.kernels()};
  }
  return all;
}

const Isas& all_isas() {
  static const Isas all = survey();
  return all;
}

}  // namespace

int isa_count() { return std::size(kSets); }

const Isa& isa_named(const char* name) {
  for (const Isa& isa : all_isas()) {
    if (std::strcmp(name, isa.name) != 0) continue;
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
