#include "ort/node.h"

#include <atomic>
#include <memory>

namespace fuser::ort {
namespace {

using std::to_string;

struct Release {
  void operator()(TypeAndShape* info) const { ReleaseTensorTypeAndShapeInfo(info); }
};
using OwnedTypeAndShape = std::unique_ptr<TypeAndShape, Release>;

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

std::optional<int64_t> Attributes::optional_integer(const char* name) const {
  int64_t value = 0;
  if (!succeeded(KernelInfoGetAttribute_int64(info_, name, &value))) return std::nullopt;
  return value;
}

int64_t Attributes::integer(const char* name) const {
  if (const auto value = optional_integer(name)) return *value;
  throw absent(name, "an integer");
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

Layout Attributes::layout() const {
  if (const int64_t version = integer("layout_version"); version != kLayoutVersion) {
    throw Error("layout_version " + to_string(version) + " is unknown: this release reads " +
                to_string(kLayoutVersion));
  }
  const auto zero_point = ZeroPoint(choice("zero_point", {"none", "packed", "float"}));
  const bool half_scales = choice("scale_type", {"float32", "float16"}) == 1;
  const Layout layout =
      make_layout(integer("K"), integer("bits"), integer("block_size"), zero_point, half_scales);
  if (integers("tile_shape") != std::vector<int64_t>{layout.block_size, kTileN}) {
    throw Error("tile_shape must be [" + to_string(layout.block_size) + ", " + to_string(kTileN) + "]");
  }
  return layout;
}

std::vector<int64_t> Attributes::widths() const {
  const std::vector<int64_t> widths = integers("N");
  size_t outputs = 0;
  check(KernelInfo_GetOutputCount(info_, &outputs));
  if (widths.size() != outputs) {
    throw Error("N has " + to_string(widths.size()) + " entries for " + to_string(outputs) + " outputs");
  }
  int64_t total = 0;
  for (int64_t n : widths) total += in_range("N", n, 0, kMaxDimension);
  in_range("the sum of N", total, 0, kMaxDimension);
  return widths;
}

std::string Attributes::node_name() const {
  const auto read = [&](char* out, size_t* size) { return KernelInfo_GetNodeName(info_, out, size); };
  return printable(read_text(read).value_or(""));
}

int64_t Shape::count(size_t axes) const {
  int64_t product = 1;
  for (size_t axis = 0; axis < axes; ++axis) {
    if (__builtin_mul_overflow(product, dims[axis], &product))
      throw Error("shape " + text() + " is too large");
  }
  return product;
}

std::string Shape::text() const {
  std::string text;
  for (size_t axis = 0; axis < rank; ++axis) text += (axis ? ", " : "") + to_string(dims[axis]);
  return "[" + text + "]";
}

void* data_of(const Value* value) {
  void* data = nullptr;
  check(GetTensorMutableData(value, &data));
  return data;
}

Tensor describe(const Value* value) {
  TypeAndShape* raw = nullptr;
  check(GetTensorTypeAndShape(value, &raw));
  const OwnedTypeAndShape info(raw);
  Tensor tensor;
  check(GetTensorElementType(raw, &tensor.type));
  check(GetDimensionsCount(raw, &tensor.shape.rank));
  in_range("a tensor's rank", int64_t(tensor.shape.rank), 0, Shape::kMaxRank);
  check(GetDimensions(raw, tensor.shape.dims.data(), tensor.shape.rank));
  tensor.data = data_of(value);
  return tensor;
}

std::optional<Tensor> optional_input(KernelContext* context, size_t index) {
  size_t count = 0;
  const Value* value = nullptr;
  check(KernelContext_GetInputCount(context, &count));
  if (index < count) check(KernelContext_GetInput(context, index, &value));
  if (!value) return std::nullopt;
  return describe(value);
}

Tensor input(KernelContext* context, size_t index) {
  if (const auto tensor = optional_input(context, index)) return *tensor;
  throw Error("input " + to_string(index) + " is missing");
}

Value* output(KernelContext* context, size_t index, const Shape& shape) {
  Value* value = nullptr;
  check(KernelContext_GetOutput(context, index, shape.dims.data(), shape.rank, &value));
  return value;
}

const uint8_t* tiled_weight(KernelContext* context, size_t index, const Layout& layout, int64_t tiles) {
  const Tensor weight = input(context, index);
  if (weight.type != kUint8 || weight.shape.rank != 1) {
    throw Error("W must be uint8 with one axis, got shape " + weight.shape.text());
  }
  check_weight_size(layout, tiles, weight.shape.dims[0]);
  return static_cast<const uint8_t*>(weight.data);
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

void Inference::declare(size_t output, ElementType type, size_t source, size_t dropped, int64_t last) const {
  TypeAndShape* given = nullptr;  // the context owns it
  size_t rank = 0;
  if (!succeeded(ShapeInferContext_GetInputTypeShape(context_, source, &given)) || !given) return;
  check(GetDimensionsCount(given, &rank));
  if (rank == 0 || last < 0) return;  // an unknown rank reads as 0
  if (type == kAnyType) check(GetTensorElementType(given, &type));
  std::vector<int64_t> dims(rank);
  std::vector<const char*> names(rank, "");
  check(GetDimensions(given, dims.data(), rank));
  check(GetSymbolicDimensions(given, names.data(), rank));
  // onnxruntime would record a nameless unknown as the size -1, and so take any two for equal.
  static std::atomic<uint64_t> unknowns{0};
  std::vector<std::string> invented(rank);
  for (size_t axis = 0; axis < rank; ++axis) {
    if (dims[axis] >= 0 || *names[axis]) continue;
    invented[axis] = "ai.fuser.unknown_" + to_string(unknowns++);
    names[axis] = invented[axis].c_str();
  }
  dims.resize(rank - dropped);
  names.resize(rank - dropped);
  dims.push_back(last);
  names.push_back("");

  TypeAndShape* raw = nullptr;
  check(CreateTensorTypeAndShapeInfo(&raw));
  const OwnedTypeAndShape result(raw);
  check(SetTensorElementType(raw, type));
  check(SetDimensions(raw, dims.data(), dims.size()));
  check(SetSymbolicDimensions(raw, names.data(), names.size()));
  succeeded(ShapeInferContext_SetOutputTypeShape(context_, output, raw));
}

}  // namespace fuser::ort
