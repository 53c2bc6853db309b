#include "ort/node.h"

#include <atomic>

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

// `read` is the function of the interface for lists of Value.
template <class Value, class Read>
std::vector<Value> read_list(Read read, const KernelInfo* info, const char* name, const char* kind) {
  size_t size = 0;
  if (!succeeded(read(info, name, nullptr, &size)) || size == 0) throw absent(name, kind);
  std::vector<Value> values(size);
  check(read(info, name, values.data(), &size));
  return values;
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
  return read_list<int64_t>(KernelInfoGetAttributeArray_int64, info_, name, "a list of integers");
}

std::vector<float> Attributes::reals(const char* name) const {
  return read_list<float>(KernelInfoGetAttributeArray_float, info_, name, "a list of floats");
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

std::vector<int64_t> Inference::attribute(const char* name, AttributeType type) const {
  const Attribute* attribute = nullptr;
  if (!succeeded(ShapeInferContext_GetAttribute(context_, name, &attribute)) || !attribute) return {};
  int64_t probe = 0;
  size_t bytes = 0;
  succeeded(ReadOpAttr(attribute, type, &probe, 0, &bytes));  // fails, and says how much room it needs
  std::vector<int64_t> values(bytes / sizeof(int64_t));
  if (values.empty() || !succeeded(ReadOpAttr(attribute, type, values.data(), bytes, &bytes))) return {};
  return values;
}

int64_t Inference::integer(const char* name) const {
  const std::vector<int64_t> values = attribute(name, kIntAttribute);
  return values.empty() || values[0] < 0 || values[0] > kMaxDimension ? 0 : values[0];
}

const TypeAndShape* Inference::declared(size_t input) const {
  TypeAndShape* given = nullptr;  // the context owns it
  return succeeded(ShapeInferContext_GetInputTypeShape(context_, input, &given)) ? given : nullptr;
}

std::optional<Inferred> Inference::input(size_t index) const {
  const TypeAndShape* given = declared(index);
  size_t rank = 0;
  if (given) check(GetDimensionsCount(given, &rank));
  if (rank == 0) return std::nullopt;
  Inferred value{};
  std::vector<int64_t> sizes(rank);
  std::vector<const char*> names(rank, "");
  check(GetTensorElementType(given, &value.type));
  check(GetDimensions(given, sizes.data(), rank));
  check(GetSymbolicDimensions(given, names.data(), rank));
  for (size_t axis = 0; axis < rank; ++axis) value.dims.push_back({sizes[axis], names[axis]});
  return value;
}

void Inference::declare(size_t output, Inferred value) const {
  // Nothing here says how many outputs the node has, and older releases write past the end of their list.
  constexpr int kFirstToCheckOutputs = 28;
  if (output > 0 && release < kFirstToCheckOutputs) return;
  static std::atomic<uint64_t> unknowns{0};
  std::vector<int64_t> sizes;
  std::vector<const char*> names;
  for (Dimension& dim : value.dims) {
    // onnxruntime would record a nameless unknown as the size -1, and so take any two for equal.
    if (dim.size < 0 && dim.name.empty()) dim.name = "ai.fuser.unknown_" + std::to_string(unknowns++);
    sizes.push_back(dim.size < 0 ? -1 : dim.size);
    names.push_back(dim.name.c_str());
  }
  TypeAndShape* raw = nullptr;
  check(CreateTensorTypeAndShapeInfo(&raw));
  const OwnedTypeAndShape result(raw);
  check(SetTensorElementType(raw, value.type));
  check(SetDimensions(raw, sizes.data(), sizes.size()));
  check(SetSymbolicDimensions(raw, names.data(), names.size()));
  succeeded(ShapeInferContext_SetOutputTypeShape(context_, output, raw));
}

}  // namespace fuser::ort
