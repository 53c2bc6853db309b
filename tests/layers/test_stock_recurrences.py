"""Recurrence against its expansion and its stock forms, which are read and written."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

import fuser
from fuser.kernels import layers
from tests.graphs import Graph
from tests.kernels.recurrences import random_recurrence, recurrence_model
from tests.layers.comparing import fused_alike
from tests.running import assert_close, native_library, run

KERNELS = {kernel.op_name for kernel in get_all_opkernel_def()}
TOLERANCE = {"float32": 1e-5, "float16": 2e-3}
MICROSOFT = {"domain": "com.microsoft"}


def needs(name):
    return pytest.mark.skipif(name not in KERNELS, reason=f"this onnxruntime has no {name}")


def types(model):
    return [node.op_type for node in model.graph.node]


def natively(case):
    """Checks both targets and `unfuse`, and gives the operators on `fuser`."""
    native_library()
    fused_alike(case.model, thorough=True, feeds=[case.feeds])
    return types(fuser.fuse(case.model, target="fuser").model)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("stock", ["Scan", pytest.param("LinearAttention", marks=needs("LinearAttention"))])
def test_it_is_written_in_other_operators(stock, seed):
    inputs, form = random_recurrence(seed, **{3: {"tokens": 0}, 4: {"batch": 0}}.get(seed, {}))
    model, feed = recurrence_model(inputs, shapes=True, **form)
    written = fuser.fuse(model, runtime_version="1.24" if stock == "Scan" else "1.26").model
    assert stock in types(written)
    assert_close(run(written, feed), layers.recurrence(**inputs, **form), TOLERANCE)


@needs("LinearAttention")
@pytest.mark.parametrize(
    ("rule", "query_heads", "key_heads", "decays", "betas"),
    [("gated_delta", 2, 2, 4, 4), ("gated", 4, 1, 32, 0), ("delta", 2, 4, 0, 1), ("linear", 4, 4, 0, 0)],
)
def test_linear_attention_is_read(rule, query_heads, key_heads, decays, betas):
    g = Graph()
    inputs = [g.x(2, 11, query_heads * 8), g.input(g.normal(2, 11, key_heads * 8) / 4), g.x(2, 11, 20)]
    inputs += [g.x(2, 4, 8, 5), g.input(-abs(g.normal(2, 11, decays))) if decays else None]
    inputs += [g.input(g.normal(2, 11, betas) % 1)] if betas else []
    form = {"q_num_heads": query_heads, "kv_num_heads": 4, "update_rule": rule}
    assert "Recurrence" in natively(g.case(*g.LinearAttention(*inputs, outputs=2, **form, **MICROSOFT)))


@needs("GatedRMSNorm")
@pytest.mark.slow
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_its_gates_its_norm_and_its_split_become_one_node(activation):
    g = Graph()
    query, key, value = g.Split(g.input(g.normal(2, 11, 52) / 4), np.int64([16, 16, 20]), axis=-1, outputs=3)
    gates = g.x(2, 11, 4), g.normal(4), -abs(g.normal(4)), g.x(2, 11, 4)
    decay, beta = g.LinearAttentionGate(*gates, outputs=2, **MICROSOFT)
    form = {"q_num_heads": 2, "kv_num_heads": 4} | MICROSOFT
    y, present = g.LinearAttention(query, key, value, g.x(2, 4, 8, 5), decay, beta, outputs=2, **form)
    y = g.GatedRMSNorm(y, g.normal(5), g.x(2, 11, 20), activation=activation, **MICROSOFT)
    assert natively(g.case(y, present)) == ["Recurrence"]


@needs("GatedDeltaNet")
@pytest.mark.parametrize(
    ("lead", "packed", "decays", "gate"),
    [
        ((2, 6), False, (4,), "softplus"),
        ((2, 6), True, (4,), "none"),
        ((12,), False, (4, 8), "softplus"),
        ((12,), True, (4, 8), "sigmoid"),
    ],
)
def test_gated_delta_net_is_read(lead, packed, decays, gate):
    g = Graph()
    inputs = [g.x(*lead, 52), None, None] if packed else [g.x(*lead, *x) for x in ((2, 8), (2, 8), (4, 5))]
    inputs += [None, g.input(-abs(g.normal(*lead, *decays))), g.x(*lead, 4), g.x(2, 4, 5, 8)]
    inputs += [] if gate == "none" else [g.normal(4), g.normal(*decays)]
    form = {"qk_l2_norm": 1, "gate_activation": gate, "beta_activation": "sigmoid"}
    case = g.case(*g.GatedDeltaNet(*inputs, outputs=2, **form, **MICROSOFT))
    assert "Recurrence" in natively(case)
    assert types(fuser.fuse(case.model).model) == ["GatedDeltaNet"]
    written = fuser.fuse(case.model, runtime_version="1.32").model
    assert "LinearAttention" in types(written)
    assert_close(run(written, case.feeds), run(case.model, case.feeds), TOLERANCE)


@needs("GatedRMSNorm")
@pytest.mark.slow
def test_the_pieces_that_stand_alone():
    g = Graph()
    y = g.GatedRMSNorm(g.x(3, 20), g.normal(5), g.x(3, 20), **MICROSOFT)
    y = g.GatedAdd(y, g.x(3, 20), g.x(3, 1), **MICROSOFT)
    gates = g.LinearAttentionGate(
        g.x(1, 3, 4), g.normal(4), g.normal(4), g.x(1, 3, 4), outputs=2, **MICROSOFT
    )
    assert set(natively(g.case(y, *gates))) == {
        "Reshape",
        "Norm",
        "Activation",
        "GatedAdd",
        "LinearAttentionGate",
    }


@needs("LinearAttention")
@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ({"q_num_heads": 4}, "several heads of queries"),
        ({"q_num_heads": 2, "state_window": 2}, "state_window=2"),
    ],
)
def test_what_is_not_covered_stays(form, reason):
    native_library()
    g, form = Graph(), form | {"kv_num_heads": 2, "update_rule": "linear"} | MICROSOFT
    case = g.case(
        *g.LinearAttention(g.x(1, 3, 4 * form["q_num_heads"]), g.x(1, 3, 8), g.x(1, 3, 8), outputs=2, **form)
    )
    (layer,) = fuser.explain(case.model, target="fuser").layers
    assert reason in layer.reason.message


def test_onnx_s_linear_attention_is_read():
    native_library()
    g = Graph(27)
    inputs = g.x(1, 3, 8), g.x(1, 3, 8), g.x(1, 3, 6), g.x(1, 2, 4, 3), g.input(-abs(g.normal(1, 3, 2)))
    case = g.case(*g.LinearAttention(*inputs, outputs=2, q_num_heads=2, kv_num_heads=2, update_rule="gated"))
    written = fuser.fuse(case.model, target="fuser").model
    assert types(written) == ["Recurrence"]
    written.opset_import[0].version = 21
    wanted = layers.recurrence(
        *case.feeds.values(), heads=2, key_heads=2, key_size=4, value_size=3, scale=0.5
    )
    assert_close(run(written, case.feeds), wanted, TOLERANCE)


@pytest.mark.slow
def test_a_stored_model_keeps_its_meaning():
    """It holds version 1, with every input. Never write it again."""
    native_library()
    folder = Path(__file__).parents[1] / "models/data"
    stored, arrays = onnx.load(folder / "recurrence_v1.onnx"), dict(np.load(folder / "recurrence_v1.npz"))
    wanted = [arrays.pop("y"), arrays.pop("present")]
    for model in (stored, fuser.unfuse(stored).model, fuser.fuse(stored, target="fuser").model):
        assert_close(run(model, arrays), wanted, TOLERANCE)
    next(each for each in stored.graph.node[0].attribute if each.name == "version").i = 2
    for use in (fuser.unfuse, lambda model: run(model, arrays)):
        with pytest.raises(Exception, match="version"):
            use(stored)
