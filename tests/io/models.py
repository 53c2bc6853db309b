"""Small models for the tests of files, and ways to store and compare them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fuser.probing.model_builder import model_of
from tests.running import assert_close, session

K, N, BLOCK = 128, 64, 32
TOLERANCE = 1e-5
X = np.random.default_rng(0).standard_normal((8, K)).astype(np.float32)


def tensor(name, array, dtype=None):
    return numpy_helper.from_array(np.asarray(array, dtype), name)


def info(name, shape, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def node(op, inputs, output, **attrs):
    return helper.make_node(op, inputs.split(), output.split(), name=f"make_{output}", **attrs)


def unpack_chain(seed=0):
    """Two codes a byte -> scales -> Transpose -> MatMul, then a float MatMul that has to be carried over."""
    rng = np.random.default_rng(seed)
    nodes = [
        node("BitwiseAnd", "packed mask", "low"),
        node("BitShift", "packed four", "high", direction="RIGHT"),
        node("Concat", "low high", "pairs", axis=2),
        node("Reshape", "pairs blocks", "codes"),
        node("Cast", "codes", "floats", to=TensorProto.FLOAT),
        node("Sub", "floats eight", "centred"),
        node("Mul", "centred scales", "scaled"),
        node("Reshape", "scaled matrix", "rows"),
        node("Transpose", "rows", "weight", perm=[1, 0]),
        node("MatMul", "x weight", "hidden"),
        node("MatMul", "hidden head", "y"),
    ]
    initializers = [
        tensor("packed", rng.integers(0, 256, (N, K // 2, 1)), np.uint8),
        tensor("mask", 15, np.uint8),
        tensor("four", 4, np.uint8),
        tensor("blocks", [N, K // BLOCK, BLOCK], np.int64),
        tensor("eight", 8, np.float32),
        tensor("scales", rng.uniform(0.01, 0.1, (N, K // BLOCK, 1)), np.float32),
        tensor("matrix", [N, K], np.int64),
        tensor("head", rng.standard_normal((N, 24)), np.float32),
    ]
    return model_of(nodes, [info("x", ["m", K])], [info("y", ["m", 24])], initializers)


def initializer(model, name):
    return next(item for item in model.graph.initializer if item.name == name)


def write(model, path, locate=None):
    """`locate` gives the data file of a large tensor's name. Offsets are odd on purpose."""
    path.parent.mkdir(parents=True, exist_ok=True)
    stored = onnx.ModelProto.FromString(model.SerializeToString())
    files = {}
    for item in stored.graph.initializer:
        if locate is not None and len(item.raw_data) >= 1024:
            location = locate(item.name)
            data = files.setdefault(location, bytearray(3))
            point_to(item, location=location, offset=len(data), length=len(raw := item.raw_data))
            data += raw
    for location, data in files.items():
        (path.parent / location).parent.mkdir(parents=True, exist_ok=True)
        (path.parent / location).write_bytes(data)
    path.write_bytes(stored.SerializeToString())
    return path


def point_to(item, **entries):
    item.ClearField("raw_data")
    item.ClearField("external_data")
    item.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        item.external_data.add(key=key, value=str(value))


def first_output(model):
    """For X, whatever its input is called."""
    loaded = session(model)
    return loaded.run(None, {loaded.get_inputs()[0].name: X})[0]


def assert_computes(model, original):
    assert_close(first_output(model), first_output(original), TOLERANCE)


def contents(folder):
    """Every file and folder below, hidden ones too."""
    return {
        p.relative_to(folder).as_posix(): p.read_bytes() if p.is_file() else None for p in folder.rglob("*")
    }
