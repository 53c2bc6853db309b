"""Models that hold version 1 of the layer operators.

`fuse --target fuser` wrote them; never write them again.
"""

from pathlib import Path

import numpy as np
import onnx
import pytest

import fuser
from tests.models.exports import assert_same, quantized
from tests.models.test_fused_nodes import residual_and_norm
from tests.run.builders import parsed
from tests.running import assert_close, run
from tests.weights.checking import operators

DATA = Path(__file__).parent / "data"
STORED = {
    "optimum_llama": (lambda: quantized("optimum_llama"), {"TiledAttention", "TiledLayerMatMul"}),
    "transformers_phi": (lambda: quantized("transformers_phi"), {"Rotary", "Activation"}),
    "norm": (residual_and_norm, {"Norm"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STORED)
def test_a_stored_model_runs_unfuses_and_fuses_again(name):
    stored, (original, held) = onnx.load(DATA / f"{name}_v1.onnx"), STORED[name]
    assert held <= operators(stored).keys()
    for model in (stored, fuser.unfuse(stored).model, fuser.fuse(stored, target="fuser").model):
        assert_same(original(), model)


def lookup_and_shared_keys():
    """Rows that may be out of range, and keys that serve a whole batch under a Where."""
    model = parsed("""(int64[b,s] i, float[c,2,t,8] k, float[c,2,t,8] v, bool[b,1,s,t] keep)
        => (float[b,2,s,8] y) <int64[4] apart = {0, 0, 2, 8}, float fill = {-1e9}> {
        x = com.microsoft.GatherBlockQuantized <bits = 4, block_size = 16> (codes, i, scales)
        h = Reshape(x, apart)  q = Transpose <perm = [0, 2, 1, 3]> (h)
        kt = Transpose <perm = [0, 1, 3, 2]> (k)  all = MatMul(q, kt)
        seen = Where(keep, all, fill)  p = Softmax(seen)  y = MatMul(p, v) }""")
    stored = {"codes": np.arange(40, dtype=np.uint8).reshape(5, 8) * 37, "scales": np.full((5, 1), 0.1, "f4")}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in stored.items())
    return model


def test_a_stored_model_keeps_the_meaning_of_its_broadcast_its_mask_and_its_lookup():
    stored = onnx.load(DATA / "attributes_v1.onnx")
    held = {attribute.name for node in stored.graph.node for attribute in node.attribute}
    assert {"broadcast", "strict_keep", "zero_outside"} <= held
    k, v = np.random.default_rng(0).standard_normal((2, 1, 2, 4, 8), np.float32)
    k[:, :, 3] = np.inf
    feeds = {
        "i": np.array([[0, 9], [-1, 2]]),
        "k": k,
        "v": v,
        "keep": np.tile(np.arange(4) < 3, (2, 1, 2, 1)),
    }
    again = (fuser.unfuse(stored), fuser.fuse(stored), fuser.fuse(stored, target="fuser"))
    for model in (stored, *(result.model for result in again)):
        assert_close(run(model, feeds), run(lookup_and_shared_keys(), feeds))


@pytest.mark.parametrize("name", ["beams", "places", "query_cos", "ends", "expansion", "tokens"])
def test_a_stored_attention_keeps_the_meaning_of_its_last_inputs(name):
    """The numpy reference gave the stored results."""
    stored, arrays = onnx.load(DATA / f"attention_{name}_v1.onnx"), np.load(DATA / "attention_v1.npz")
    assert name in stored.graph.node[0].input
    again = (fuser.unfuse(stored), fuser.fuse(stored), fuser.fuse(stored, target="fuser"))
    for model in (stored, *(result.model for result in again)):
        assert_close(run(model, {"q": arrays[f"{name}/q"]})[0], arrays[f"{name}/y"])


def test_a_stored_int8_cache_keeps_its_meaning():
    """The numpy reference gave the stored result."""
    stored, arrays = onnx.load(DATA / "attention_int8_v1.onnx"), np.load(DATA / "attention_int8_v1.npz")
    for model in (stored, fuser.unfuse(stored).model, fuser.fuse(stored, target="fuser").model):
        y, keys, _ = run(model, {"q": arrays["q"]})
        assert_close(y, arrays["y"], 3e-4)
        np.testing.assert_array_equal(keys, arrays["present_key"])
