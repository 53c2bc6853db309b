"""The int4 Llama-2 chains: unpack_int4 -> DequantizeLinear -> Reshape -> Transpose -> MatMul."""

import numpy as np
import pytest

from tests.running import assert_close, run
from tests.weights.checking import fused, operators
from tests.weights.spellings import pack, unpack_int4, weight


def chain(
    g,
    *,
    expand,
    zero="uint8",
    style="bitwise",
    inputs=False,
    n=8,
    k=64,
    block=32,
    rows=(3,),
    dtype=np.float32,
):
    """Tensors have MatMulNBits' own layouts. `expand` broadcasts the scales and zero points first."""
    blocks = -(-k // block)
    signed = zero in ("signed", "signed-none")
    w = weight(g, n, blocks * block, block=block, signed=signed, dtype=dtype)
    store = g.input if inputs else g.constant

    def spread(value):
        if not expand:
            return g.Unsqueeze(value, [2])
        return g.Reshape(g.Expand(g.Unsqueeze(value, [2]), [n, blocks, block]), [n, -1])

    data = store(pack(w.codes.reshape(n, blocks, -1, 2), 4, np.uint8))
    operands = [
        unpack_int4(g, data, [n, -1] if expand else [n, blocks, block], style=style, signed=signed),
        spread(store(w.scales)),
    ]
    if zero.endswith("none"):
        w.zeros[:] = 0
    else:
        pairs = np.pad(w.zeros, [(0, 0), (0, blocks % 2)]).reshape(n, -1, 2)
        zeros = unpack_int4(g, store(pack(pairs, 4, np.uint8)), [n, -1], style=style, signed=signed)
        operands.append(spread(g.Slice(zeros, [0], [blocks], [1]) if blocks % 2 else zeros))
    axis, size = (1, 1) if expand else (2, block)
    matrix = g.Reshape(g.DequantizeLinear(*operands, axis=axis, block_size=size), [n, -1])
    if k % block:
        matrix = g.Slice(matrix, [0], [k], [1])
    x = g.x(*rows, k, dtype=dtype)
    case = g.case(g.MatMul(x, g.Transpose(matrix, perm=[1, 0])))
    assert_close(run(case.model, case.feeds), [(g.feeds[x] @ w.values()[:, :k].T).astype(dtype)])
    return case


VARIANTS = {
    "plain": {},
    "mod-div": {"style": "arithmetic"},
    "signed": {"zero": "signed"},
    "no-zero-point": {"zero": "none"},
    "signed-no-zero-point": {"zero": "signed-none"},
    "partial-block": {"n": 2, "k": 33, "block": 16},
    "partial-block-no-zero-point": {"n": 2, "k": 33, "block": 16, "zero": "none"},
    "one-block": {"k": 32},
    "vector": {"rows": ()},
    "batch": {"rows": (2, 3)},
    "rank-4": {"rows": (2, 1, 3)},
    "float16": {"dtype": np.float16},
}
every_chain = pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
both_forms = pytest.mark.parametrize("expand", [False, True], ids=["blocked", "expanded"])


@every_chain
@both_forms
def test_a_constant_chain_becomes_one_node(g, expand, variant):
    result = fused(chain(g, expand=expand, **variant))
    (report,) = result.report.weights
    assert operators(result.model) == {"MatMulNBits": 1}
    assert (report.k, report.n, report.bits) == (variant.get("k", 64), variant.get("n", 8), 4)
    assert (report.block_size, report.proof) == (variant.get("block", 32), "bit-exact")


@every_chain
def test_a_constant_chain_becomes_one_tiled_node(g, native, variant):
    result = fused(chain(g, expand=True, **variant), target="fuser")
    assert operators(result.model) == {"TiledMatMulNBits": 1}


@pytest.mark.slow
@every_chain
@both_forms
def test_weights_that_are_graph_inputs(g, expand, variant):
    case = chain(g, expand=expand, inputs=True, **variant)
    result = fused(case)
    assert operators(result.model)["MatMulNBits"] == 1
    assert not operators(result.model)["MatMul"]
    assert result.report.weights[0].proof == "sampled"
    assert result.model.graph.input == case.model.graph.input


@pytest.mark.parametrize("options", [{"target": "fuser"}, {"accuracy": "int8"}], ids=str)
def test_graph_inputs_are_never_prepacked(g, options):
    # Neither the tiled operator nor onnxruntime's int8 path can take weights that change between runs.
    fused(chain(g, expand=True, inputs=True), tolerance=2e-2 if "accuracy" in options else None, **options)


def test_scales_as_an_input_under_int8(g):
    # onnxruntime gives zeros for constant codes with variable scales at accuracy_level 4.
    w = weight(g)
    matrix = g.DequantizeLinear(w.codes.T, g.input(w.scales.T), w.zeros.T, axis=0, block_size=32)
    (report,) = fused(g.case(g.MatMul(g.x(3, 64), matrix)), accuracy="int8").report.weights
    assert (report.accuracy, report.proof) == ("exact", "sampled")
    assert report.warnings[0].startswith("float activations, and not int8: onnxruntime gives wrong results")
