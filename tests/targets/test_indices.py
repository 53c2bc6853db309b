"""An index that is negative or out of range does the same, whichever operator looks its row up."""

import ml_dtypes
import numpy as np
import pytest

import fuser
from tests.running import run, run_each
from tests.targets.builders import ops, parse

RANDOM = np.random.default_rng(0)
ROWS = 5


def lookup(node, index_type, **tensors):
    return parse(
        f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        g ({index_type}[n] i) => (float[] y) {{ {node} }}""",
        **tensors,
    )


def cases(index_type):
    """Those that are in range, and those that are not."""
    limits = np.iinfo(index_type)
    outside = [ROWS, -ROWS - 1, limits.max, limits.min]
    return np.array([0, ROWS - 1, -1, -ROWS], index_type), np.array(outside, index_type)


@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_the_zeros_of_gather_block_quantized_last_through_every_conversion(index_type):
    model = lookup(
        "y = com.microsoft.GatherBlockQuantized <bits = 4, block_size = 32> (codes, i, scales)",
        index_type,
        codes=RANDOM.integers(0, 256, (ROWS, 32), np.uint8),
        scales=RANDOM.uniform(0.5, 1, (ROWS, 2)).astype(np.float32),
    )
    inside, outside = cases(index_type)
    [rows] = run(model, {"i": inside})
    tiled = fuser.fuse(model, target="fuser").model
    assert ops(tiled) == ["TiledGather"]
    standard = [
        fuser.unfuse(each, style=style).model for each in (model, tiled) for style in ("qdq", "unpack")
    ]
    for written in (tiled, fuser.fuse(tiled, target="fuser").model, *standard):
        [found] = run(written, {"i": np.concatenate([outside, inside])}, optimize=True)
        np.testing.assert_allclose(found, np.concatenate([np.zeros_like(rows), rows]), rtol=1e-6)


@pytest.mark.parametrize(("axis", "blocks"), [(0, 2), (1, 2), (2, 0)])
def test_unfuse_gives_zeros_along_any_axis(axis, blocks):
    shape = [ROWS] * 3
    shape[blocks] = 16
    model = lookup(
        f"""y = com.microsoft.GatherBlockQuantized
            <block_size = 16, gather_axis = {axis}, quantize_axis = {blocks}> (codes, i, scales)""",
        "int64",
        codes=RANDOM.integers(-8, 8, shape).astype(ml_dtypes.int4),
        scales=RANDOM.uniform(0.5, 1, [1 if size == 16 else size for size in shape]).astype(np.float32),
    )
    inside, outside = cases("int64")
    [rows] = run(model, {"i": inside})
    [found] = run(fuser.unfuse(model).model, {"i": np.concatenate([outside, inside])})
    np.testing.assert_allclose(found, np.concatenate([np.zeros_like(rows), rows], axis), rtol=1e-6)


def test_the_error_of_gather_lasts_through_tiling_and_back():
    model = lookup(
        "table = DequantizeLinear <axis = 1, block_size = 32> (codes, scales)  y = Gather(table, i)",
        "int64",
        codes=RANDOM.integers(-8, 8, (ROWS, 64)).astype(ml_dtypes.int4),
        scales=RANDOM.uniform(0.5, 1, (ROWS, 2)).astype(np.float32),
    )
    tiled = fuser.fuse(model, target="fuser").model
    assert ops(tiled) == ["TiledGather"]
    for written in (model, tiled, fuser.unfuse(tiled).model):
        with pytest.raises(Exception, match=r"index|indices"):
            run_each(written, [{"i": np.array([ROWS])}])
