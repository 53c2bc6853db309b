#include "layers/matmul/operator.h"

namespace fuser::ort {

using std::to_string;

Layout layout_of(const Attributes& attributes, const std::string& prefix) {
  const auto named = [&](const char* name) { return prefix + name; };
  const int64_t version = attributes.integer(named("layout_version").c_str());
  if (version < kLayoutVersion || version > kSplitVersion) {
    throw Error("layout_version " + to_string(version) + " is unknown: this release reads " +
                to_string(kLayoutVersion) + " to " + to_string(kSplitVersion));
  }
  const auto zero_point =
      ZeroPoint(attributes.choice(named("zero_point").c_str(), {"none", "packed", "float"}));
  const auto scale_type =
      ScaleType(attributes.choice(named("scale_type").c_str(), {"float32", "float16", "bfloat16"}));
  const Layout layout =
      make_layout(attributes.integer(named("K").c_str()), attributes.integer(named("bits").c_str()),
                  attributes.integer(named("block_size").c_str()), zero_point, scale_type);
  if (attributes.integers(named("tile_shape").c_str()) != std::vector<int64_t>{layout.block_size, kTileN}) {
    throw Error("tile_shape must be [" + to_string(layout.block_size) + ", " + to_string(kTileN) + "]");
  }
  if (const bool split = 8 % layout.bits; split != (version == kSplitVersion)) {
    throw Error(to_string(layout.bits) + " bits need layout_version " +
                to_string(split ? kSplitVersion : kLayoutVersion));
  }
  if (version != kCodebookVersion) {
    if (attributes.has(named("codebook").c_str()))
      throw Error("a codebook needs layout_version " + to_string(kCodebookVersion));
    return layout;
  }
  const std::vector<float> levels = attributes.reals(named("codebook").c_str());
  if (levels.size() != kCodebookLevels) {
    throw Error("codebook must have " + to_string(kCodebookLevels) + " levels, got " +
                to_string(levels.size()));
  }
  return with_codebook(layout, levels.data());
}

TiledWeight::TiledWeight(const Attributes& attributes)
    : layout(layout_of(attributes)), widths(attributes.integers("N")) {
  if (attributes.has("code_norm")) layout = with_code_norm(layout, attributes.integer("code_norm"));
  for (int64_t n : widths) {
    columns += in_range("N", n, 0, kMaxDimension);
    tiles += ceil_div(n, kTileN);
  }
  in_range("the sum of N", columns, 0, kMaxDimension);
}

const uint8_t* TiledWeight::bytes(const Tensor& weight) const {
  if (weight.shape.rank != 1) weight.refuse("uint8 with one axis");
  check_weight_size(layout, tiles, weight.shape[0]);
  return static_cast<const uint8_t*>(weight.data);
}

void TiledWeight::expect_outputs(size_t outputs) const {
  if (widths.size() == outputs) return;
  throw Error("N has " + to_string(widths.size()) + " entries for " + to_string(outputs) + " outputs");
}

}  // namespace fuser::ort
