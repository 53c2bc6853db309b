"""Finds the inputs that are masks, and which of their values hides a position.

A 0 and a 1 are followed together through the operators that turn a mask into a bias. Where they reach a
softmax, the larger of the two is the one that is seen.
"""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import COMPARISONS, NUMPY
from matchers.interface.flow import CARRIERS, PICKERS, Flow, multiplies, scalar

Pair = tuple[float, float]  # what an input of 0 and an input of 1 have become


@dataclass(frozen=True)
class Masking:
    shown: float = 1.0
    hidden: float = 0.0  # minus infinity stands for the lowest number of the type
    attends: bool = True  # it masks the scores of an attention, so its last axes are queries and keys


BIAS = Masking(0.0, -math.inf)
_HIDING = 50  # a score lowered by this much has no weight left
_SOFTMAXES = frozenset({"Softmax", "LogSoftmax", "Exp"})
_KEEPERS = CARRIERS | PICKERS | {"Clip", "Concat", "Max", "Min", "Pad", "ReduceSum", "Trilu"}
# The number that leaves the other operand as it is. That stands in for an operand that is not known.
_NEUTRAL = {"Add": 0.0, "Sub": 0.0, "Mul": 1.0, "Div": 1.0, "And": 1.0, "Or": 0.0}


def find_masking(value: ir.Value, flow: Flow) -> Masking | None:
    is_float = bool(value.dtype and value.dtype.is_floating_point())
    readers = flow.readers(value, CARRIERS | PICKERS) if is_float else ()
    if any(multiplies(node) or "Norm" in node.op_type for node, _ in readers):
        return None

    def is_data(other: ir.Value | None) -> bool:
        """Activations reach a softmax too, but a mask gets there by joining scores from other inputs."""
        return flow.is_live(other) and not (is_float and flow.depends(other, value))

    selecting = None
    pending: deque[tuple[ir.Value, Pair, bool]] = deque([(value, (0.0, 1.0), not is_float)])
    seen = set()
    while pending:
        current, pair, joined = pending.popleft()
        for node, slot in flow.uses(current):
            if slot in flow.ports(node).masks or (node.op_type in _SOFTMAXES and joined):
                dtype = flow.shapes.fact(current).dtype
                if abs(pair[1] - pair[0]) >= _HIDING or (dtype and not dtype.is_floating_point()):
                    return _larger(pair, attends=True)
                if is_float and pair == (0.0, 1.0):
                    return BIAS
                continue
            meets_data = any(is_data(other) for index, other in enumerate(node.inputs) if index != slot)
            if meets_data and not is_float:
                selecting = selecting or _selection(node, slot, pair, flow)
            after = _after(node, slot, pair)
            if after and after[0] != after[1] and (node, slot, after[0] < after[1]) not in seen:
                seen.add((node, slot, after[0] < after[1]))
                pending.append((node.outputs[0], after, joined or (meets_data and node.op_type != "Mul")))
    return selecting


def _larger(pair: Pair, *, attends: bool) -> Masking:
    return Masking(1.0, 0.0, attends) if pair[1] > pair[0] else Masking(0.0, 1.0, attends)


def _selection(node: ir.Node, slot: int, pair: Pair, flow: Flow) -> Masking | None:
    """A mask outside any attention keeps a part of the data, and replaces the rest by a constant."""
    if set(pair) != {0.0, 1.0} or not (node.op_type == "Mul" or (node.op_type, slot) == ("Where", 0)):
        return None
    keeps_ones = node.op_type == "Mul" or flow.is_live(node.inputs[1])
    return _larger(pair if keeps_ones else (pair[1], pair[0]), attends=False)


def _after(node: ir.Node, slot: int, pair: Pair) -> Pair | None:
    op = node.op_type
    if op == "Cast" and node.attributes.get_int("to") == ir.DataType.BOOL:
        return float(pair[0] != 0), float(pair[1] != 0)
    if op == "Where" and slot == 0:
        yes, no = (scalar(branch) or 0.0 for branch in node.inputs[1:])
        return yes if pair[0] else no, yes if pair[1] else no
    if op in ("Not", "Neg", "Log"):
        return _computed(op, pair)
    if op in _NEUTRAL or op in COMPARISONS:
        other = scalar(node.inputs[1 - slot])
        if (other := _NEUTRAL.get(op) if other is None else other) is None:
            return None
        return _computed(op, other, pair) if slot else _computed(op, pair, other)
    any_slot = op in ("Where", "Concat", "Max", "Min") or (op == "ScatterND" and slot != 1)
    return pair if any_slot or (slot == 0 and op in _KEEPERS) else None


def _computed(op: str, *operands: Pair | float) -> Pair:
    with np.errstate(all="ignore"):
        low, high = NUMPY[op](*operands)
    return float(low), float(high)
