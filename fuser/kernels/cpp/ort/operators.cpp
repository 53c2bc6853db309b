// ai.fuser::TiledMatMulNBits and ai.fuser::TiledGather, as onnxruntime custom operators.
//
// An operator's state is fixed when it is created, so concurrent runs share nothing that changes.
#include <mutex>

#include "c_api.h"
#include "gather.h"
#include "gemm.h"
#include "half.h"
#include "ort/node.h"

namespace fuser::ort {

const Slot* table = nullptr;

namespace {

using std::to_string;

void run_on_session_threads(void* context, void (*task)(void*, size_t), void* data, size_t count) {
  check(KernelContext_ParallelFor(static_cast<KernelContext*>(context), task, count, 0, data));
}

template <ElementType Real>
class MatMul {
 public:
  static constexpr const char* kName = "TiledMatMulNBits";
  static constexpr ElementType kInputs[] = {Real, kUint8, Real};  // A, W, bias
  static constexpr ElementType kOutput = Real;

  explicit MatMul(const Attributes& attributes)
      : layout_(attributes.layout()),
        widths_(attributes.widths()),
        accuracy_(Accuracy(attributes.choice("accuracy", {"exact", "int16", "int8"}))),
        split_k_(attributes.optional_integer("split_k")),
        isa_(default_isa()) {
    if (split_k_) in_range("split_k", *split_k_, 1, kMaxDimension);
    for (int64_t n : widths_) {
      columns_ += n;
      tiles_ += ceil_div(n, kTileN);
    }
  }

  void compute(KernelContext* context) const {
    const Tensor a = input(context, 0);
    if (a.type != Real || a.shape.rank == 0 || a.shape.dims[a.shape.rank - 1] != layout_.k) {
      throw Error("the last axis of A must be K=" + to_string(layout_.k) + ", got shape " + a.shape.text());
    }
    const int64_t m = in_range("M", a.shape.count(a.shape.rank - 1), 0, kMaxDimension);
    const uint8_t* weight = tiled_weight(context, 1, layout_, tiles_);
    const std::optional<Tensor> bias = optional_input(context, 2);
    if (bias && (bias->type != Real || bias->shape.rank != 1 || bias->shape.dims[0] != columns_)) {
      throw Error("bias must be [" + to_string(columns_) + "] of A's type, got shape " + bias->shape.text());
    }

    thread_local std::vector<Member> members;
    members.clear();
    Shape shape = a.shape;
    for (int64_t n : widths_) {
      shape.dims[shape.rank - 1] = n;
      const Value* result = output(context, members.size(), shape);
      if (!result) throw Error("output " + to_string(members.size()) + " has no name");
      members.push_back({n, data_of(result)});
    }
    constexpr bool kHalf = Real == kFloat16;
    const Problem problem{layout_, m, tiles_, accuracy_};
    const Operands operands{a.data, kHalf, weight, bias ? bias->data : nullptr, kHalf, members.data()};
    gemm(isa_, problem, make_plan(isa_, problem, std::nullopt, split_k_), operands,
         {run_on_session_threads, context});
  }

  // Both types share one schema, so this may be called for either.
  static void infer(const Inference& inference) {
    size_t index = 0;
    for (int64_t n : inference.attribute("N", kIntsAttribute)) inference.declare(index++, kAnyType, 0, 1, n);
  }

 private:
  Layout layout_;
  std::vector<int64_t> widths_;
  Accuracy accuracy_;
  std::optional<int64_t> split_k_;
  const Isa& isa_;
  int64_t columns_ = 0, tiles_ = 0;
};

class Gather {
 public:
  static constexpr const char* kName = "TiledGather";
  static constexpr ElementType kInputs[] = {kUint8, kAnyType};  // W, indices
  static constexpr ElementType kOutput = kAnyType;

  explicit Gather(const Attributes& attributes) : layout_(attributes.layout()) {
    const std::vector<int64_t> widths = attributes.widths();
    if (widths.size() != 1) throw Error("N must have one entry, got " + to_string(widths.size()));
    rows_ = widths[0];
    const int64_t type = attributes.integer("output_type");
    if (type != kFloat && type != kFloat16) {
      throw Error("output_type must be 1 (float32) or 10 (float16), got " + to_string(type));
    }
    type_ = ElementType(type);
  }

