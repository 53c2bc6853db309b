"""The real exports of whole layers, as they are and with int4 weights."""

import html
import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import fuser
from fuser.registry import KINDS
from fuser.report.explanation import render_explanation
from fuser.report.files import report_json
from fuser.report.page import report_html
from fuser.report.phrases import layer_groups
from fuser.report.summary import render_summary
from fuser.report.terminal import as_text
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


def renderings(report):
    """The words of the summary, the explanation and the page."""
    page = html.unescape(re.sub("<[^>]+>", " ", report_html(report)))
    texts = as_text(render_summary(report)), as_text(render_explanation(report)), page
    return [" ".join(text.split()) for text in texts]


def assert_reasons_agree(report):
    """Each layer that is not ours in the end has a reason, and every full form of the report gives it."""
    ours = {kind.operator.name for kind in KINDS} | {"TiledLayerMatMul"}
    for layer, stored in zip(report.layers, json.loads(report_json(report))["layers"], strict=True):
        assert layer.reason or layer.status in ("fused", "rewritten") or layer.operator in ours
        assert stored["reason"] == (layer.reason and vars(layer.reason))
    reasons = [group[0].reason for _, group in layer_groups(report.layers) if group[0].reason]
    for text in renderings(report)[1:] if reasons else ():
        assert all(reason.code in text and reason.message in text for reason in reasons)
    assert report.target != "fuser" or not any(reason.code == "target" for reason in reasons)
