"""All that the passes, the report and the probe know of a kind of layer. `registry.KINDS` lists the kinds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np
import onnx_ir as ir

from fuser.contracts.backend import LayerBackend
from fuser.contracts.outcomes import FloatWeight
from fuser.contracts.passes import Job
from fuser.graph.editing import DraftEditor, DraftPatch, Editor
from fuser.operators.checks import type_name
from fuser.operators.layer import Layer, Results
from fuser.operators.operator import LayerOperator, Operator
from fuser.targets import LayerForm, Profile
from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region
from matchers.layers.analysis import FLOATS, Analysis, Dims
from matchers.layers.open_sizes import OpenSizes
from matchers.lazy.expr import Array
from matchers.shapes.inference import Shapes
from matchers.shapes.sizes import Dim

Stage = Literal["parts", "stateful", "rows"]
"""When a kind is matched: first what others take in, then what may hold a state, then what works by rows."""

# The nodes that are written around a fused one take their slices and pads as inputs.
OLDEST_OPSET = 11
FALLBACK = "fuser_fallback"
"""The name of a branch that holds a layer in standard operators for rare runs. It is never fused again."""

# GPU kernels read four numbers at once, and have other code for sizes that do not divide.
_VECTOR = 4
FEW_QUERIES = 16
"""Up to so many queries for each key head, a runtime may use its kernel for single tokens."""
# Batch, tokens and past. Kernels differ for one token, for a chunk after a past, and for a long prompt.
_SHORT = ((3, 1, 70), (2, 5, 0), (1, FEW_QUERIES // 2, 9))
_LONG = (*_SHORT, (2, 70, 0))


@dataclass(frozen=True)
class Sampling:
    """How the check's values for one input of a region differ from plain noise."""

    hides: bool = False
    """It is a mask that is added."""
    dims: Dims | None = None
    adjust: Callable[[Array], Array] | None = None
    """Gives the noise a property that the matcher has proved of the input."""
    finite: bool = False
    """It is not tried with Inf and NaN."""


@dataclass(frozen=True)
class Draft:
    """The replacement of a region. It enters the graph only once it has passed the check."""

    region: Region
    patch: DraftPatch
    node: ir.Node
    """Our operator."""
    results: Sequence[ir.Value]
    sources: Sequence[ir.Value]
    """The inputs whose shapes settle all those inside the region."""
    description: str
    is_faster: bool
    """Than the region, on the target."""
    sampling: Mapping[ir.Value, Sampling] = field(default_factory=dict)
    context: Sequence[ir.Node] = ()
    """Nodes before the region that the replacement does without. The check runs them with the region."""
    why_not: Refusal | None = None
    """Why it is no faster, if that is not for lack of an operator."""
    is_checked: bool = False
    """The matcher has run the region on its own samples, as noise would not do for its inputs."""


@dataclass(frozen=True)
class Drafting:
    """What a kind has at hand to match a layer and write its draft."""

    job: Job
    analysis: Analysis
    open_sizes: OpenSizes
    editor: DraftEditor
    operator_of: Callable[[ir.Node], Operator | None]
    claimed: Container[ir.Value]
    """The results of the regions that are to be replaced. To read what lies before one keeps it alive."""

    def patch(self, region: Region) -> DraftPatch:
        """For the nodes that take a region's place."""
        last, dtype = region.outputs[0].producer(), self.analysis.dtype(region.outputs[0])
        assert last is not None
        if dtype not in FLOATS:
            name = dtype.name.lower() if dtype else "an unknown type"
            raise Refusal("unsupported-type", last, f"it computes in {name}")
        require_opset(self.analysis.dag.opset)
        return self.editor.at(last)


