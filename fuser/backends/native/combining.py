"""A tiled product takes in the norm before it, and the activation and Add after it.

A Llama layer is then five nodes:

    norm + Q/K/V  ->  attention  ->  O + residual  ->  norm + gate/up + activation  ->  down + residual
"""

from collections.abc import Set

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Job, Pass
from fuser.graph.editing import Editor, Patch, remove_dead
from fuser.kernels.tiled import TILE_N
from fuser.layers import product as composite
from fuser.layers.activation import operator as activation
from fuser.layers.norm import operator as norm
from fuser.layers.product import Parts
from fuser.operators.checks import type_name
from fuser.operators.lowbit import tiled
from fuser.registry import infer_shapes
from fuser.unfusing import separate_composites
from matchers.graph.dag import sole_reader
from matchers.graph.ops import op_of, operand, operands
from matchers.graph.scopes import all_nodes
from matchers.shapes.facts import Fact


class SeparateNodes(Pass):
    """Undoes `CombineNodes` in a model that was fused before, so that every pass sees the parts."""

    def run(self, model: ir.Model) -> PassResult:
        parts = separate_composites(model)
        return PassResult(bool(parts), separated_from=parts)


class CombineNodes(Pass):
    def run(self, model: ir.Model) -> PassResult:
        combiner = _Combiner(model, self.job, self.earlier.separated_from.keys())
        # From the end, so that of two products that are added, the later one takes the Add.
        for node in filter(tiled.MATMUL.describes, all_nodes(model)[::-1]):
            combiner.absorb(node)
        for node in filter(norm.OPERATOR.describes, all_nodes(model)):
            combiner.take_residual(node)
        replaced = combiner.replaced_by
        return PassResult(bool(replaced), replaced_by=replaced, merged=combiner.merged)


class _Combiner:
    def __init__(self, model: ir.Model, job: Job, separated: Set[ir.Node]) -> None:
        self._job, self._separated = job, separated
        self._editor, self._facts = Editor(model), dict(infer_shapes(model).facts)
        self.replaced_by: dict[ir.Node, ir.Node] = {}
        self.merged: dict[ir.Node, str] = {}

    def absorb(self, product: ir.Node) -> None:
        dtype = self._fact(product.outputs[0]).dtype
        if dtype is None or self._job.profile.operator(composite.OPERATOR.name, type_name(dtype)) is None:
            return
        after = _activation_after(product)
        last = after or product
        add = sole_reader(last.outputs[0]) if len(last.outputs) == 1 else None
        wanted = "norm" not in self._job.skip or add in self._separated
        parts = Parts(
            product, _norm_before(product), after, add if wanted and self._is_residual(add) else None
        )
        if len(parts.nodes) == 1:
            return
        patch = self._editor.at(parts.nodes[-1])
        node = composite.emit(patch, parts)
        self._editor.at(product).inherit(node)
        for old, new in zip(parts.nodes[-1].outputs, node.outputs, strict=True):
            self._replace(patch, old, new)
        self.replaced_by.update(dict.fromkeys(parts.nodes, node))
        if not self._separated >= set(parts.nodes):
            self.merged[product] = "merged with the norm, activation or residual Add next to it"
        remove_dead(parts.nodes[-1:])

    def take_residual(self, old: ir.Node) -> None:
        """A norm that stays a node of its own also does the Add before it."""
        total = operands(old)[0]
        add = total.producer()
        if (
            add is None
            or add.graph is not old.graph
            or len(old.inputs) > 3
            or len(old.outputs) > 1
            or not self._is_residual(add)
        ):
            return
        # The gain and the bias are constants, or the node could not move up to the Add.
        if any(value.producer() is not None for value in operands(old)[1:]):
            return
        patch, kept = self._editor.at(add), sole_reader(total) is not old
        inputs = [add.inputs[0], operand(old, 1), operand(old, 2), add.inputs[1]]
        node = norm.emit(patch, inputs, norm.read(old), outputs=1 + kept)
        self._editor.at(old).inherit(node)
        for before, new in zip((old.outputs[0], total), node.outputs, strict=False):
            self._replace(patch, before, new)
        self.replaced_by[old] = node
        remove_dead([add, old])

    def _is_residual(self, add: ir.Node | None) -> bool:
        """An Add that never broadcasts."""
        if (
            add is None
            or op_of(add) not in ("Add", "Sum")
            or len(add.inputs) != 2
            or add.inputs[0] is add.inputs[1]
        ):
            return False
        first, second = map(self._fact, operands(add))
        return add in self._separated or (first.dims is not None and first[:2] == second[:2])

    def _fact(self, value: ir.Value) -> Fact:
        return self._facts.get(value, Fact())

    def _replace(self, patch: Patch, old: ir.Value, new: ir.Value) -> None:
        self._facts[new] = self._fact(old)
        patch.replace(old, new)


def _norm_before(product: ir.Node) -> ir.Node | None:
    x = operands(product)[0]
    node = x.producer()
    plain = (
        node is not None and norm.OPERATOR.describes(node) and len(node.inputs) < 4 and len(node.outputs) == 1
    )
    return node if plain and sole_reader(x) is product else None


def _activation_after(product: ir.Node) -> ir.Node | None:
    readers = [node for value in product.outputs for node in value.consumers()]
    if not readers or not activation.OPERATOR.describes(node := readers[0]) or node.inputs != product.outputs:
        return None
    widths, halves = product.attributes["N"].as_ints(), node.attributes.get_int("halves", 0)
    # The halves of one weight can be paired only if each is whole tiles, and the gate comes first.
    pairs = len(set(widths)) == 1 if not halves else halves == 1 and widths[0] % (2 * TILE_N) == 0
    return node if pairs and all(sole_reader(value) is node for value in product.outputs) else None
