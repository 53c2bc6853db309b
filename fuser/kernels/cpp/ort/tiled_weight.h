// The attributes that describe a tiled weight, which the products and the gather share.
#pragma once

#include "matmul/problem.h"
#include "ort/attributes.h"
#include "ort/tensor.h"

namespace fuser::ort {

struct TiledWeight {
  Layout layout;
  std::vector<int64_t> widths;     // N: the columns of each member
  int64_t columns = 0, tiles = 0;  // of all members together

  explicit TiledWeight(const Attributes& attributes);

  // The bytes of `weight`, which must be as many as the attributes say.
  const uint8_t* bytes(const Tensor& weight) const;
  // Refuses a node that has not one output for each member.
  void expect_outputs(size_t outputs) const;
};

}  // namespace fuser::ort
