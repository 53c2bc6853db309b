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
  static const Definitions all[] = {activation_operators(), attention_operators(), gather_operators(),
                                    matmul_operators(),     norm_operators(),      rotary_operators(),
                                    stack_operators()};
  Domain* domain = nullptr;
  check(CreateCustomOpDomain("ai.fuser", &domain));
  for (const Definitions& definitions : all) {
    for (const CustomOp& op : definitions) check(CustomOpDomain_Add(domain, &op));
  }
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
