"""Valid models, and seeded ways to damage them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fuser.probing.model_builder import model_of
from tests.io.models import BLOCK, K, N, info, node, tensor, unpack_chain

NUMBERS = [-(1 << 40), -33, -3, -2, -1, 0, 1, 2, 3, 4, 5, 7, 8, 16, 32, 48, 64, 128, 1 << 40]
TYPES = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 14, 16, 17, 21, 22, 77]
ATTRIBUTES = ["axis", "block_size", "perm", "to", "transA", "transB", "alpha", "bits", "K", "N", "allowzero"]
OPERATORS = ["Add", "Sub", "Mul", "Div", "Mod", "Pow", "MatMul", "Gather", "Expand", "Reshape", "Abs", "Tile"]


def _weights(shape, dtype, rng):
    return rng.integers(0, 16, shape).astype(helper.tensor_dtype_to_np_dtype(dtype))


def _scales(shape, rng):
    return tensor("scales", rng.uniform(0.01, 0.1, shape), np.float32)


def qdq_gemm(rng):
    nodes = [
        node("DequantizeLinear", "codes scales zeros", "weight", axis=1, block_size=BLOCK),
        node("Gemm", "x weight bias", "y", transB=1, alpha=0.5),
    ]
    initializers = [
        tensor("codes", _weights((N, K), TensorProto.UINT4, rng)),
        _scales((N, K // BLOCK), rng),
        tensor("zeros", _weights((N, K // BLOCK), TensorProto.UINT4, rng)),
        tensor("bias", rng.standard_normal(N), np.float32),
    ]
    return model_of(nodes, [info("x", ["m", K])], [info("y", ["m", N])], initializers)


def words(rng):
    nodes = [
        node("BitShift", "words shifts", "shifted", direction="RIGHT"),
        node("BitwiseAnd", "shifted mask", "nibbles"),
        node("Constant", "", "matrix", value=tensor("matrix", [K, N])),
        node("Reshape", "nibbles matrix", "codes"),
        node("Cast", "codes", "floats", to=TensorProto.FLOAT),
        node("Gather", "scales groups", "spread", axis=0),
        node("Mul", "floats spread", "weight"),
        node("MatMul", "x weight", "product"),
        node("Add", "product bias", "y"),
    ]
    initializers = [
        tensor("words", rng.integers(0, 1 << 32, (K // 8, 1, N)), np.uint32),
        tensor("shifts", np.arange(0, 32, 4).reshape(8, 1), np.uint32),
        tensor("mask", 15, np.uint32),
        _scales((K // BLOCK, N), rng),
        tensor("groups", rng.permutation(K) // BLOCK),
        tensor("bias", rng.standard_normal(N), np.float32),
    ]
    return model_of(nodes, [info("x", ["m", K])], [info("y", ["m", N])], initializers)


def tied_embedding(rng):
    nodes = [
        node("ArgMax", "x", "ids", axis=1, keepdims=0),
        node("DequantizeLinear", "codes scales", "table", axis=0),
        node("Gather", "table ids", "rows", axis=0),
        node("Transpose", "table", "weight", perm=[1, 0]),
        node("MatMul", "rows weight", "y"),
    ]
    initializers = [tensor("codes", rng.integers(-128, 128, (K, N)), np.int8), _scales(K, rng)]
    return model_of(nodes, [info("x", ["m", K])], [info("y", ["m", K])], initializers)


def already_fused(rng):
    attrs = {"K": K, "N": N, "bits": 4, "block_size": BLOCK}
    initializers = [
        tensor("b", rng.integers(0, 256, (N, K // BLOCK, BLOCK // 2)), np.uint8),
        _scales((N, K // BLOCK), rng),
        tensor("zeros", rng.integers(0, 256, (N, K // BLOCK // 2)), np.uint8),
    ]
    nodes = [node("MatMulNBits", "x b scales zeros", "y", domain="com.microsoft", **attrs)]
    return model_of(nodes, [info("x", ["m", K])], [info("y", ["m", N])], initializers)


MODELS = [lambda rng: unpack_chain(), qdq_gemm, words, tied_embedding, already_fused]


def pick(items, rng):
    return items[int(rng.integers(len(items)))]


def attributes(model, rng):
    target = pick([each for each in model.graph.node if each.attribute], rng)
    if rng.random() < 0.3:
        target = pick(model.graph.node, rng)
    name = pick(ATTRIBUTES, rng)
    if target.attribute and rng.random() < 0.8:
        name = target.attribute.pop(int(rng.integers(len(target.attribute)))).name
    number = pick(NUMBERS, rng)
    values = {"perm": rng.integers(-1, 3, rng.integers(1, 4)).tolist(), "alpha": float(number)}
    value = values.get(name, number) if rng.random() < 0.85 else pick([0.5, "LEFT", [number]], rng)
    if rng.random() < 0.85:
        target.attribute.append(helper.make_attribute(name, value))


def shapes(model, rng):
    item = pick(model.graph.initializer, rng)
    array = numpy_helper.to_array(item)
    choice = rng.integers(6)
    if choice == 0:
        pick(
            pick([*model.graph.input, *model.graph.output], rng).type.tensor_type.shape.dim, rng
        ).dim_value = pick(NUMBERS, rng)
    elif choice == 1:
        item.dims.insert(int(rng.integers(len(item.dims) + 1)), pick([1, 1, 1, 0, 2, -1], rng))
    elif choice == 2:
        item.dims[:] = rng.permutation(list(item.dims)).astype(int).tolist()
    elif choice == 3 and array.ndim:
        kept = np.arange(pick([0, 1, 1, 3], rng))
        item.CopyFrom(tensor(item.name, array.take(kept, int(rng.integers(array.ndim)), mode="wrap")))
    elif choice == 4:
        item.dims[:] = [array.size]
    else:
        array = array.copy()
        array.reshape(-1)[rng.integers(array.size)] = np.array(pick(NUMBERS, rng)).astype(array.dtype)
        item.CopyFrom(tensor(item.name, array))


def types(model, rng):
    item, dtype, choice = pick(model.graph.initializer, rng), pick(TYPES, rng), rng.integers(5)
    if choice == 0:
        item.data_type = dtype
    elif choice == 1:
        pick([*model.graph.input, *model.graph.output], rng).type.tensor_type.elem_type = dtype
    elif choice == 2:
        model.graph.value_info.append(
            info(pick(model.graph.node, rng).output[0], [pick(NUMBERS, rng)], dtype)
        )
    elif choice == 3:
        model.opset_import[0].version = pick([-1, 1, 9, 12, 13, 18, 19, 23, 99], rng)
    elif dtype not in (0, 8, 77):
        array = numpy_helper.to_array(item).astype(np.float64)
        item.CopyFrom(tensor(item.name, array.astype(helper.tensor_dtype_to_np_dtype(dtype))))


def edges(model, rng):
    graph = model.graph
    names = ["", "x", *(item.name for item in graph.initializer), *(each.output[0] for each in graph.node)]
    target, choice = pick([each for each in graph.node if each.input], rng), rng.integers(7)
    if choice <= 1:
        target.input[rng.integers(len(target.input))] = pick(names, rng)
    elif choice == 2:
        target.input.reverse()
    elif choice == 3:
        target.input.pop() if rng.random() < 0.5 else target.input.append(pick(names, rng))
    elif choice == 4:
        target.op_type = pick(OPERATORS, rng)
    elif choice == 5:
        graph.output.append(onnx.ValueInfoProto(name=pick(names, rng)))
    else:
        item = pick(graph.initializer, rng)
        graph.input.append(info(item.name, item.dims, item.data_type))


def flip_bytes(model, rng):
    """Mostly in the structure: weights are most of the file, and any value of theirs is valid."""
    data = bytearray(model.SerializeToString())
    structure = np.ones(len(data), bool)
    for item in model.graph.initializer:
        if len(item.raw_data) > 64 and rng.random() < 0.9:
            start = data.index(item.raw_data)
            structure[start : start + len(item.raw_data)] = False
    for position in rng.choice(np.flatnonzero(structure), rng.integers(1, 3)):
        data[position] ^= 1 << int(rng.integers(8))
    return bytes(data)


KINDS = {"attributes": attributes, "shapes": shapes, "types": types, "edges": edges, "bytes": flip_bytes}


def mutant(kind, seed):
    """The bytes of a model file."""
    rng = np.random.default_rng(seed)
    model = MODELS[seed % len(MODELS)](rng)
    with np.errstate(all="ignore"):
        return KINDS[kind](model, rng) or model.SerializeToString()
