"""Raising the opset keeps what every other node means, or is refused."""

import itertools

import numpy as np
import onnx
import pytest

from fuser import FuserError, unfuse
from fuser.graph.opsets import CHANGES, OLDEST
from tests.running import run_each
from tests.targets.builders import assert_standard, one_node, opset, parse


def followed_by(version, text, rank):
    """`text` makes y of p, a float32 [2, 2, 4, 4] that comes out of MatMulNBits."""
    return parse(
        f"""<ir_version: 7, opset_import: ["": {version}, "com.microsoft": 1]>
        g (float[2,2,4,96] x) => (float[{",".join("?" * rank)}] y) {{
            p = com.microsoft.MatMulNBits <K=96, N=4, bits=4, block_size=32> (x, b0, scales0)
            {text}
        }}""",
        **one_node(n=4).constants,
    )


def constant(name, kind, values):
    return f"{name} = Constant <value = {kind} {{{values}}}> ()"


CONVERTED = [
    (12, "y = Softmax(p)", 4),
    (12, "y = LogSoftmax <axis=-2> (p)", 4),
    (12, "y = Hardmax <axis=2> (p)", 4),
    (12, "y = Softmax <axis=3> (p)", 4),
    (12, "u = Unsqueeze <axes=[0,2]> (p)  y = Squeeze <axes=[2]> (u)", 5),
    (12, "y = ReduceSum <axes=[1], keepdims=0> (p)", 3),
    (17, "y = ReduceMean <axes=[-1,0]> (p)", 4),
    (17, "y = ReduceMax (p)", 4),
    (12, "a, y = Split <axis=3, split=[1,3]> (p)", 4),
    (13, "a, y = Split <axis=2> (p)", 4),
    (9, "y = Slice <starts=[1], ends=[3], axes=[2]> (p)", 4),
    (9, "y, i = TopK <k=2> (p)", 4),
    (10, "y = Clip <max=1.5> (p)", 4),
    (10, "y = Clip <min=-1.0, max=2.0> (p)", 4),
    (10, "y = Pad <pads=[0,0,1,0,0,0,0,2], value=3.0> (p)", 4),
    (7, "y, mask = Dropout <ratio=0.3> (p)", 4),
    (8, constant("s", "float[2]", "1, 2") + " y = BatchNormalization <spatial=1> (p, s, s, s, s)", 4),
    (9, constant("i", "int64[1,1,1,1]", 1) + constant("v", "float[1,1,1,1]", 7) + " y = Scatter(p, i, v)", 4),
    (
        15,
        constant("r", "float[1,4]", "0.3, 0.4, 2.5, 3")
        + constant("i", "int64[1]", 1)
        + " y = RoiAlign <output_height=2, output_width=2> (p, r, i)",
        4,
    ),
    (
        19,
        constant("at", "float[2,1,1,2]", "0.1, 0.3, -0.5, 0.2") + ' y = GridSample <mode="bicubic"> (p, at)',
        4,
    ),
    (19, "r = ReduceSum(p, last)  y = DFT(r)".replace("r =", constant("last", "int64[1]", 3) + " r ="), 4),
    (
        12,
        constant("go", "bool", 1)
        + " y = If(go) <then_branch = a () => (float[?,?,?,?] t) { t = Softmax(p) },"
        " else_branch = b () => (float[?,?,?,?] e) { e = Neg(p) }>",
        4,
    ),
]


@pytest.mark.parametrize(("version", "text", "rank"), CONVERTED)
def test_nodes_keep_their_meaning(version, text, rank):
    model = followed_by(version, text, rank)
    feeds = [{"x": np.random.default_rng(0).normal(size=(2, 2, 4, 96)).astype(np.float32) / 4}]
    for style, needed in (("qdq", 21), ("unpack", max(version, 10))):
        raised = unfuse(model, style=style).model
        assert_standard(raised)
        assert opset(raised) == needed
        np.testing.assert_allclose(run_each(raised, feeds)[0][0], run_each(model, feeds)[0][0], atol=1e-5)


def test_what_cannot_be_converted_is_refused_and_unpack_still_works():
    text = constant("s", "float[4]", "1, 1, 2, 2") + " y = Resize(p, s)"
    with pytest.raises(FuserError, match=r"opset from 10 to 21: Resize node .* --style unpack"):
        unfuse(followed_by(10, text, 4))
    assert opset(unfuse(followed_by(10, text, 4), style="unpack").model) == 10


def test_a_newer_opset_is_not_lowered():
    assert opset(unfuse(one_node().model(opset=23)).model) == 23


def test_every_change_of_signature_that_onnx_records_is_listed():
    schemas = [schema for schema in onnx.defs.get_all_schemas_with_history() if schema.domain == ""]
    schemas.sort(key=lambda schema: (schema.name, schema.since_version))
    changes = set()
    for old, new in itertools.pairwise(schemas):
        if old.name != new.name or not OLDEST < new.since_version <= 21:
            continue
        lost = old.attributes.keys() - new.attributes.keys()
        defaults = [
            (attr.default_value, new.attributes[name].default_value)
            for name, attr in old.attributes.items()
            if name not in lost and attr.default_value.name
        ]
        if lost or new.deprecated or new.min_input > old.min_input or any(a != b for a, b in defaults):
            changes.add((new.name, new.since_version))
    assert len(changes) > 25
    assert not changes - {(op, version) for op, versions in CHANGES.items() for version in versions}