class LayerSample:
    """For the probe: a model of one node under construction, with a feed for each of the sizes."""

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
    foreign: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The traits that mean nothing for an operator, and so are not tried with it."""
    standard: Sequence[str] = ()
    """The name under which a profile lists the kind in standard operators, if it does."""

    @property
    def vocabulary(self) -> list[str]:
        """Every trait of the kind."""
        return [*self.long_input, *self.traits, *sorted(set[str]().union(*self.required.values()))]


class LayerKind(ABC):
    """It has no state. Our operator is the kind's common language: every match and stock node becomes it."""

    name: ClassVar[str]
    """In the report, and for `--skip`."""
    noun: ClassVar[str]
    """In sentences."""
    stage: ClassVar[Stage]
    operator: ClassVar[LayerOperator]
    stock: ClassVar[Sequence[LayerOperator]]
    """Its operators in ONNX and in onnxruntime."""
    unread: ClassVar[frozenset[str]] = frozenset()
    """Those of onnxruntime's that we cannot convert."""
    needs: ClassVar[frozenset[str]]
    """A model without any of these operators has no such layer."""
    signs: ClassVar[frozenset[str]]
    """A model with one of these operators likely has one, which is worth inlining its functions for."""
    anchor_stays: ClassVar[bool] = False
    """The fused node then takes the name of the region's last node."""
    probe: ClassVar[ProbeCases]

    def may_be_in(self, model: ir.Model, nodes: Sequence[ir.Node]) -> bool:
        """Whether the model is worth an analysis."""
        return any(node.op_type in self.needs for node in nodes)

    @abstractmethod
    def is_anchor(self, analysis: Analysis, node: ir.Node) -> bool:
        """Whether a layer of this kind may lie around the node."""

    @abstractmethod
    def draft(self, drafting: Drafting, anchor: ir.Node) -> Draft | None:
        """None if there is no layer. Raises a Refusal to leave one."""

    def traits(self, node: ir.Node, shapes: Shapes, tokens: Dim = None) -> frozenset[str]:
        """What sets a node of ours apart from the plainest of its kind, in the words of a profile's rules.

        `tokens` counts the rows of a node that is too new for `shapes`. Its other sizes then pass.
        """
        return frozenset()

    def operators_for(
        self, backend: LayerBackend, node: ir.Node, dtype: ir.DataType, opset: int, traits: frozenset[str]
    ) -> list[LayerOperator]:
        """Those that the target has for a node of ours, no slower than standard ones, the fastest first."""
        profile, costs = backend.profile, {}
        for operator in (self.operator, *self.stock):
            support = profile.operator(operator.name, type_name(dtype))
            exists = (operator.since or 0) <= opset or operator.earlier_in == profile.runtime
            is_written = backend.has_kernel(operator) if operator is self.operator else operator.emit
            if not (exists and is_written and support and support.cost <= 1):
                continue
            form = LayerForm(operator.name, type_name(dtype), traits)
            if self.suits(profile, operator, node, dtype) and profile.allows(form):
                costs[operator] = support.cost
        return sorted(costs, key=costs.__getitem__)

    def offered(
        self, drafting: Drafting, region: Region, node: ir.Node, tokens: Dim = None
    ) -> list[LayerOperator]:
        """The same for the node of a draft."""
        analysis = drafting.analysis
        dtype, traits = analysis.dtype(region.outputs[0]), self.traits(node, analysis.ordinary, tokens)
        assert dtype is not None
        return self.operators_for(drafting.job.backend.layers, node, dtype, analysis.dag.opset, traits)

    def suits(self, profile: Profile, operator: LayerOperator, node: ir.Node, dtype: ir.DataType) -> bool:
        """Whether `write` can make that operator of a node of ours."""
        return operator.takes(node, dtype)

    def write(self, job: Job, layer: Layer, operator: LayerOperator) -> Results:
        """A node of ours as a stock operator. Raises Unreadable to let the next one try."""
        assert operator.emit is not None
        return operator.emit(layer)

    def write_standard(self, job: Job, layer: Layer) -> Results | None:
        """For a target that has none of the operators: a form that runs faster there than the expansion."""
        return None

    def float_weights(self, nodes: Iterable[ir.Node]) -> Iterable[FloatWeight]:
        """The matrices that `--quantize` would take, in the nodes that compute a layer."""
        return ()

    def unwrap(self, job: Job, model: ir.Model) -> bool:
        """Takes away what `write` put around stock nodes in an earlier run. Whether there was any."""
        return False

    def reason_to_keep(self, job: Job, layer: Layer, operator: LayerOperator) -> Refusal | None:
        """None for a stock node of the input that is better converted to ours."""
        gains = job.backend.layers.gains_by_opening(operator, self.operator, type_name(layer.dtype))
        return None if gains else nothing_faster(job.profile)


def nothing_faster(profile: Profile) -> Refusal:
    return Refusal("target", None, f"{profile.name} has no faster form of it that gives the same results")


def require_opset(opset: int) -> None:
    if opset < OLDEST_OPSET:
        raise Refusal("old-opset", None, f"the model's opset is {opset}, and {OLDEST_OPSET} is needed")


def present(**traits: object) -> frozenset[str]:
    return frozenset(trait for trait, has in traits.items() if has)


def is_odd_size(size: Dim) -> bool:
    """The trait `odd_size`."""
    return not isinstance(size, int) or size % _VECTOR != 0
