// What the kernels need of a compiler: C++17, GCC's vector extensions, and a runtime for exceptions.
#include <optional>

using Ints = int __attribute__((vector_size(16)));
using Floats = float __attribute__((vector_size(16)));

int main(int count, char**) {
  if (count > 1) throw count;
  return std::optional<int>(__builtin_convertvector(Floats{}, Ints)[0]).value();
}
