// ai.fuser::TiledConv multiplies each window of its input by a tiled weight, and gives channels last.
#include "layers/matmul/operator.h"

namespace fuser::ort {
namespace {

enum Input { kX, kWeight, kBias };

constexpr int64_t kFarthest = 1 << 16;  // of a kernel's size, a stride, a dilation or a pad

template <OnnxType Real>
class Conv {
 public:
  static constexpr const char* kName = "TiledConv";
  static constexpr Parameter kInputs[] = {{"X", Real}, {"W", kUint8}, {"bias", Real, kOptional}};
  static constexpr Parameter kOutputs[] = {{"Y", Real}};

  explicit Conv(const Attributes& attributes)
      : weight_(attributes),
        accuracy_(accuracy_of(attributes)),
        activation_(activation_of(attributes)),
        rank_(in_range("the length of kernel_shape", attributes.integers("kernel_shape").size(), 1,
                       Windows::kAxes)),
        isa_(default_isa()) {
    weight_.expect_outputs(1);
    const auto list = [&](const char* name, size_t length, int64_t least) {
      const std::vector<int64_t> values = attributes.integers(name);
      if (values.size() != length) throw Error(name + (" must have " + std::to_string(length)) + " entries");
      for (int64_t value : values) in_range(name, value, least, kFarthest);
      return values;
    };
    const auto taps = list("kernel_shape", rank_, 1), strides = list("strides", rank_, 1);
    const auto dilations = list("dilations", rank_, 1), pads = list("pads", 2 * rank_, 0);
    windows_.channels = weight_.layout.k;
    windows_.channels_first = attributes.flag("channels_first");
    for (size_t i = 0; i < rank_; ++i) {
      if (windows_.channels % taps[i]) throw Error("K must be a multiple of the kernel's size");
      windows_.channels /= taps[i];
      windows_.axes[Windows::kAxes - rank_ + i] = {1, taps[i], strides[i], dilations[i], pads[i]};
      spare_[i] = pads[i] + pads[rank_ + i] - (taps[i] - 1) * dilations[i] - 1;
    }
  }

  void compute(const Call& call) const {
    const Tensor x = call.input(kX);
    Windows windows = windows_;
    if (x.shape.rank != rank_ + 2 || x.shape[windows.channels_first ? 1 : rank_ + 1] != windows.channels)
      x.refuse("of rank " + std::to_string(rank_ + 2) + ", with " + std::to_string(windows.channels) +
               " channels");
    Shape shape = x.shape;
    int64_t m = in_range("the batch", shape[0], 0, kMaxDimension);
    for (size_t i = 0; i < rank_; ++i) {
      Windows::Axis& axis = windows.axes[Windows::kAxes - rank_ + i];
      axis.length = in_range("a size of X", x.shape[i + 1 + windows.channels_first], 0, kMaxDimension);
      if (axis.length + spare_[i] < 0) x.refuse("large enough for one window");
      shape.dims[i + 1] = axis.count = (axis.length + spare_[i]) / axis.stride + 1;
      m = in_range("M", m * axis.count, 0, kMaxDimension);
    }
    shape.dims[rank_ + 1] = weight_.columns;
    const Member member{weight_.columns, call.results(0, shape, x.reals().type)};
    Operands operands{x.reals(), weight_.bytes(call.input(kWeight)),
                      call.optional_reals(kBias, {weight_.columns}), &member};
    operands.activation = activation_;
    operands.windows = &windows;
    const Problem problem{weight_.layout, m, weight_.tiles, accuracy_};
    gemm(isa_, problem, make_plan(isa_, problem, std::nullopt, std::nullopt), operands, call.executor());
  }

  static void infer(const Inference& inference) {
    const std::optional<Inferred> x = inference.input(kX);
    const std::vector<int64_t> n = inference.integers("N");
    if (!x || x->dims.size() < 3 || n.size() != 1) return;
    Inferred y{x->type, std::vector<Dimension>(x->dims.size())};
    y.dims.front() = x->dims.front();
    y.dims.back() = {n[0]};
    inference.declare(0, y);
  }

 private:
  TiledWeight weight_;
  Accuracy accuracy_;
  Activation activation_;
  size_t rank_;
  Windows windows_{};
  std::array<int64_t, Windows::kAxes> spare_{};  // the padding, less a window's length
  const Isa& isa_;
};

}  // namespace

Definitions conv_operators() { return for_both_types<Conv>(); }

}  // namespace fuser::ort
