// Indices as Gather takes them: int32 or int64, and counted from the end if negative.
#pragma once

#include "core/half.h"
#include "ort/tensor.h"

namespace fuser::ort {

class Indices {
 public:
  // If `strict`, refuses the tensor unless each of its values names one of `limit` things.
  Indices(const Tensor& tensor, int64_t limit, bool strict = true)
      : bytes_(static_cast<const uint8_t*>(tensor.data)), wide_(tensor.type == kInt64), limit_(limit) {
    if (!wide_ && tensor.type != kInt32) throw Error("indices must be int32 or int64");
    for (int64_t i = 0, count = tensor.shape.count(); strict && i < count; ++i)
      in_range("an index", stored(i), -limit, limit - 1);
  }

  bool names_one(int64_t i) const { return -limit_ <= stored(i) && stored(i) < limit_; }

  // From 0. It stays in range even if the caller's buffer changes during the run.
  int64_t operator[](int64_t i) const { return (stored(i) % limit_ + limit_) % limit_; }

 private:
  int64_t stored(int64_t i) const {
    return wide_ ? load<int64_t>(bytes_ + 8 * i) : load<int32_t>(bytes_ + 4 * i);
  }

  const uint8_t* bytes_;
  bool wide_;
  int64_t limit_;
};

}  // namespace fuser::ort
