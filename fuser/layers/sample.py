"""What a kind of layer gives the probe: which layers to try, and a model of one node for each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from fuser.graph.editing import Editor
from fuser.targets import LayerForm
from matchers.lazy.expr import Array

FEW_QUERIES = 16
"""Up to so many queries for each key head, a runtime may use its kernel for single tokens."""
# Batch, tokens and past. Kernels differ for one token, for a chunk after a past, and for a long prompt.
_SHORT = ((3, 1, 70), (2, 5, 0), (1, FEW_QUERIES // 2, 9))
_LONG = (*_SHORT, (2, 70, 0))


class LayerSample:
    """A model under construction, with a feed for each of the sizes."""

    def __init__(self, form: LayerForm, opset: int) -> None:
        self.form, self._random = form, np.random.default_rng(0)
        self.sizes = [
            {"batch": batch, "tokens": new, "past": past, "keys": past + new}
            for batch, new, past in (_LONG if self.has("many_queries") else _SHORT)
        ]
        self.feeds: list[dict[str, Array]] = [{} for _ in self.sizes]
        self.unsettled: list[Array] = []
        """For each feed, the [batch, tokens] of the first output at which any finite value will do."""
        end = ir.Node("", "Identity", [], name="layer")
        graph = ir.Graph([], [], nodes=[end], opset_imports={"": opset}, name="sample")
        self.model = ir.Model(graph, ir_version=10)
        self.patch = Editor(self.model).at(end)

    def has(self, trait: str) -> bool:
        return trait in self.form.traits

    def noise(self, name: str, *dims: int | str, scale: float = 1) -> ir.Value:
        shapes = ([dim if isinstance(dim, int) else sizes[dim] for dim in dims] for sizes in self.sizes)
        arrays = [(self._random.normal(size=shape) * scale).astype(self.form.dtype) for shape in shapes]
        return self.input(name, dims, arrays)

    def input(self, name: str, dims: Sequence[int | str], arrays: Sequence[Array]) -> ir.Value:
        self.model.graph.inputs.append(ir.val(name, ir.DataType.from_numpy(arrays[0].dtype), ir.Shape(dims)))
        for feed, array in zip(self.feeds, arrays, strict=True):
            feed[name] = array
        return self.model.graph.inputs[-1]

    def row(self, name: str, size: int) -> ir.Value:
        return self.patch.constant(name, self._random.normal(size=size).astype(np.float32))

    def finish(self, node: ir.Node) -> None:
        """Leaves that node alone in the model."""
        graph = self.model.graph
        graph.remove([other for other in graph if other is not node], safe=True)
        for value in node.outputs:
            value.type = graph.inputs[0].type
        graph.outputs.extend(node.outputs)


@dataclass(frozen=True)
class ProbeCases:
    nodes: Callable[[LayerSample], Iterable[ir.Node]]
    """Writes nodes of ours with the sample's traits. The first that the operator takes is tried."""
    traits: Sequence[str] = ()
    """Each is tried alone, and then in mixtures."""
    usual: Sequence[str] = ()
    """The mixture that most models have."""
    beside_each: Sequence[str] = ()
    """These are tried with every other trait."""
    long_input: Sequence[str] = ()
    """The traits of a layer that gets many tokens."""
    implied: Mapping[str, str] = field(default_factory=dict)
    """For a trait that comes only with another, that other."""
    required: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The traits without which an operator is never written."""
    standard: Sequence[str] = ()
    """The name under which a profile lists the kind in standard operators, if it does."""

    @property
    def vocabulary(self) -> list[str]:
        """Every trait of the kind."""
        return [*self.long_input, *self.traits, *sorted(set[str]().union(*self.required.values()))]
