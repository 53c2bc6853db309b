"""The real exports of mixtures of experts, quantized."""

import math
from pathlib import Path

import onnx
import pytest

import fuser
from tests.kernels.weights import needs_native
from tests.weights.checking import nodes, tensors

EXPORTS = sorted((Path(__file__).parents[2] / "onnx_models" / "experts").glob("*.onnx"))
ROUTER = 4 * 64


@pytest.mark.slow
@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)
@pytest.mark.parametrize(
    ("target", "quantize"), [("onnxruntime", "int8"), pytest.param("fuser", "int4", marks=needs_native)]
)
def test_no_expert_stays_float(path, target, quantize):
    """The check also decodes one token, for which two experts of each layer get no rows."""
    result = fuser.fuse(path, target=target, quantize=quantize, check=True, strict=True)
    scales = {
        node.input[2]
        for node in nodes(result.model)
        if node.op_type in ("MatMulNBits", "GatherBlockQuantized")
    }
    floats = [
        x for x in tensors(result.model) if x.data_type == onnx.TensorProto.FLOAT and x.name not in scales
    ]
    assert max(math.prod(x.dims) for x in floats) == ROUTER
