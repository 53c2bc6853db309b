// The entry point by which onnxruntime loads the domain ai.fuser.
#include <cstdio>
#include <mutex>

#include "c_api.h"
#include "ort/definition.h"

namespace fuser::ort {

const Slot* table = nullptr;
int release = 0;

namespace {

// There is one for the life of the process, as sessions keep pointers into it.
Domain* make_domain() {
#define FUSER_OPERATORS(Kind, kind) kind##_operators(),
  static const Definitions all = joined({FUSER_KINDS(FUSER_OPERATORS)});
  Domain* domain = nullptr;
  check(CreateCustomOpDomain("ai.fuser", &domain));
  for (const CustomOp& op : all) check(CustomOpDomain_Add(domain, &op));
  return domain;
}

}  // namespace

extern "C" FUSER_EXPORT Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
  static std::once_flag once;
  std::call_once(once, [&] {
    table = base->GetApi(kApiVersion);
    std::sscanf(base->GetVersionString(), "1.%d", &release);
  });
  if (!table) {
    table = base->GetApi(1);  // enough to say so
    Status* refusal = CreateStatus(kInvalidArgument, "the ai.fuser operators need a newer onnxruntime");
    table = nullptr;
    return refusal;
  }
  return guarded([&] {
    static Domain* const domain = make_domain();
    // Options that list a domain twice cannot open a session, so they are marked.
    constexpr const char* kMark = "ai.fuser.registered";
    int marked = 0;
    check(HasSessionConfigEntry(options, kMark, &marked));
    if (marked) return;
    check(AddCustomOpDomain(options, domain));
    check(AddSessionConfigEntry(options, kMark, "1"));
  });
}

}  // namespace fuser::ort

// onnxruntime closes the library with its session options, but the pool's threads and the operators' domain
// outlive them. Linux's linker is told to keep it loaded, and macOS keeps every library with thread-local
// data.
#ifdef _WIN32
#include <windows.h>

namespace {

__attribute__((constructor)) void stay_loaded() {
  static HMODULE self;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS,
                     reinterpret_cast<LPCWSTR>(&self), &self);
}

}  // namespace
#endif
