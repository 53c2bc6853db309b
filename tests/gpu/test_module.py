"""The torch module made from a MatMulNBits node."""

import numpy as np
import onnx_ir as ir
import pytest

pytest.importorskip("torch")
pytest.importorskip("triton")

import torch

from fuser.errors import FuserError
from fuser.kernels.gpu.module import MatMulNBits
from tests.gpu.products import assert_product, make_layer, rows_for


def node_of(layer, g_idx=None):
    arrays = (layer.b, layer.scales.ravel(), layer.zero_points, g_idx, layer.bias)
    values = [None if x is None else ir.val(f"in{i}", const_value=ir.tensor(x)) for i, x in enumerate(arrays)]
    attributes = {"K": layer.k, "N": layer.n, "bits": layer.bits, "block_size": layer.block_size}
    return ir.node("MatMulNBits", [ir.val("x"), *values], attributes, domain="com.microsoft", name="layer")


@pytest.mark.slow
@pytest.mark.parametrize("zero_point", ["none", "packed", "float"])
def test_the_module_computes_the_node(zero_point):
    layer = make_layer(10, 70, zero_point=zero_point)
    a = rows_for(layer, 6).reshape(2, 3, 70)
    module = MatMulNBits(node_of(layer, g_idx=np.arange(70, dtype=np.int32) // 32))
    assert_product(layer, a, module(torch.from_numpy(a)).numpy())
    assert module(torch.from_numpy(a[:0])).shape == (0, 3, 10)


def test_the_weight_follows_casts_moves_and_state_dicts():
    layer, other = make_layer(10, 64, zero_point="packed"), make_layer(10, 64, zero_point="packed")
    other.b[:], other.scales[:] = 0, 0
    module = MatMulNBits(node_of(other)).float()
    module.load_state_dict(MatMulNBits(node_of(layer)).state_dict())
    a = rows_for(layer, 2, "float32")
    assert_product(layer, a, module(torch.from_numpy(a).requires_grad_()).numpy())
    with pytest.raises(FuserError, match="got float64"):
        module.double()(torch.from_numpy(a))
    with pytest.raises(FuserError, match="x is on cpu, but the weight is on meta"):
        module.to("meta")(torch.from_numpy(a))


def test_what_cannot_become_a_module_is_refused():
    layer = make_layer(4, 64)
    with pytest.raises(FuserError, match="g_idx reorders"):
        MatMulNBits(node_of(layer, g_idx=np.arange(64, dtype=np.int32) % 2))
    for index, part in ((2, "scales"), (5, "bias")):
        node = node_of(layer)
        node.replace_input_with(index, ir.val("given", ir.DataType.FLOAT16))
        with pytest.raises(FuserError, match=f"its {part} is not constant"):
            MatMulNBits(node)
    with pytest.raises(FuserError, match=r"is Relu, not com\.microsoft MatMulNBits"):
        MatMulNBits(ir.node("Relu", [ir.val("x")]))
    with pytest.raises(FuserError, match="backend must be triton"):
        MatMulNBits(node_of(layer), backend="numpy")
    with pytest.raises(FuserError, match="must be K=64"):
        MatMulNBits(node_of(layer))(torch.zeros(2, 32))
