"""Models that hold version 1 of the layer operators.

`fuse --target fuser` wrote them; never write them again.
"""

from pathlib import Path

import onnx
import pytest

import fuser
from tests.fusion.checking import operators
from tests.models.exports import assert_same, quantized
from tests.models.test_fused_nodes import residual_and_norm

STORED = {
    "optimum_llama": (lambda: quantized("optimum_llama"), {"TiledAttention", "TiledLayerMatMul"}),
    "transformers_phi": (lambda: quantized("transformers_phi"), {"Rotary", "Activation"}),
    "norm": (residual_and_norm, {"Norm"}),
}


@pytest.mark.parametrize("name", STORED)
def test_a_stored_model_runs_unfuses_and_fuses_again(name):
    stored, (original, held) = onnx.load(Path(__file__).parent / "data" / f"{name}_v1.onnx"), STORED[name]
    assert held <= operators(stored).keys()
    for model in (stored, fuser.unfuse(stored).model, fuser.fuse(stored, target="fuser").model):
        assert_same(original(), model)
