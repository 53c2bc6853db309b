"""The real exports of whole layers, as they are and with int4 weights."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import fuser
from tests.weights.checking import nodes

FOLDER = Path(__file__).parents[2] / "onnx_models" / "layers"
MANIFEST = json.loads((FOLDER / "manifest.json").read_text())
TARGETS = ("onnxruntime", "fuser")


def export(name):
    return onnx.load(FOLDER / f"{name}.onnx")


def quantized(name, block=16):
    """Each stored operand of a MatMul becomes int8 codes in [-8, 7], Cast, Mul and Reshape."""
    model = export(name)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    weights = {node.input[1] for node in model.graph.node if node.op_type == "MatMul"} & stored.keys()
    chains = []
    for name in sorted(weights):
        array = numpy_helper.to_array(stored[name])
        if array.ndim != 2 or array.shape[0] % block:
            continue
        blocks = array.reshape(-1, block, array.shape[1])
        scales = np.abs(blocks).max(1, keepdims=True) / 7
        parts = {"codes": np.rint(blocks / scales).astype(np.int8), "scales": scales, "shape": array.shape}
        model.graph.initializer.remove(stored[name])
        model.graph.initializer.extend(
            numpy_helper.from_array(np.array(part), f"{name}.{role}") for role, part in parts.items()
        )
        chains += [
            helper.make_node("Cast", [f"{name}.codes"], [f"{name}.wide"], to=onnx.TensorProto.FLOAT),
            helper.make_node("Mul", [f"{name}.wide", f"{name}.scales"], [f"{name}.blocks"]),
            helper.make_node("Reshape", [f"{name}.blocks", f"{name}.shape"], [name]),
        ]
    rest = list(model.graph.node)
    del model.graph.node[:]
    model.graph.node.extend(chains + rest)
    return model


def statuses(report, kind):
    return Counter(layer.status for layer in report.layers if layer.kind == kind)


def domains(model):
    return {node.domain for node in nodes(model)}


def assert_same(original, model):
    verification = fuser.verify(original, model)
    assert verification.passed, verification.summary


def assert_settled(result, **options):
    assert fuser.fuse(result.model, **options).model.SerializeToString() == result.model.SerializeToString()
