// onnxruntime closes the library with its session options, but the pool's threads and the operators' domain
// outlive them. Linux's linker is told to keep it loaded, and macOS keeps every library with thread-local data.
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
