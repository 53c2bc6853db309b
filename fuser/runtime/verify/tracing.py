"""Which fused node is the first whose result differs from the original's.

A fused node, or the last of the few small nodes after it, keeps the output name of the node it replaced.
So both models have that value, and can be made to return it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from fuser.results.verification import Comparison, Divergence, Tolerance
from fuser.runtime.engine import Arrays
from fuser.runtime.verify.comparing import compare
from fuser.runtime.verify.variants import BRANCHES, Place, Scope

_FUSED = frozenset({"MatMulNBits", "GatherBlockQuantized", "TiledMatMulNBits", "TiledGather"})


@dataclass(frozen=True)
class _Watch:
    node: ir.Node
    before: Place | None
    after: Place


class Trace:
    """The values to expose in both models, and the reading of them."""

    def __init__(self, original: ir.Model, fused: ir.Model) -> None:
        shared = {
            (scope, value.name or "") for scope, node in _walk(original.graph) for value in node.outputs
        }
        self._watches = [
            watch
            for scope, node in _walk(fused.graph)
            if node.op_type in _FUSED
            for watch in _watch(node, scope, shared)
        ]
        places = (place for watch in self._watches for place in (watch.before, watch.after) if place)
        self._names = {place: f"fuser.trace.{index}" for index, place in enumerate(dict.fromkeys(places))}
        self.places = {name: place for place, name in self._names.items()}

    def first_divergence(self, runs: list[tuple[Arrays, Arrays]], tolerance: Tolerance) -> Divergence | None:
        """`runs` holds what the original and the fused model returned for each feed."""
        for watch in self._watches:
            for run in runs:
                after = self._compare(watch.after, run, tolerance)
                if not after.passed:
                    upstream = bool(watch.before and not self._compare(watch.before, run, tolerance).passed)
                    return Divergence(watch.node.name or after.name, watch.node.op_type, after, upstream)
        return None

    def _compare(self, place: Place, run: tuple[Arrays, Arrays], tolerance: Tolerance) -> Comparison:
        return compare(place[1], run[0][self._names[place]], run[1][self._names[place]], tolerance)


def _walk(graph: ir.Graph, scope: Scope = ()) -> Iterator[tuple[Scope, ir.Node]]:
    """In order of execution, through the branches of If. A loop's body has no one value to return."""
    for node in graph:
        if node.op_type == "If":
            for branch in BRANCHES:
                inner = (*scope, (node.outputs[0].name or "", branch))
                yield from _walk(node.attributes[branch].as_graph(), inner)
        yield scope, node


def _watch(node: ir.Node, scope: Scope, shared: set[Place]) -> Iterator[_Watch]:
    activations = node.inputs[0] if node.op_type.endswith("MatMulNBits") else None
    before = (scope, activations.name or "") if activations else None
    for value in node.outputs:
        while (scope, value.name) not in shared:
            reader = next((use for use in value.consumers() if _carries(use, node)), None)
            if reader is None:
                break
            value = reader.outputs[0]
        else:
            yield _Watch(node, before if before in shared else None, (scope, value.name or ""))


def _carries(reader: ir.Node, fused: ir.Node) -> bool:
    return reader.graph is fused.graph and reader.op_type not in _FUSED | {"Shape", "Size"}
