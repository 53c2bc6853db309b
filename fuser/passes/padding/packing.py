"""Gathers the real tokens of all rows into one row, for the nodes that can take that, and puts them back."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from fuser.graph.editing import Editor, Patch, remove_dead, set_inputs
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In
from fuser.passes.padding.reach import Held, Reach
from matchers.graph.ops import MOVES, RESHAPES, op_of, operands
from matchers.graph.scopes import bodies

BOOL, INT64 = ir.DataType.BOOL, ir.DataType.INT64
_MASKS = (In.BIAS, In.KEEP, In.MARKS, In.BOUNDS)


class Packer:
    """A packed node stays the node that it was. Its results then have a batch of one."""

    def __init__(self, model: ir.Model, reach: Reach) -> None:
        self._model, self._reach, self._editor = model, reach, Editor(model)
        self._before = {node: tuple(node.inputs) for node in reach.packed}
        self._attributes = {node: (node.op_type, dict(node.attributes)) for node in reach.packed}
        self._nodes = list(model.graph)
        self._whole: dict[ir.Value, ir.Value] = {}
        self._made: dict[object, ir.Value] = {}
        self._start = patch = self._editor.at(model.graph[0])
        padding = reach.padding
        real = patch.cast(padding.mask, BOOL)
        real = real if padding.shown else patch.op("Not", real)
        for value in model.graph.inputs:  # Any of them may be 1 where the others are longer.
            if value is not padding.mask and reach.dims(value)[:2] == (padding.batch, padding.tokens):
                shape = patch.op("Shape", value)
                real = patch.op(
                    "Expand", real, patch.slice(shape, 0, 0, 2) if reach.dims(value)[2:] else shape
                )
        self._real = self._kept = real
        self._lead = patch.op("Shape", real)
        for end in sorted(reach.ends):
            tokens = patch.size(real, 1)
            place = patch.op("Add", tokens, patch.ints([end])) if end else patch.ints([0])
            self._kept = patch.op("Or", self._kept, patch.op("Equal", patch.count(tokens), place))
        self._pairs = patch.op("Transpose", patch.op("NonZero", self._kept))

    def pack(self) -> None:
        reach, graph = self._reach, self._model.graph
        old = [x for node in self._nodes for x in operands(node)]
        for node in self._nodes:
            patch = self._editor.at(node)
            if node in reach.packed:
                self._pack(patch, node)
            elif op_of(node) == "Shape" and reach.is_packed(value := operands(node)[0]):
                patch.replace(node.outputs[0], self._shape(patch, node, value))
                old.append(node.outputs[0])
            else:
                for reader in (node, *(x for body in bodies(node) for x in body.all_nodes())):
                    self._unpack(patch, reader, range(len(reader.inputs)))
        patch, outputs = self._editor.at(graph[-1]), list(graph.outputs)
        given = {y: self._zeroed(patch, y) for y in outputs if y in reach.spreads}
        graph.extend(patch.nodes)
        for old_output, new in given.items():
            if new is not old_output:
                patch.rename(old_output, new)
        graph.outputs[:] = [given.get(y, y) for y in outputs]
        for y in (y for node in reach.packed for y in node.outputs):
            y.shape = None
        remove_dead([*self._start.nodes, *reach.packed], old)

    def _unpack(self, patch: Patch, node: ir.Node, slots: Iterable[int]) -> None:
        for slot in slots:
            node.replace_input_with(slot, (value := node.inputs[slot]) and self._unpacked(patch, value))

    def _pack(self, patch: Patch, node: ir.Node) -> None:
        reach, spread = self._reach, self._reach.spreads[node.outputs[0]]
        if op_of(node) in RESHAPES:  # Its shape counted the tokens, and a Squeeze might take the batch.
            node.op_type = "Reshape"
            node.attributes.clear()
            set_inputs(node, {1: patch.ints(reach.packed_dims(node.outputs[0], spread) or ())})
            return
        is_attention = attention.OPERATOR.describes(node)
        for slot, value in enumerate(node.inputs):
            if value is None or reach.is_packed(value) or (is_attention and slot in _MASKS):
                continue
            own = {out: axis for axis, out in reach.packed[node].get(slot, {}).items()}
            axes = tuple(own[x.axis] for x in spread.spots if x.axis in own)
            if any(reach.dims(value)[x] != 1 for x in axes):
                node.replace_input_with(slot, self._gathered(patch, value, axes))
        if is_attention:
            self._pack_attention(patch, node)

    def _pack_attention(self, patch: Patch, node: ir.Node) -> None:
        """Its masks keep their places, unless all that they do is hide the padding."""
        reach = self._reach
        set_inputs(node, {In.TOKENS: self._kept})
        node.attributes.pop("broadcast", None)
        mask, queries = reach.masks[node], (True, False) if reach.ends else (True,)
        if node.inputs[In.BIAS] in reach.spreads or not all(
            reach.padding.is_plain(mask, query=x) for x in queries
        ):
            self._unpack(patch, node, (In.BIAS, In.KEEP))
            return
        if reach.ends and "keep" not in self._made:
            self._made["keep"] = self._start.unsqueeze(self._real, [1, 2])
        set_inputs(node, dict.fromkeys(_MASKS) | {In.KEEP: self._made.get("keep")})
        for name in ("crop", "keep_first", "strict_keep", "fill"):
            node.attributes.pop(name, None)
        if reach.ends:  # In a row of padding alone, those ends see each other.
            lowest = np.finfo((reach.analysis.dtype(node.outputs[0]) or ir.DataType.FLOAT).numpy()).min
            node.attributes["fill"] = ir.AttrFloat32("fill", float(lowest))

    def _places(self, count: int) -> ir.Value:
        """Of the tokens: [1, tokens, 2] with their rows, or [tokens, 1] without."""
        if count not in self._made:
            patch, pairs = self._start, self._pairs
            self._made[count] = patch.unsqueeze(pairs, [0]) if count == 2 else patch.slice(pairs, 1, 1, 2)
        return self._made[count]

    def _gathered(self, patch: Patch, value: ir.Value, axes: tuple[int, ...]) -> ir.Value:
        if (value, axes) not in self._made:
            places, order = self._places(len(axes)), _order(axes, len(self._reach.dims(value)))
            if value not in self._reach.spreads:  # It may be broadcast.
                lengths = patch.op("Gather", patch.op("Shape", value), patch.ints(axes))
                places = patch.op(
                    "Mul", places, patch.cast(patch.op("Greater", lengths, patch.ints([1])), INT64)
                )
            rows = patch.op("GatherND", _transposed(patch, value, order), places)
            self._made[value, axes] = _transposed(patch, rows, np.argsort(order).tolist())
        return self._made[value, axes]

    def _is_scattered(self, value: ir.Value) -> bool:
        """A value that was only moved since it had its tokens first is moved again once it is whole."""
        spread = self._reach.spreads[value]
        is_first = [x.axis for x in spread.spots] == [*range(2 - len(spread.spots), 2)]
        is_moved = (node := value.producer()) is not None and self._attributes[node][0] in MOVES
        return self._reach.is_whole(value, spread) and (is_first or not is_moved)

    def _unpacked(self, patch: Patch, value: ir.Value) -> ir.Value:
        reach, node = self._reach, value.producer()
        if node not in reach.packed or value in self._whole:
            return self._whole.get(value, value)
        if not self._is_scattered(value):
            op, attributes = self._attributes[node]
            inputs = [x and self._unpacked(patch, x) for x in self._before[node]]
            again = patch.node(op, inputs, attributes, domain=node.domain, outputs=len(node.outputs))
            self._whole.update(zip(node.outputs, again.outputs, strict=True))
            return self._whole[value]
        axes, dims = [x.axis for x in reach.spreads[value].spots], reach.dims(value)
        order, dtype = _order(axes, len(dims)), reach.analysis.dtype(value) or ir.DataType.FLOAT
        rest = tuple(int(dims[axis]) for axis in order[len(axes) :])
        if (name := (len(axes), rest, dtype)) not in self._made:
            lead = self._lead if len(axes) == 2 else patch.slice(self._lead, 0, 1, 2)
            shape = patch.op("Concat", lead, patch.ints(rest), axis=0) if rest else lead
            self._made[name] = patch.op("ConstantOfShape", shape, value=ir.tensor(np.zeros(1, dtype.numpy())))
        whole = patch.op(
            "ScatterND", self._made[name], self._places(len(axes)), _transposed(patch, value, order)
        )
        self._whole[value] = _transposed(patch, whole, np.argsort(order).tolist())
        return self._whole[value]

    def _shape(self, patch: Patch, node: ir.Node, value: ir.Value) -> ir.Value:
        """What a Shape node gave before its input was packed."""
        spread = self._reach.spreads[value]
        dims = self._reach.packed_dims(value, spread, tokens=1) or []
        parts = [patch.ints([size]) for size in dims]
        for spot in spread.spots:
            length = patch.op("Gather", self._lead, patch.ints([int(spot != spread.batch)]))
            parts[spot.axis] = patch.op("Mul", parts[spot.axis], length)
        wanted = parts[node.attributes.get_int("start", 0) : node.attributes.get_int("end", len(dims))]
        return patch.op("Concat", patch.ints([]), *wanted, axis=0)

    def _zeroed(self, patch: Patch, output: ir.Value) -> ir.Value:
        reach, whole = self._reach, self._unpacked(patch, output)
        spread, dtype = reach.spreads[output], reach.analysis.dtype(output) or ir.DataType.FLOAT
        if reach.is_packed(output) and self._is_scattered(output) and not reach.ends:
            return whole
        for spot, held in spread.tokens.items():
            real, axes = self._real, [spot.axis] if spread.batch is None else [spread.batch.axis, spot.axis]
            real = _transposed(patch, real, [1, 0] if axes != sorted(axes) else [0, 1])
            real = patch.with_axes("Squeeze", real, [0]) if spread.batch is None else real
            others = _order(axes, len(reach.dims(output)))[len(axes) :]
            real = patch.unsqueeze(real, others) if others else real
            if dtype == BOOL:
                whole = patch.op("And", whole, real)
            elif held is Held.FINITE and dtype.is_floating_point():  # several times faster than Where
                whole = patch.op("Mul", whole, patch.cast(real, dtype))
            elif held is not Held.ZERO:
                whole = patch.op("Where", real, whole, patch.scalar(0, dtype))
        return whole


def _order(first: Sequence[int], rank: int) -> list[int]:
    return [*first, *(axis for axis in range(rank) if axis not in first)]


def _transposed(patch: Patch, value: ir.Value, order: Sequence[int]) -> ir.Value:
    return value if list(order) == sorted(order) else patch.op("Transpose", value, perm=order)
