#include "ort/attributes.h"

namespace fuser::ort {
namespace {

Error absent(const char* name, const char* kind) {
  return Error("attribute " + std::string(name) + " is missing or is not " + kind);
}

// `read(buffer, &size)` gives the size, with its terminator, when the buffer is null.
template <class Read>
std::optional<std::string> read_text(Read read) {
  size_t size = 0;
  if (!succeeded(read(nullptr, &size)) || size == 0) return std::nullopt;
  std::string text(size, '\0');
  check(read(text.data(), &size));
  text.pop_back();
  return text;
}

// A message must be one line of valid UTF-8, whatever the file holds.
std::string printable(std::string text) {
  if (text.size() > 200) text.resize(200);
  for (char& c : text) c = c >= ' ' && c <= '~' ? c : '?';
  return text;
}

}  // namespace

bool Attributes::has(const char* name) const {
  int64_t integer = 0;
  float real = 0;
  size_t size = 0;
  return succeeded(KernelInfoGetAttribute_int64(info_, name, &integer)) ||
         succeeded(KernelInfoGetAttribute_float(info_, name, &real)) ||
         succeeded(KernelInfoGetAttribute_string(info_, name, nullptr, &size)) ||
         (succeeded(KernelInfoGetAttributeArray_int64(info_, name, nullptr, &size)) && size > 0) ||
         (succeeded(KernelInfoGetAttributeArray_float(info_, name, nullptr, &size)) && size > 0);
}

int64_t Attributes::integer(const char* name) const {
  int64_t value = 0;
  if (!succeeded(KernelInfoGetAttribute_int64(info_, name, &value))) throw absent(name, "an integer");
  return value;
}

float Attributes::real(const char* name) const {
  float value = 0;
  if (!succeeded(KernelInfoGetAttribute_float(info_, name, &value))) throw absent(name, "a float");
  return value;
}

std::vector<int64_t> Attributes::integers(const char* name) const {
  size_t size = 0;
  if (!succeeded(KernelInfoGetAttributeArray_int64(info_, name, nullptr, &size)) || size == 0) {
    throw absent(name, "a list of integers");
  }
  std::vector<int64_t> values(size);
  check(KernelInfoGetAttributeArray_int64(info_, name, values.data(), &size));
  return values;
}

std::vector<float> Attributes::reals(const char* name) const {
  size_t size = 0;
  if (!succeeded(KernelInfoGetAttributeArray_float(info_, name, nullptr, &size)) || size == 0) {
    throw absent(name, "a list of floats");
  }
  std::vector<float> values(size);
  check(KernelInfoGetAttributeArray_float(info_, name, values.data(), &size));
  return values;
}

int Attributes::choice(const char* name, std::initializer_list<const char*> choices) const {
  const auto value = read_text(
      [&](char* out, size_t* size) { return KernelInfoGetAttribute_string(info_, name, out, size); });
  if (!value) throw absent(name, "a string");
  std::string known;
  for (const char* const& choice : choices) {
    if (*value == choice) return int(&choice - choices.begin());
    known += (known.empty() ? "" : ", ") + std::string(choice);
  }
  throw Error(name + (" must be one of " + known) + ", got '" + printable(*value) + "'");
}

size_t Attributes::output_count() const {
  size_t outputs = 0;
  check(KernelInfo_GetOutputCount(info_, &outputs));
  return outputs;
}

std::string Attributes::node_name() const {
  const auto read = [&](char* out, size_t* size) { return KernelInfo_GetNodeName(info_, out, size); };
  return printable(read_text(read).value_or(""));
}

}  // namespace fuser::ort
