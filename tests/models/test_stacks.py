"""One layer part straight after another, as benchmarks/layer_costs.py stacks them."""

import pytest

import fuser
from benchmarks.layer_costs import LAYERS, PARTS, stack
from tests.weights.checking import operators


@pytest.mark.slow
@pytest.mark.parametrize("part", [name for name, body in PARTS.items() if "ai.fuser" not in body])
def test_no_region_is_kept_alive_by_the_next(part):
    result = fuser.fuse(stack(PARTS[part]), target="fuser", check=True)
    assert [layer.status for layer in result.report.layers] == ["fused"] * LAYERS
    assert not operators(result.model).keys() & {"Softmax", "MatMul", "Sqrt", "Sigmoid", "Erf", "Tanh", "Mul"}
