// Turns an operator class into onnxruntime's description of a custom operator. The class has:
//
//   kName, kInputs, kOutputs      its name, and arrays of Parameter
//   a constructor                 which reads and checks the Attributes
//   compute(const Call&) const    which runs it
//   static infer(const Inference&)
//
// An operator's state is fixed when it is created, so concurrent runs share nothing that changes. Classes
// of one name differ in their types and share one schema, so `infer` may be called for any of them.
#pragma once

#include "core/isa.h"
#include "ort/call.h"
#include "ort/node.h"

namespace fuser::ort {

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
  op.GetInputType = [](Self, size_t index) { return Operator::kInputs[index].type; };
  op.GetInputCharacteristic = [](Self, size_t index) { return Operator::kInputs[index].presence; };
  op.GetInputMemoryType = [](Self, size_t) { return 0; };
  op.GetVariadicInputMinArity = op.GetVariadicInputHomogeneity = [](Self) { return 1; };

  op.GetOutputTypeCount = [](Self) { return std::size(Operator::kOutputs); };
  op.GetOutputType = [](Self, size_t index) { return Operator::kOutputs[index].type; };
  op.GetOutputCharacteristic = [](Self, size_t index) { return Operator::kOutputs[index].presence; };
  op.GetVariadicOutputMinArity = [](Self) { return 1; };
  op.GetVariadicOutputHomogeneity = [](Self) {
    return int(std::end(Operator::kOutputs)[-1].type != kAnyType);
  };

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
    return guarded([&] { static_cast<const Operator*>(kernel)->compute(Call(context, Operator::kInputs)); });
  };
  op.InferOutputShapeFn = [](Self, InferContext* context) {
    return guarded([&] { Operator::infer(Inference(context)); });
  };
  return op;
}

using Definitions = std::vector<CustomOp>;

template <template <OnnxType> class Operator>
Definitions for_both_types() {
  return {definition<Operator<kFloat>>(), definition<Operator<kFloat16>>()};
}

inline Definitions joined(std::initializer_list<Definitions> lists) {
  Definitions all;
  for (const Definitions& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

#define FUSER_DECLARE(Kind, kind) Definitions kind##_operators();
FUSER_KINDS(FUSER_DECLARE)
#undef FUSER_DECLARE

}  // namespace fuser::ort
