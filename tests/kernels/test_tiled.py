"""The tiled layout, in numpy alone."""

import itertools
from pathlib import Path

import numpy as np
import onnx
import pytest

from fuser import FuserError
from fuser.formats import ALL_BITS, ZERO_POINTS, pack_bits
from fuser.kernels.reference import dequantize
from fuser.kernels.tiled import SCALE_TYPES, TileLayout, narrowest
from tests.kernels.weights import error, random_weight, tolerance

DATA = Path(__file__).parent / "data"


@pytest.mark.parametrize(
    ("bits", "zero_point", "dtype"), list(itertools.product(ALL_BITS, ZERO_POINTS, SCALE_TYPES))
)
@pytest.mark.parametrize("n", [1, 16, 37])
def test_unpack_inverts_pack_and_slabs_concatenate(bits, zero_point, dtype, n):
    weight = random_weight(n, 250, bits, 32, zero_point, dtype)
    layout, blob = weight.layout, weight.blob()
    operands = weight.b, weight.scales, weight.zero_points
    assert blob.shape == (layout.nbytes(n),)
    for actual, expected in zip(layout.unpack(blob, n), operands, strict=True):
        widened = expected is not None and expected.dtype == "bfloat16"
        np.testing.assert_array_equal(
            actual, expected.astype(np.float32) if widened else expected, strict=True
        )
    slabs = [layout.pack(*(x if x is None else x[i : i + 16] for x in operands)) for i in range(0, n, 16)]
    np.testing.assert_array_equal(np.concatenate(slabs), blob)
    assert TileLayout.from_attributes(layout.attributes()) == layout


def test_scales_take_the_narrowest_type_that_loses_nothing():
    fine, tiny, both = np.float32([1 + 2**-10]), np.float32([2**-30]), np.float32([0.5, np.nan])
    assert narrowest(both) == narrowest(fine, both) == "float16"
    assert narrowest(tiny, both) == "bfloat16"
    assert narrowest(fine, tiny) == "float32"


def test_the_bytes_are_as_documented():
    b = np.arange(16, dtype=np.uint8).reshape(2, 1, 8)
    blob = TileLayout(16, 4, 16, "packed", "float16").pack(b, np.float16([[1], [2]]), np.uint8([[3], [4]]))
    words = bytes([0, 1, 2, 3, 8, 9, 10, 11]).ljust(64, b"\0") + bytes([4, 5, 6, 7, 12, 13, 14, 15]).ljust(
        64, b"\0"
    )
    assert blob.tobytes() == words + b"\x00\x3c\x00\x40".ljust(32, b"\0") + b"\3\4".ljust(16, b"\0")


def test_the_bytes_of_version_3_are_as_documented():
    codes = np.uint8([[[*range(1, 13), 0b111001, 0, 0, 0b000011]]])
    blob = TileLayout(16, 6, 16, "none", "float16").pack(pack_bits(codes, 6), np.float16([[1]]))
    words = [[1 | 0x40, 2, 3, 4 | 0xC0], [5 | 0x80, 6, 7, 8], [9 | 0xC0, 10, 11, 12]]
    assert blob.tobytes() == b"".join(bytes(x).ljust(64, b"\0") for x in words) + b"\0\x3c".ljust(32, b"\0")


def test_a_stored_model_of_layout_version_1_still_unpacks():
    graph, stored = onnx.load(DATA / "tiled_v1.onnx").graph, np.load(DATA / "tiled_v1.npz")
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in graph.node[0].attribute}
    operands = TileLayout.from_attributes(attributes).unpack(
        onnx.numpy_helper.to_array(graph.initializer[0]), 20
    )
    table = dequantize(*operands, k=40, bits=4, block_size=16)
    assert error(table[stored["ids"]] @ table.T, stored["y0"]) < tolerance("exact")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layout_version": 4}, "layout_version 4 is unknown"),
        ({"layout_version": 3}, "4 bits need layout_version 1"),
        ({"bits": 6}, "6 bits need layout_version 3"),
        ({"bits": 5, "block_size": 16}, "block_size must be a power of two from 32"),
        ({"K": -1}, "K must be from 1"),
        ({"bits": [4]}, "bits must be an integer"),
        ({"zero_point": b"\xff"}, "zero_point must be one of"),
        ({"tile_shape": [32, 8]}, r"tile_shape must be \[32, 16\]"),
        ({"tile_shape": 16}, "tile_shape must be"),
    ],
)
def test_bad_attributes(changes, message):
    with pytest.raises(FuserError, match=message):
        TileLayout.from_attributes(random_weight(1, 32).layout.attributes() | changes)


def test_nothing_is_rounded_or_dropped_in_silence():
    weight = random_weight(3, 32, zero_point="packed")
    with pytest.raises(FuserError, match="would be rounded in float16"):
        TileLayout(32, 4, 32, "none", "float16").pack(weight.b, weight.scales)
    with pytest.raises(FuserError, match="do not fit zero_point='none'"):
        TileLayout(32, 4, 32, "none", "float32").pack(weight.b, weight.scales, weight.zero_points)
    with pytest.raises(FuserError, match=r"must have shape \[336\], got \[335\]"):
        weight.layout.unpack(weight.blob()[1:], 3)
    with pytest.raises(FuserError, match="zero point of more than 4 bits"):
        weight.layout.unpack(np.full(336, 255, np.uint8), 3)
