"""The passes that finish the convolutions which became products, once the activations are fused."""

from functools import partial, reduce
from math import prod

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.graph.editing import Editor, Patch, remove_dead
from fuser.layers import windows
from fuser.layers.activation import operator as activation
from fuser.operators.checks import type_name
from fuser.operators.lowbit import tiled
from fuser.registry import infer_shapes
from fuser.unfusing import expand_layers
from matchers.graph.dag import sole_reader
from matchers.graph.ops import op_of, operands
from matchers.graph.scopes import all_nodes
from matchers.shapes.facts import Fact

_UNARY = frozenset({"Relu", "LeakyRelu", "Elu", "Tanh", "Sigmoid"})
# A window of more channels than this touches too many cache lines, and a Transpose before it is faster.
_MOST_CHANNELS_FIRST = 128


class CancelTransposes(Pass):
    """Moves each Transpose on, past activations and the flattening of an image, until it meets another.

    product -> Transpose -> Activation -> Transpose -> Windows    becomes    product -> Activation -> Windows
    """

    group = "shapes"

    def run(self, model: ir.Model) -> PassResult:
        if windows.CONV.name not in self.job.profile.operators or not any(map(_passed_by, all_nodes(model))):
            return PassResult()
        self._editor, self._facts = Editor(model), dict(infer_shapes(model).facts)
        self._replaced_by: dict[ir.Node, ir.Node] = {}
        changed = False
        for node in all_nodes(model):
            while (reader := _passed_by(node)) and (moved := self._moved(node, reader)):
                node, changed = moved, True
        return PassResult(changed, replaced_by=self._replaced_by)

    def _moved(self, transpose: ir.Node, reader: ir.Node) -> ir.Node | None:
        """The Transpose that stands behind its reader now, or the reader that is gone with it."""
        (x,), perm, patch, old = (
            operands(transpose),
            _perm(transpose),
            self._editor.at(reader),
            reader.outputs[0],
        )
        if later := _perm(reader):
            perm = [perm[axis] for axis in later]
        elif op_of(reader) != "Reshape":
            node = self._replaced_by[reader] = patch.node(
                reader.op_type, [x], reader.attributes, domain=reader.domain
            )
            patch.inherit(node)
            x = node.outputs[0]
        elif target := self._flat_shape(patch, x, reader):
            x, perm = patch.op("Reshape", x, target), [0, 2, 1]
        else:
            return None
        moved = reader
        if perm != sorted(perm):
            moved = patch.node("Transpose", [x], {"perm": perm})
            self._facts[moved.outputs[0]] = self._facts.get(old, Fact())
            patch.replace(old, moved.outputs[0])
        elif old.is_graph_output():
            patch.replace(old, patch.op("Identity", x))
        else:
            old.replace_all_uses_with(x)
        remove_dead([reader])
        return moved

    def _flat_shape(self, patch: Patch, rows: ir.Value, reshape: ir.Node) -> ir.Value | None:
        """[B, pixels, C], if the node makes [B, C, pixels] of an image. `rows` is that with channels last."""
        image, target, flat = (self._facts.get(x, Fact()) for x in (*operands(reshape), reshape.outputs[0]))
        if not image.dims or not flat.dims or len(flat.dims) != 3 or flat.dims[:2] != image.dims[:2]:
            return None
        (batch, channels, pixels), asked = flat.dims, (target.items or [None])[-1]
        if batch is None or not isinstance(channels, int) or not channels:
            return None
        if isinstance(pixels, int):
            return patch.ints([0, pixels, channels]) if pixels else None
        if asked == -1:
            return patch.ints([0, -1, channels])
        # A -1 has no value in an empty batch, so a Reshape that had none gets none.
        sizes = [patch.size(rows, axis) for axis in range(len(image.dims) - 1)]
        count = reduce(partial(patch.op, "Mul"), sizes[1:])
        return patch.op("Concat", sizes[0], count, patch.ints([channels]), axis=0)


class TakeWindows(Pass):
    """A product reads its windows itself. Where it cannot, standard operators copy them."""

    def run(self, model: ir.Model) -> PassResult:
        nodes = list(filter(windows.WINDOWS.describes, all_nodes(model)))
        if not nodes:
            return PassResult()
        editor, shapes, replaced_by = Editor(model), infer_shapes(model), dict[ir.Node, ir.Node]()
        for node, fact in [(node, shapes.fact(node.inputs[0])) for node in nodes]:
            product, (x,) = sole_reader(node.outputs[0]), operands(node)
            allowed = fact.dtype and self.job.profile.operator(windows.CONV.name, type_name(fact.dtype))
            if not (allowed and product and tiled.MATMUL.describes(product) and len(product.outputs) == 1):
                continue
            before, taps = x.producer(), windows.read(node).kernel_shape
            is_narrow = product.attributes.get_int("K", 0) <= _MOST_CHANNELS_FIRST * prod(taps)
            if first := bool(before and is_narrow and _perm(before) == windows.channels_last(len(taps) + 2)):
                (x,) = operands(before or node)
            reader = sole_reader(product.outputs[0])
            after = (
                reader if reader and reader.graph is product.graph and activation.is_ungated(reader) else None
            )
            patch = editor.at(last := after or product)
            conv = windows.emit(patch, x, node, product, after, first=first)
            editor.at(product).inherit(conv)
            patch.replace(last.outputs[0], conv.outputs[0])
            replaced_by.update(dict.fromkeys((node, product, last), conv))
            remove_dead([last])
        expand_layers(model, foreign=False, only=set(nodes))
        return PassResult(True, replaced_by=replaced_by)


def _passed_by(node: ir.Node) -> ir.Node | None:
    """The only reader of a Transpose, if that may move behind it."""
    if node.graph is None or not (perm := _perm(node)):
        return None
    reader = sole_reader(node.outputs[0])
    if reader is None or reader.graph is not node.graph or reader.inputs[0] is not node.outputs[0]:
        return None
    if op_of(reader) == "Reshape":
        is_image = len(perm) > 3 and perm == [0, len(perm) - 1, *range(1, len(perm) - 1)]
        return reader if is_image and len(reader.inputs) == 2 else None
    return reader if _perm(reader) or activation.is_ungated(reader) or op_of(reader) in _UNARY else None


def _perm(node: ir.Node) -> list[int]:
    return list(node.attributes.get_ints("perm", ())) if op_of(node) == "Transpose" else []
