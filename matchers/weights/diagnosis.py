"""Says what a chain is, once it is known that it cannot be fused, and finds exporters' faults."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from matchers.graph.refusals import Refusal
from matchers.lazy.cone import Cone
from matchers.lazy.elementwise import FLOAT_TYPES
from matchers.lazy.evaluate import Evaluator, slabs
from matchers.lazy.expr import Array, Expr, Layout, Lookup, Map, Stored, Window, walk
from matchers.weights.affine import Reading, code_operands, could_be_codes
from matchers.weights.levels import SMALLEST_GROUP, find_blocks, is_whole
from matchers.weights.widths import CODEBOOK_LEVELS

SAMPLE_ELEMENTS = 4096
# Enough words to meet a negative one, and few enough to cost nothing.
_SAMPLE_WORDS = 1 << 16


def _holds_codes(dtype: ir.DataType) -> bool:
    return dtype.is_integer() or (dtype.is_floating_point() and dtype.bitwidth <= 8)


def stored_codes(expr: Expr) -> Stored | None:
    """The stored integers (or tiny floats) that make up a fair part of a tensor."""
    leaves = [
        leaf for leaf in walk(expr) if isinstance(leaf, Stored) and leaf.value and _holds_codes(leaf.dtype)
    ]
    richest = max(leaves, key=lambda leaf: leaf.capacity, default=None)
    return richest if richest and richest.size > 1 and sum(x.capacity for x in leaves) >= expr.size else None


def looks_low_bit(cone: Cone) -> bool:
    """Whether a cone that was not fused deserves a line in the report. Most constant cones do not."""
    if any(node.op_type == "DequantizeLinear" for node in cone.nodes):
        return True
    if (root := cone.exprs.get(cone.value)) is not None:
        return stored_codes(root) is not None
    return any(_holds_codes(leaf.dtype) and leaf.dtype.bitwidth < 64 for leaf in cone.leaves.values())


def has_float_codes(cone: Cone) -> bool:
    """Whether the cone's main stored tensor is floats that, by a sample, are a few whole numbers."""
    root = cone.exprs.get(cone.value)
    leaves = [leaf for leaf in cone.leaves.values() if leaf.dtype in FLOAT_TYPES and not leaf.fed]
    samples = (
        leaf.read().flat[:SAMPLE_ELEMENTS] for leaf in leaves if root and could_be_codes(leaf, root.size)
    )
    # Two values make a mask.
    return any(is_whole(sample) and 2 < len(np.unique(sample)) <= 256 for sample in samples)


def _spine(root: Expr) -> list[Expr]:
    """From a tensor down to its likeliest codes."""
    spine = [root]
    while operands := code_operands(spine[-1]):
        spine.append(
            max(operands, key=lambda expr: expr.capacity) if isinstance(spine[-1], Layout) else operands[0]
        )
    return spine


def _last(root: Expr, *ops: str) -> ir.Node | None:
    return next((expr.node for expr in _spine(root) if isinstance(expr, Map) and expr.op in ops), root.node)


def scaling_node(root: Expr) -> ir.Node | None:
    return _last(root, "Mul", "Div")


def levels_node(codes: Expr) -> ir.Node | None:
    return _spine(codes)[-1].node


def no_codes(root: Expr) -> Refusal:
    core = _spine(root)[-1]
    if isinstance(core, Stored):
        return Refusal("too-large", root.node, "it only repeats a few stored values, and would grow if fused")
    return Refusal("non-linear", core.node, "no stored codes reach the weight in a straight line")


def bad_codes(codes: Expr, root: Expr, evaluator: Evaluator, n: int) -> Refusal:
    core = _spine(codes)[-1]
    at = core.value if isinstance(core, Stored) else core.node
    op = core.node.op_type if core.node else ""
    whole = all(is_whole(evaluator.window(codes, window)) for window in slabs(n, codes.shape[1]))
    if isinstance(core, Lookup) or op.startswith("Gather"):
        if isinstance(core, Lookup) and not np.isfinite(evaluator.whole(core.inputs[0])).all():
            return Refusal("not-finite", at, "a level of the table that the codes index is NaN or Inf")
        message = f"the codes index more than {CODEBOOK_LEVELS} levels, which are not evenly spaced"
        return Refusal("codebook", at, message)
    if not whole and isinstance(core, Stored) and (stored := stored_codes(root)) and stored is not core:
        return Refusal("non-linear", _last(root, "Div"), "the codes are in a divisor")
    if whole:
        return Refusal("too-wide", at, "the codes of one block span more than 256 levels")
    if isinstance(core, Stored):
        return Refusal(
            "float-codes", at, f"the stored {core.dtype.name.lower()} values are not whole numbers"
        )
    return Refusal("non-linear", at, f"{op} is applied to the weight, and is not a scale or a shift")


def no_blocks(reading: Reading, root: Expr, evaluator: Evaluator, n: int, k: int) -> Refusal:
    scale = reading.scale
    if scale is None or find_blocks([partial(evaluator.window, scale)], n, k):
        message = "what is added to the codes or the weight varies inside a block of K"
        return Refusal("float-delta", _last(root, "Add", "Sub"), message)
    ends = np.concatenate([evaluator.window(scale, window)[:, [0, -1]] for window in slabs(n, k)])
    along_k = len(np.unique(evaluator.window(scale, next(slabs(n, k)))[0]))
    if 2 * len(np.unique(ends, axis=0)) <= n and along_k * SMALLEST_GROUP > k:
        return Refusal("scales-along-n", scaling_node(root), "scales are grouped along N, and not along K")
    message = f"the scales do not form equal groups of {SMALLEST_GROUP} or more along K"
    return Refusal("irregular-scales", scaling_node(root), message)


def exporter_damage(cone: Cone) -> Iterator[str]:
    """The file's own arithmetic is kept, but its owner should know."""
    if any(_is_truncating_shift(expr, cone) for expr in walk(cone.lower())):
        yield (
            "a right shift was exported as a truncating Div of negative words, so the file computes other "
            "codes than the model it came from; its own results are kept (export with dynamo=True to mend it)"
        )


def _is_truncating_shift(expr: Expr, cone: Cone) -> bool:
    if not (
        isinstance(expr, Map) and expr.op == "Div" and expr.dtype.is_integer() and expr.dtype.is_signed()
    ):
        return False
    if expr.fed or not expr.shape or not expr.size or expr.node is None:
        return False
    # A correct floor division goes on to subtract from the quotient, or to choose by its sign.
    if any(reader.op_type in ("Sub", "Where", "Mul") for reader in expr.node.outputs[0].consumers()):
        return False

    def truncated(words: Array, divisors: Array) -> Array:
        is_shift = (divisors > 0) & (divisors & (divisors - 1) == 0)
        return np.asarray(is_shift & (words < 0) & (words & (divisors - 1) != 0))

    rows = max(1, _SAMPLE_WORDS * expr.shape[0] // expr.size)
    test = Map("Test", truncated, expr.inputs, expr.dtype)
    return bool(cone.evaluator.window(test, Window(0, 0, min(rows, expr.shape[0]))).any())
