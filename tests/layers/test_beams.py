"""A TiledAttention with beams or with narrower keys, where our kernels are absent."""

import numpy as np
import pytest

import fuser
from fuser.kernels import layers
from tests.kernels.layers import attention_model
from tests.kernels.weights import activations
from tests.running import assert_close, run


@pytest.mark.parametrize("write", [fuser.unfuse, fuser.fuse])
@pytest.mark.parametrize(("beams", "dtype"), [(2, "float32"), (3, "float16"), (None, "float16")])
def test_other_operators_give_the_same_results(write, beams, dtype):
    inputs = {"q": activations(6, 2, 32)}
    inputs |= {name: activations(6, 2, 9, 16, seed=seed).astype(dtype) for seed, name in enumerate("kv", 2)}
    inputs |= {"beams": np.array([beams])} if beams else {}
    form = {"heads": 2, "kv_heads": 2, "scale": 0.25}
    model, feed = attention_model(inputs, shapes=True, **form)
    written = write(model).model
    assert "TiledAttention" not in {node.op_type for node in written.graph.node}
    assert_close(run(written, feed)[0], layers.attention(**inputs, **form)[0], 1e-5, pointwise=True)
