// Embedding rows out of a tiled weight: a row of the table is a column of the product.
#pragma once

#include "matmul/kernel.h"

namespace fuser {

// Writes the k weights of `column` as float or half.
void dequantize_column(const Layout& layout, const uint8_t* weight, int64_t column, void* out, bool half);

}  // namespace fuser
