"""Rules out, in a few walks of the graph, the constants that are not worth matching.

Judging a constant by its own cone takes time in the length of that cone. A model that reads every step
of a long chain would otherwise take time in the square of that length.
"""

from collections.abc import Iterable, Sequence, Set
from math import prod

import onnx_ir as ir

from matchers.graph.constants import stored_tensor
from matchers.graph.dag import Dag
from matchers.lazy.elementwise import FLOAT_TYPES
from matchers.weights.consumers.use import Site
from matchers.weights.diagnosis import SAMPLE_ELEMENTS
from matchers.weights.levels import is_whole

# These make whole numbers, or a few levels, out of any floats.
_QUANTIZING = frozenset({"DequantizeLinear", "Round", "Floor", "Ceil", "Sign"})
# A list of up to this many int64 is a shape, axes or pads.
_SHAPE_ELEMENTS = 8
# Exporters transpose, slice, cast and scale a float weight. Nothing takes more steps than this.
_FLOAT_STEPS = 8
# Each weight on a chain is evaluated from the chain's start, and is stored anew.
MOST_WEIGHTS_BEFORE = 8


class Screen:
    """Each question takes one pass over the nodes that compute any of the sites' weights."""

    def __init__(self, dag: Dag, sites: Sequence[Site]) -> None:
        self._dag, self._nodes = dag, dag.cone(*(site.weight for site in sites))

    def worth_matching(self, sites: Sequence[Site]) -> set[Site]:
        dag, nodes = self._dag, self._nodes
        sites = [site for site in sites if site.is_consumer or not _is_vector(dag, site.weight)]
        sources = [x for node in nodes for x in (*dag.operands(node), *node.outputs) if _may_be_codes(dag, x)]
        coded = dag.computed_from(sources, nodes, lambda node: _data(dag, node))
        coded.update(site.weight for site in sites if site.weight.producer() is None)
        # Codes may also be stored as floats. That takes a look at them, so only the doubtful cones get one.
        doubtful = [site.weight for site in sites if site.is_consumer and site.weight not in coded]
        whole = dag.computed_from(filter(_holds_whole_numbers, dag.leaves(*doubtful)), nodes)
        return {site for site in sites if site.weight in coded or (site.is_consumer and site.weight in whole)}

    def near_storage(self, sites: Sequence[Site]) -> set[Site]:
        """The sites whose weight is stored, or is computed from stored tensors in a few steps."""
        dag = self._dag
        depth: dict[ir.Node | None, int] = {None: 0}
        for node in self._nodes:
            # Shapes and indices are small, however they are computed.
            floats = (x for x in dag.operands(node) if dag.dtype(x) in (*FLOAT_TYPES, None))
            depth[node] = 1 + max((depth[x.producer()] for x in floats), default=0)
        return {x for x in sites if dag.is_stored(x.weight) and depth[x.weight.producer()] <= _FLOAT_STEPS}

    def far_down_a_chain(self, sites: Set[Site]) -> set[Site]:
        """The sites whose weight is computed from more than MOST_WEIGHTS_BEFORE others, one after another."""
        weights = {site.weight for site in sites}
        before: dict[ir.Node | None, int] = {None: 0}
        for node in self._nodes:
            operands = self._dag.operands(node)
            before[node] = max((before[x.producer()] + (x in weights) for x in operands), default=0)
        return {site for site in sites if before[site.weight.producer()] > MOST_WEIGHTS_BEFORE}

    def largest_leaves(self) -> dict[ir.Node | None, ir.Value]:
        """For each node, the largest tensor in its cone. Of equal ones, the first read."""
        best: dict[ir.Node | None, tuple[tuple[int, ...], ir.Value]] = {}
        for position, node in enumerate(self._nodes):
            found = [
                best.get(value.producer()) or ((tensor_bytes(value), -position, -index), value)
                for index, value in enumerate(self._dag.operands(node))
            ]
            if found:
                best[node] = max(found, key=lambda ranked: ranked[0])
        return {node: value for node, (_, value) in best.items()}


def tensor_bytes(value: ir.Value) -> int:
    tensor = stored_tensor(value)
    return 0 if tensor is None or tensor.dtype.is_string() else tensor.nbytes


def _size(dag: Dag, value: ir.Value | None) -> int | None:
    shape = None if value is None else dag.shape(value)
    return prod(shape.numpy()) if shape is not None and shape.is_static() else None


def _is_vector(dag: Dag, value: ir.Value) -> bool:
    """A quantized bias or gain that an Add or a Mul reads is no weight."""
    shape = dag.shape(value)
    return shape is not None and sum(dim != 1 for dim in shape) < 2


def _may_be_codes(dag: Dag, value: ir.Value) -> bool:
    if (node := value.producer()) is not None and node.op_type in _QUANTIZING:
        return True
    if (tensor := stored_tensor(value)) is not None:
        dtype, size = tensor.dtype, tensor.size
    elif (dtype_ := dag.dtype(value)) is None:
        return False
    else:
        dtype, size = dtype_, _size(dag, value) or _SHAPE_ELEMENTS + 1
    return dtype not in FLOAT_TYPES and size > (_SHAPE_ELEMENTS if dtype == ir.DataType.INT64 else 0)


def _data(dag: Dag, node: ir.Node) -> Iterable[ir.Value]:
    """The operands whose values reach the result. Indices that only pick from a larger tensor do not."""
    operands = list(dag.operands(node))
    if node.op_type.startswith("Gather") and len(operands) == 2:
        table, indices = (_size(dag, value) for value in operands)
        if table is not None and indices is not None and indices < table:
            return operands[:1]
    return operands


def _holds_whole_numbers(leaf: ir.Value) -> bool:
    tensor = stored_tensor(leaf)
    if tensor is None or tensor.dtype not in FLOAT_TYPES or tensor.size < 2:
        return False
    return is_whole(tensor.numpy().flat[:SAMPLE_ELEMENTS])
