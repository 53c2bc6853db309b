"""Sequences as lists of lazy tensors. torch exports chunk, unbind and stack through them."""

from numpy.lib.array_utils import normalize_axis_index

from matchers.lazy.expr import Concat, Expr, Reshape
from matchers.lazy.layout import Call, pieces

# The operators whose output is a sequence.
WRITERS = frozenset({"SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SplitToSequence"})

# Each item is an object, and a few bytes of a file could ask for millions.
_MOST_ITEMS = 1 << 12


def lower(call: Call, items: list[Expr]) -> list[Expr]:
    """A writer's items, or a reader's one output. `items` are those of the first input."""
    op = call.node.op_type
    if op in ("SequenceEmpty", "SequenceConstruct"):
        return [expr for expr in call.operands if expr is not None]
    if op == "SplitToSequence":
        return _split(call)
    if op == "SequenceAt":
        return [items[call.array(1).item()]]
    if op == "ConcatFromSequence":
        return [_concat(call, items)]
    if op == "SequenceInsert" and (item := call.operand(1)) is not None:
        position = len(items) if call.operand(2) is None else call.array(2).item()
        if abs(position) > len(items):
            raise IndexError("its position is out of range")
        return [*items[:position], item, *items[position:]]
    raise ValueError("it reads a sequence")


def _split(call: Call) -> list[Expr]:
    data, axis, split = call.data, call.axis(0), call.operand(1)
    sizes = call.ints(1) or [1]
    count = len(sizes) if split is not None and split.shape else -(-data.shape[axis] // sizes[0])
    if count > _MOST_ITEMS:
        raise ValueError(f"it makes a sequence of more than {_MOST_ITEMS} tensors")
    parts = pieces(data, axis, sizes * (count // len(sizes)))
    if split is not None or call.node.attributes.get_int("keepdims", 1) != 0:
        return parts
    return [Reshape(part, (*data.shape[:axis], *data.shape[axis + 1 :])) for part in parts]


def _concat(call: Call, items: list[Expr]) -> Expr:
    stacks = call.node.attributes.get_int("new_axis", 0)
    axis = normalize_axis_index(call.node.attributes["axis"].as_int(), len(items[0].shape) + stacks)
    if stacks:
        items = [Reshape(item, (*item.shape[:axis], 1, *item.shape[axis:])) for item in items]
    return Concat(items, axis)
