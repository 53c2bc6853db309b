"""What the taps slide over: the new tokens, with zeros or a state before them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from matchers.graph.ops import ARITHMETIC, CASTS, COMPARISONS, MOVES, SCATTERS, op_of, operand, operands
from matchers.graph.regions import MOST_NODES
from matchers.layers.convolution.axes import STATES, Placed, Walker

# Exporters build the places of an assignment from sizes with these.
_INDEXING = MOVES | CASTS | ARITHMETIC | COMPARISONS | {"Range", "ConstantOfShape", "Where", "Gather"}


@dataclass(frozen=True)
class Window:
    new: Placed
    """Its nodes are all those between it and the taps."""
    ahead: int = 0
    """The zeros after the last token."""
    past: Placed | None = None
    present: Placed | None = None
    kept: int | None = None
    """How long the present is at most, if it does not follow the past."""


def windows(walker: Walker, tensor: Placed, left: int = 0, right: int = 0) -> Iterator[Window]:
    """The readings of a tensor that gets so many zeros at its ends. That with a state comes first."""
    plain, passed, is_cropped = Window(tensor, right), [tensor], False
    while (node := walker.producer(tensor.value)) is not None:
        if (earlier := walker.moved(tensor, node)) is not None:
            tensor = earlier
        elif not is_cropped and (pads := _zeros(walker, node, tensor.axes)) is not None:
            tensor, left, right = tensor.then(node, operands(node)[0]), left + pads[0], right + pads[1]
            plain, passed = Window(tensor, right), []
        elif not left and walker.cut_off(node, tensor.axes) == 0:
            tensor, is_cropped = tensor.then(node, operands(node)[0]), True
        else:
            found = _joined(walker, tensor, node, whole=left > 0)
            found = found or (None if left else _assigned(walker, tensor, node))
            if found and (past := _as_state(walker, found[1])):
                yield Window(found[0], right, past, *_present(walker, [*passed, tensor], past))
            break
        passed.append(tensor)
    yield plain


def _zeros(walker: Walker, node: ir.Node, axes: str) -> tuple[int, int] | None:
    """How many a Pad puts before and after the tokens, if it does nothing else."""
    analysis = walker.analysis
    if (
        op_of(node) != "Pad"
        or node.attributes.get_string("mode", "constant") != "constant"
        or "t" not in axes
    ):
        return None
    pads, on = analysis.ints(node, 1), analysis.ints(node, 3)
    if not pads or on is None or min(pads) < 0 or (operand(node, 2) and analysis.scalar(node.inputs[2]) != 0):
        return None
    letters, half = [axes[axis] for axis in on or range(len(axes))], len(pads) // 2
    own = (pads[letters.index("t")], pads[half + letters.index("t")]) if "t" in letters else (0, 0)
    return own if sum(own) == sum(pads) else None


def _joined(walker: Walker, tensor: Placed, node: ir.Node, *, whole: bool) -> tuple[Placed, Placed] | None:
    """A Concat's new tokens and its past, which may have lost its start unless it must be whole."""
    if (
        op_of(node) != "Concat"
        or len(node.inputs) != 2
        or tensor.axes[node.attributes["axis"].as_int()] != "t"
    ):
        return None
    past, new = (tensor.then(node, value) for value in operands(node))
    if not whole and (cut := walker.producer(past.value)) and walker.cut_off(cut, past.axes) == 0:
        past = past.then(cut, operands(cut)[0])
    return new, past


def _assigned(walker: Walker, tensor: Placed, node: ir.Node) -> tuple[Placed, Placed] | None:
    """The same of a state that is rolled, and gets one token by a scatter.

    Every length is fixed but the batch, so the check tells whether the places are the right ones.
    """
    analysis, own = walker.analysis, walker.long_axes(tensor)
    if op_of(node) not in SCATTERS or len(node.inputs) != 3 or not isinstance(own.get("t"), int):
        return None
    rolled, places, update = operands(node)
    if op_of(node) == "TensorScatter":
        places, update = update, places
    past, dims = walker.back(tensor.then(node, rolled)), analysis.dims(update) or ()
    parts = operands(roll) if (roll := walker.producer(past.value)) and op_of(roll) == "Concat" else []
    cuts = [cut for part in parts if (cut := walker.producer(part)) and op_of(cut) == "Slice"]
    if roll is None or len(cuts) != 2 or cuts[0].inputs[0] is not cuts[1].inputs[0]:
        return None
    past = replace(past, value=operands(cuts[0])[0], nodes=(*past.nodes, roll, *cuts))
    letters = [letter for letter in own if letter != "t"]
    if [size for size in dims if size != 1] != [own[letter] for letter in letters]:
        return None
    if walker.long_axes(past) != own or (indexing := _indexing(walker, places)) is None:
        return None
    axes = "".join("1" if size == 1 else letters.pop(0) for size in dims)
    return Placed(update, axes, (*past.nodes, *indexing)), past


def _indexing(walker: Walker, places: ir.Value) -> set[ir.Node] | None:
    """The nodes that compute a value from sizes and constants alone."""
    nodes, pending = set[ir.Node](), [places]
    while pending:
        value = pending.pop()
        items = walker.analysis.ordinary.fact(value).items
        if walker.analysis.dag.is_constant(value) or (items is not None and None not in items):
            continue
        if (
            (node := walker.producer(value)) is None
            or op_of(node) not in _INDEXING
            or len(nodes) > MOST_NODES
        ):
            return None
        pending += [] if node in nodes else operands(node)
        nodes.add(node)
    return nodes


def _as_state(walker: Walker, past: Placed) -> Placed | None:
    """The earliest form of the past that is laid out as a state is."""
    forms = [each for each in walker.origins(past) if walker.long_axes(each) == walker.long_axes(past)]
    laid = (replace(each, axes=axes) for each in forms[::-1] for axes in STATES if walker.is_laid(each, axes))
    return next(laid, None)


def _present(walker: Walker, ends: list[Placed], past: Placed) -> tuple[Placed | None, int | None]:
    """The tensor like the past that ends with the last token, as each of `ends` does. Also its `kept`."""
    length, found = walker.length(past), list[tuple[Placed, int | None]]()
    for end in ends:
        found += [(end, None)] if walker.length(end) == length else []
        for node in (node for node in walker.readers(end.value) if walker.cut_off(node, end.axes) == 0):
            tail, cut = end.then(node, node.outputs[0]), walker.analysis.cut(node)
            if walker.length(tail) == length:
                found.append((tail, None))
            elif cut and cut[1] < 0 and not isinstance(length, int) and end is ends[-1]:
                found.append((tail, -cut[1]))
    for tail, kept in found:
        readers = (node for node in walker.readers(tail.value) if node not in tail.nodes)
        for each in (tail, *(walker.moved(tail, node) for node in readers)):
            if each is not None and walker.is_laid(each, past.axes):
                return each, kept
    return None, None
