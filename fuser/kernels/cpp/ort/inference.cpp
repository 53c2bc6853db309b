#include "ort/inference.h"

#include <atomic>

namespace fuser::ort {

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