  void compute(KernelContext* context) const {
    const uint8_t* weight = tiled_weight(context, 0, layout_, ceil_div(rows_, kTileN));
    const Tensor indices = input(context, 1);
    if (indices.type != kInt32 && indices.type != kInt64) throw Error("indices must be int32 or int64");
    Shape shape = indices.shape;
    shape.dims[shape.rank++] = layout_.k;
    const Value* value = output(context, 0, shape);
    if (!value) throw Error("the output has no name");
    const Tensor result = describe(value);
    if (result.type != type_) throw Error("the output is declared with a type other than output_type");

    const auto* numbers = static_cast<const uint8_t*>(indices.data);
    const int64_t count = indices.shape.count(indices.shape.rank);
    const int64_t row_bytes = layout_.k * (type_ == kFloat16 ? 2 : 4);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row =
          indices.type == kInt32 ? load<int32_t>(numbers + 4 * i) : load<int64_t>(numbers + 8 * i);
      in_range("an index", row, -rows_, rows_ - 1);
      dequantize_column(layout_, weight, row < 0 ? row + rows_ : row,
                        static_cast<uint8_t*>(result.data) + i * row_bytes, type_ == kFloat16);
    }
  }

  static void infer(const Inference& inference) {
    const std::vector<int64_t> k = inference.attribute("K", kIntAttribute);
    const std::vector<int64_t> type = inference.attribute("output_type", kIntAttribute);
    if (k.empty() || type.empty() || (type[0] != kFloat && type[0] != kFloat16)) return;
    inference.declare(0, ElementType(type[0]), 1, 0, k[0]);
  }

 private:
  Layout layout_;
  int64_t rows_;
  ElementType type_;
};

template <class Action>
Status* guarded(Action action) noexcept {
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    return CreateStatus(kInvalidArgument, error.what());
  }
}

template <class Operator>
CustomOp definition() {
  using Self = const CustomOp*;
  CustomOp op{};
  op.version = kApiVersion;
  op.GetName = [](Self) { return Operator::kName; };
  op.GetExecutionProviderType = [](Self) { return "CPUExecutionProvider"; };
  op.GetStartVersion = [](Self) { return 1; };
  op.GetEndVersion = [](Self) { return INT32_MAX; };

  op.GetInputTypeCount = [](Self) { return std::size(Operator::kInputs); };
  op.GetInputType = [](Self, size_t index) { return Operator::kInputs[index]; };
  op.GetInputCharacteristic = [](Self, size_t index) { return index < 2 ? kRequired : kOptional; };
  op.GetInputMemoryType = [](Self, size_t) { return 0; };
  op.GetVariadicInputMinArity = op.GetVariadicInputHomogeneity = [](Self) { return 1; };

  // Gather's one output is variadic too: onnxruntime guesses the type of any other kind from the inputs.
  op.GetOutputTypeCount = [](Self) { return size_t{1}; };
  op.GetOutputType = [](Self, size_t) { return Operator::kOutput; };
  op.GetOutputCharacteristic = [](Self, size_t) { return kVariadic; };
  op.GetVariadicOutputMinArity = [](Self) { return 1; };
  op.GetVariadicOutputHomogeneity = [](Self) { return int(Operator::kOutput != kAnyType); };

  op.CreateKernelV2 = [](Self, const Slot*, const KernelInfo* info, void** kernel) {
    return guarded([&] {
      const Attributes attributes(info);
      try {
        *kernel = new Operator(attributes);
      } catch (const Error& error) {
        throw Error(Operator::kName + (" '" + attributes.node_name()) + "': " + error.what());
      }
    });
  };
  op.KernelDestroy = [](void* kernel) { delete static_cast<Operator*>(kernel); };
  op.KernelComputeV2 = [](void* kernel, KernelContext* context) {
    return guarded([&] { static_cast<const Operator*>(kernel)->compute(context); });
  };
  op.InferOutputShapeFn = [](Self, InferContext* context) {
    return guarded([&] { Operator::infer(Inference(context)); });
  };
  return op;
}

// One for the life of the process: sessions keep pointers into it.
Domain* make_domain() {
  static const CustomOp operators[] = {definition<MatMul<kFloat>>(), definition<MatMul<kFloat16>>(),
                                       definition<Gather>()};
  Domain* domain = nullptr;
  check(CreateCustomOpDomain("ai.fuser", &domain));
  for (const CustomOp& op : operators) check(CustomOpDomain_Add(domain, &op));
  return domain;
}

}  // namespace

extern "C" FUSER_EXPORT Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
  static std::once_flag once;
  std::call_once(once, [&] { table = base->GetApi(kApiVersion); });
  if (!table) {
    table = base->GetApi(1);  // enough to say so
    Status* refusal = CreateStatus(kInvalidArgument, "the ai.fuser operators need a newer onnxruntime");
    table = nullptr;
    return refusal;
  }
  return guarded([&] {
    static Domain* const domain = make_domain();
    // Options that list a domain twice cannot open a session, so they are marked.
    constexpr const char* kMark = "ai.fuser.registered";
    int marked = 0;
    check(HasSessionConfigEntry(options, kMark, &marked));
    if (marked) return;
    check(AddCustomOpDomain(options, domain));
    check(AddSessionConfigEntry(options, kMark, "1"));
  });
}

}  // namespace fuser::ort
