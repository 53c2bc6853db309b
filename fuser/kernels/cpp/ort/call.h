// One run of a node: its tensors, with checks that name them in their errors, and the session's threads.
#pragma once

#include <array>
#include <initializer_list>
#include <bitset>
#include <optional>
#include <string>

#include "core/parallel.h"
#include "ort/api.h"

namespace fuser::ort {

struct Shape {
  static constexpr size_t kMaxRank = 64;
  size_t rank = 0;
  std::array<int64_t, kMaxRank + 1> dims;  // a Gather's result has one more axis than its indices

  Shape() {}
  Shape(std::initializer_list<int64_t> sizes);

  bool operator==(const Shape& other) const;
  bool operator!=(const Shape& other) const { return !(*this == other); }
  int64_t operator[](size_t axis) const { return dims[axis]; }
  int64_t last() const { return dims[rank - 1]; }

  // The product of the first `axes` dimensions.
  int64_t count(size_t axes) const;
  int64_t count() const { return count(rank); }
  // The product of all dimensions but the last.
  int64_t rows() const { return count(rank - 1); }
  std::string text() const;
};

struct Tensor {
  const char* name;
  OnnxType type;
  Shape shape;
  void* data;

  [[noreturn]] void refuse(const std::string& wanted) const;
  // The values of a tensor of float32 or float16.
  Results array() const;
  Reals reals() const { return reading(array()); }
  // The same, of a tensor that must have the shape `wanted`.
  Reals reals(const Shape& wanted) const;
};

Tensor describe(const Value* value, const char* name);
void* data_of(const Value* value);

// The size of an axis on which two meet. Whether both fit it is the caller's to check.
inline int64_t broadcast_size(int64_t a, int64_t b) { return a == 1 ? b : a; }

// How far `tensor` advances for a step along each axis of `target` but the last: 0 where it broadcasts.
// Refuses a tensor that would enlarge `target`. The last axis is the caller's to check.
Shape broadcast_strides(const Tensor& tensor, const Shape& target);

// An input or output of an operator. onnxruntime refuses a node whose types differ, unless they are kAnyType.
struct Parameter {
  const char* name;
  OnnxType type;
  Presence presence = kRequired;
};

class Call {
 public:
  Call(KernelContext* context, const Parameter* inputs);

  Tensor input(size_t index) const;
  std::optional<Tensor> optional_input(size_t index) const;
  // An optional input of float32 or float16, which must have the shape `wanted` if it is there.
  Reals optional_reals(size_t index, const Shape& wanted) const;

  const Value* output(size_t index, const Shape& shape) const;
  // Null if the node leaves this output out.
  const Value* optional_output(size_t index, const Shape& shape) const;
  Results results(size_t index, const Shape& shape, ElementType type) const;

  Executor executor() const;

 private:
  KernelContext* context_;
  const Parameter* inputs_;
  size_t input_count_ = 0;
  // onnxruntime allocates memory to tell a shape, so each input is asked for once, on the calling thread.
  static constexpr size_t kRemembered = 32;
  mutable std::array<Tensor, kRemembered> described_;
  mutable std::bitset<kRemembered> is_described_;
};

}  // namespace fuser::ort
