"""The entries that an operator may fill with anything, and those of a model's outputs that depend on them.

The original is run twice, with another number in those places each time. What changes is not compared.
"""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.run.engine import Arrays
from fuser.targets.versions import installed_release, is_newer
from matchers.interface.description import Interface

Change = tuple[int, str, str]
"""An output's number, nodes in ONNX's syntax that make `changed` of `own`, and the value read as `source`."""

FILLERS = (-3.0, 5.0)
# Without a window, 1.32 treats padding as any other token, and so must a result. 1.24 reads unset memory.
COMPUTES_PADDING = not is_newer("1.32", installed_release())
_LAST_KEYS, _NEW_TOKENS = 5, 16  # the inputs of GroupQueryAttention that count a row's tokens
# Among many entries of a narrow type, a few come out the same by chance.
_WHOLE_ROW = 0.75


def underspecified_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if node.op_type == "GroupQueryAttention"]


def changed(one: Arrays, other: Arrays) -> Arrays:
    """For each output in which the two runs differ: where."""
    found = {}
    for name, first in one.items():
        if isinstance(first, np.ndarray) and first.shape == other[name].shape:
            differs = np.atleast_1d((first != other[name]) & (first == first))
            if differs.any():
                found[name] = (differs | (differs.mean(-1, keepdims=True) > _WHOLE_ROW)).reshape(first.shape)
    return found


def excused(expected: Arrays, actual: Arrays, places: Arrays, interface: Interface) -> Arrays:
    """`actual`, with the expected values in those places. Only a cache's spare rows need not be finite."""
    caches = set(interface.presents.values())

    def mended(name: str, got: NDArray[Any]) -> NDArray[Any]:
        want = expected[name]
        if (
            not isinstance(got, np.ndarray)
            or got.dtype != want.dtype
            or {got.shape, want.shape} != {places[name].shape}
        ):
            return got
        is_free = name in caches or got.dtype.kind == "O" or np.isfinite(got)
        return np.where(places[name] & is_free, want, got)

    return {name: mended(name, got) if name in places else got for name, got in actual.items()}


def fillings(node: onnx.NodeProto, filler: float) -> list[Change]:
    """Puts `filler` where the node leaves its outputs unspecified.

    GroupQueryAttention says nothing of the rows of its cache past a row's length, nor of what it gives for
    padding.
    """
    if node.op_type != "GroupQueryAttention":
        return []
    attributes = {each.name: each.i for each in node.attribute}
    window, counts = attributes.get("local_window_size", -1), "".join(node.input[_NEW_TOKENS:][:1])
    resident = length = "length = Add(count, one)"
    if attributes.get("sliding_window_cache"):  # it drops `step` rows whenever it is full
        resident = f"""total = Add(count, one)  window = Constant<value_int={window}>()
            spare = Sub(size, window)  step = Add(spare, one)
            over = Sub(total, window)  late = Mod(over, step)  kept = Add(window, late)
            fits = Less(total, window)  length = Where(fits, total, kept)"""
    parts = [(slot, node.input[_LAST_KEYS], resident) for slot in (1, 2)]
    if counts:
        parts.append((0, counts, "length = Identity(count)"))
    elif window > 0 or not COMPUTES_PADDING:
        parts.append((0, node.input[_LAST_KEYS], length))
    return [(slot, _filled(2 if slot else 1, formula, filler), source) for slot, source, formula in parts]


def _filled(axis: int, formula: str, filler: float) -> str:
    """The filler along `axis` from `length` on. The formula makes that of each row's `count`."""
    return f"""
        zero = Constant<value_int=0>()  one = Constant<value_int=1>()  axis = Constant<value_int={axis}>()
        by_batch = Constant<value_ints=[-1{", 1" * (axis + 1)}]>()  by_row = Constant<value_ints=[-1, 1]>()
        sizes = Shape(own)  size = Gather(sizes, axis)  range = Range(zero, size, one)
        rows = Reshape(range, by_row)  counts = Cast<to=7>(source)  count = Reshape(counts, by_batch)
        {formula}
        is_set = Less(rows, length)  filler = Constant<value_float={filler}>()
        changed = Where(is_set, own, filler)"""
