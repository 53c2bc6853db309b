// The few parts of onnxruntime's C interface that the operators use.
//
// That interface is an append-only table of function pointers, so a function is declared by its slot
// and signature. All of these exist from version 17 on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/checks.h"

namespace fuser::ort {

constexpr uint32_t kApiVersion = 17;

struct Status;
struct Domain;
struct SessionOptions;
struct KernelInfo;
struct KernelContext;
struct InferContext;
struct Attribute;
struct Value;
struct TypeAndShape;
struct CustomOp;

enum OnnxType : int {
  kAnyType = 0,
  kFloat = 1,
  kUint8 = 2,
  kInt8 = 3,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10
};
enum Presence : int { kRequired = 0, kOptional = 1, kVariadic = 2 };
enum AttributeType : int { kIntAttribute = 1, kIntsAttribute = 2 };
constexpr int kInvalidArgument = 2;

using Slot = void (*)();
// Both are set when the operators are registered.
extern const Slot* table;
extern int release;  // 24 for onnxruntime 1.24

template <int Index, class Signature>
struct Function;

template <int Index, class Result, class... Arguments>
struct Function<Index, Result(Arguments...)> {
  Result operator()(Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(table[Index])(arguments...);
  }
};

constexpr Function<0, Status*(int, const char*)> CreateStatus;
constexpr Function<2, const char*(const Status*)> GetErrorMessage;
constexpr Function<26, Status*(const char*, Domain**)> CreateCustomOpDomain;
constexpr Function<27, Status*(Domain*, const CustomOp*)> CustomOpDomain_Add;
constexpr Function<28, Status*(SessionOptions*, Domain*)> AddCustomOpDomain;
constexpr Function<51, Status*(const Value*, void**)> GetTensorMutableData;
constexpr Function<57, Status*(TypeAndShape**)> CreateTensorTypeAndShapeInfo;
constexpr Function<58, Status*(TypeAndShape*, OnnxType)> SetTensorElementType;
constexpr Function<59, Status*(TypeAndShape*, const int64_t*, size_t)> SetDimensions;
constexpr Function<60, Status*(const TypeAndShape*, OnnxType*)> GetTensorElementType;
constexpr Function<61, Status*(const TypeAndShape*, size_t*)> GetDimensionsCount;
constexpr Function<62, Status*(const TypeAndShape*, int64_t*, size_t)> GetDimensions;
constexpr Function<63, Status*(const TypeAndShape*, const char**, size_t)> GetSymbolicDimensions;
constexpr Function<65, Status*(const Value*, TypeAndShape**)> GetTensorTypeAndShape;
constexpr Function<85, Status*(const KernelInfo*, const char*, float*)> KernelInfoGetAttribute_float;
constexpr Function<86, Status*(const KernelInfo*, const char*, int64_t*)> KernelInfoGetAttribute_int64;
constexpr Function<87, Status*(const KernelInfo*, const char*, char*, size_t*)> KernelInfoGetAttribute_string;
constexpr Function<88, Status*(const KernelContext*, size_t*)> KernelContext_GetInputCount;
constexpr Function<89, Status*(const KernelContext*, size_t*)> KernelContext_GetOutputCount;
constexpr Function<90, Status*(const KernelContext*, size_t, const Value**)> KernelContext_GetInput;
constexpr Function<91, Status*(KernelContext*, size_t, const int64_t*, size_t, Value**)>
    KernelContext_GetOutput;
constexpr Function<93, void(Status*)> ReleaseStatus;
constexpr Function<99, void(TypeAndShape*)> ReleaseTensorTypeAndShapeInfo;
constexpr Function<130, Status*(SessionOptions*, const char*, const char*)> AddSessionConfigEntry;
constexpr Function<162, Status*(const KernelInfo*, const char*, float*, size_t*)>
    KernelInfoGetAttributeArray_float;
constexpr Function<163, Status*(const KernelInfo*, const char*, int64_t*, size_t*)>
    KernelInfoGetAttributeArray_int64;
constexpr Function<231, Status*(const KernelInfo*, size_t*)> KernelInfo_GetOutputCount;
constexpr Function<237, Status*(const SessionOptions*, const char*, int*)> HasSessionConfigEntry;
constexpr Function<244, Status*(const KernelInfo*, char*, size_t*)> KernelInfo_GetNodeName;
constexpr Function<268, Status*(const InferContext*, size_t, TypeAndShape**)>
    ShapeInferContext_GetInputTypeShape;
constexpr Function<269, Status*(const InferContext*, const char*, const Attribute**)>
    ShapeInferContext_GetAttribute;
constexpr Function<270, Status*(const InferContext*, size_t, const TypeAndShape*)>
    ShapeInferContext_SetOutputTypeShape;
constexpr Function<271, Status*(TypeAndShape*, const char**, size_t)> SetSymbolicDimensions;
constexpr Function<272, Status*(const Attribute*, AttributeType, void*, size_t, size_t*)> ReadOpAttr;
constexpr Function<274, Status*(const KernelContext*, void (*)(void*, size_t), size_t, size_t, void*)>
    KernelContext_ParallelFor;

struct ApiBase {
  const Slot* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

// OrtCustomOp, as of kApiVersion.
struct CustomOp {
  uint32_t version;
  Slot CreateKernel;  // superseded
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  OnnxType (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  OnnxType (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  Slot KernelCompute;  // superseded
  void (*KernelDestroy)(void*);
  Presence (*GetInputCharacteristic)(const CustomOp*, size_t);
  Presence (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  Status* (*CreateKernelV2)(const CustomOp*, const Slot*, const KernelInfo*, void**);
  Status* (*KernelComputeV2)(void*, KernelContext*);
  Status* (*InferOutputShapeFn)(const CustomOp*, InferContext*);
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
};

// Both take ownership of the status.
inline bool succeeded(Status* status) {
  if (status) ReleaseStatus(status);
  return !status;
}

inline void check(Status* status) {
  if (!status) return;
  const Error error(GetErrorMessage(status));
  ReleaseStatus(status);
  throw error;
}

// Runs `action`, and gives what it throws to onnxruntime as a status.
template <class Action>
Status* guarded(Action action) noexcept {
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    return CreateStatus(kInvalidArgument, error.what());
  }
}

struct Release {
  void operator()(TypeAndShape* info) const { ReleaseTensorTypeAndShapeInfo(info); }
};
using OwnedTypeAndShape = std::unique_ptr<TypeAndShape, Release>;

}  // namespace fuser::ort
