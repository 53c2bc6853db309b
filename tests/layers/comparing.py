"""What must hold after layers are fused, judged by onnxruntime running the original with optimization off."""

import numpy as np
from onnx import helper

import fuser
from tests.running import assert_close, native_library, run_each
from tests.weights.checking import nodes

# As a share of an output's largest value.
TOLERANCE = {"float32": 2e-5, "float16": 1e-2}
# Batch, tokens, past, which keys the mask hides, and how large the values are.
CASES = [
    (1, 1, 0, "none", 1),
    (2, 5, 0, "right", 1),
    (3, 6, 3, "left", 1),
    (2, 1, 9, "holes", 2),
    (4, 4, 4, "row", 1),
    (1, 35, 2, "holes", 0.01),
]


def targets():
    native_library()
    return "fuser", "onnxruntime"


def padding(random, batch, length, hidden):
    places, rows = np.arange(length), np.arange(batch)[:, None]
    seen = {
        "none": places + rows >= 0,
        "right": places < length - rows - 1,
        "left": places > rows,
        "holes": (random.random((batch, length)) < 0.6) | (places == 0),
        "row": (places >= 0) & (rows != 1),
    }
    return seen[hidden]


def feeds_of(model):
    for seed, (batch, tokens, past, hidden, amplitude) in enumerate(CASES):
        random, feed = np.random.default_rng(seed), {}
        sizes = {"batch": batch, "tokens": tokens, "past": past, "total": past + tokens, "frames": past + 2}
        for value in model.graph.input:
            tensor = value.type.tensor_type
            dims = [sizes.get(dim.dim_param, dim.dim_value) for dim in tensor.shape.dim]
            if value.name == "flag":
                data = seed % 2
            elif value.name == "mask":
                data = padding(random, *dims, hidden)
            else:
                data = random.standard_normal(dims) * amplitude
            feed[value.name] = np.asarray(data).astype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        yield feed


def fused_alike(model, *, thorough=False, feeds=None, rounding=0):
    """Fuses for both CPU targets, and compares the results. Gives the layers reported on `fuser`.

    `rounding` is for an original that itself rounds more coarsely than its type does.
    """
    feeds = feeds or list(feeds_of(model))
    wanted, layers = run_each(model, feeds), {}
    tolerance = {dtype: max(share, rounding) for dtype, share in TOLERANCE.items()}

    def assert_gives_wanted(written, label):
        for case, (found, originals) in enumerate(zip(run_each(written, feeds), wanted, strict=True)):
            assert_close(found, originals, tolerance, message=f"{label}, case {case}")

    for target in targets():
        result = fuser.fuse(model, target=target)
        layers[target] = result.report.layers
        misread = [x.reason for x in layers[target] if x.reason and x.reason.code == "check-failed"]
        assert not misread, misread
        assert_gives_wanted(result.model, target)
        if thorough:
            written = result.model.SerializeToString()
            assert fuser.fuse(model, target=target).model.SerializeToString() == written, "not deterministic"
            assert fuser.fuse(result.model, target=target).model.SerializeToString() == written, "not settled"
            plain = fuser.unfuse(result.model).model
            assert {node.domain for node in nodes(plain)} <= {"", "local"}
            assert_gives_wanted(plain, f"unfused from {target}")
    return layers["fuser"]


def fused(layers, kind):
    return [layer for layer in layers if layer.kind == kind and layer.status == "fused"]


def assert_all_fused(layers, **counts):
    assert not [(layer.kind, layer.reason) for layer in layers if layer.status == "left"]
    assert {kind: len(fused(layers, kind)) for kind in counts} == counts
