// The kernels of kernel.h.
#pragma once

#include "layers/attention/micro/few.h"
#include "layers/attention/micro/few_bytes.h"
#include "layers/attention/micro/integer.h"
#include "layers/attention/micro/many.h"
#include "layers/attention/micro/rows.h"

namespace fuser {
namespace {

// With a query in each lane, no more than this would leave half of a vector idle.
constexpr int kFewQueries = greater(4, kLanes / 2);
constexpr int kFewQueriesOnBytes = 16;

inline void attend(const Block& block, int64_t begin, int64_t end, const Partial& partial, float* work) {
  if (block.keys.rows.type == ElementType::kInt8 && block.count <= kFewQueriesOnBytes)
    return FewQueriesOnBytes::attend(block, begin, end, partial, work);
  if (block.count <= kFewQueries && block.key_start.size == 0) {
    return with_element_type(block.keys.rows.type, [&](auto type) FUSER_LAMBDA {
      FewQueries<decltype(type)::value>::attend(block, begin, end, partial, work);
    });
  }
  with_constant<kQueryVectors>((block.count + kLanes - 1) / kLanes, [&](auto vectors) FUSER_LAMBDA {
    ManyQueries<decltype(vectors)::value>::attend(block, begin, end, partial, work);
  });
}

inline void blend(float a, const float* x, float b, float* y, int64_t size) {
  for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA {
    put(into(y), i, fma(splat(a), get(floats(x), i, n), b * get(floats(y), i, n)), n);
  });
}

inline void divide(const float* x, float divisor, Results y, int64_t size) {
  for_vectors(size, [&](int64_t i, int n) FUSER_LAMBDA { put(y, i, get(floats(x), i, n) / divisor, n); });
}

inline AttentionKernels attention_kernels() {
  static_assert(kQueryVectors * kLanes <= kMostQueries && kRowPadding % kLanes == 0);
  return {kQueryVectors * kLanes, attend, summarize_mask, largest_magnitude, spread,
          write_byte_row,         blend,  divide,         dot_rows,          add_rows,
          integer_attention()};
}

}  // namespace
}  // namespace fuser
