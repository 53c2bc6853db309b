// Checked access to a node's attributes, inputs and outputs.
#pragma once

#include <array>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "ort/api.h"

namespace fuser::ort {

class Attributes {
 public:
  explicit Attributes(const KernelInfo* info) : info_(info) {}

  int64_t integer(const char* name) const;
  std::optional<int64_t> optional_integer(const char* name) const;
  std::vector<int64_t> integers(const char* name) const;
  // The position in `choices` of a string attribute's value.
  int choice(const char* name, std::initializer_list<const char*> choices) const;

  Layout layout() const;
  // N: one width for each output.
  std::vector<int64_t> widths() const;
  std::string node_name() const;

 private:
  const KernelInfo* info_;
};

struct Shape {
  static constexpr size_t kMaxRank = 64;
  size_t rank = 0;
  std::array<int64_t, kMaxRank + 1> dims;  // a Gather's result has one more axis than its indices

  // The product of the first `axes` dimensions.
  int64_t count(size_t axes) const;
  std::string text() const;
};

struct Tensor {
  ElementType type;
  Shape shape;
  void* data;
};

std::optional<Tensor> optional_input(KernelContext* context, size_t index);
Tensor input(KernelContext* context, size_t index);
// Null if the node leaves this output out.
Value* output(KernelContext* context, size_t index, const Shape& shape);
Tensor describe(const Value* value);
void* data_of(const Value* value);

// The input at `index`, which must be `tiles` tiles.
const uint8_t* tiled_weight(KernelContext* context, size_t index, const Layout& layout, int64_t tiles);

// Shape inference. It declines where it cannot be sure: creating the kernel reports what is wrong.
class Inference {
 public:
  explicit Inference(InferContext* context) : context_(context) {}

  // Empty if the attribute is absent or of another type.
  std::vector<int64_t> attribute(const char* name, AttributeType type) const;
  // Declares an output as shaped like input `source`, less `dropped` last axes, plus one of `last`.
  // kAnyType stands for that input's type.
  void declare(size_t output, ElementType type, size_t source, size_t dropped, int64_t last) const;

 private:
  InferContext* context_;
};

}  // namespace fuser::ort
