"""Which accuracy an attention gets."""

import numpy as np
import pytest

import fuser
from fuser.kernels import layers
from tests.kernels.layers import attention_model
from tests.kernels.weights import activations
from tests.running import assert_close, run

INPUTS = {name: activations(1, 2, 80, 16, seed=seed) for seed, name in enumerate("qkv")}
FORM = {"heads": 2, "kv_heads": 2, "scale": 0.25}


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("had", ["exact", "int8"])
@pytest.mark.parametrize("asked", [None, "exact", "int16", "int8"])
def test_only_int8_rounds_and_no_option_changes_nothing(had, asked):
    model, _ = attention_model(INPUTS, shapes=True, attention_accuracy=had, **FORM)
    (node,) = fuser.fuse(model, target="fuser", accuracy=asked).model.graph.node
    is_rounded = any((x.name, x.s) == ("attention_accuracy", b"int8") for x in node.attribute)
    assert is_rounded == ((asked or had) == "int8")


@pytest.mark.parametrize("write", [fuser.unfuse, fuser.fuse])
def test_other_operators_compute_it_in_floats(write):
    model, feed = attention_model(INPUTS, shapes=True, attention_accuracy="int8", **FORM)
    y = run(write(model).model, feed)[0]
    assert_close(y, layers.attention(**INPUTS, **FORM)[0].astype(np.float32), 1e-5, pointwise=True)
