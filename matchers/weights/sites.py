"""Finds the places where a computed weight meets activations."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from math import prod

import networkx as nx
import onnx_ir as ir

from matchers.graph.constants import stored_tensor
from matchers.graph.dag import CODE_TYPES, Dag, Depends
from matchers.lazy.elementwise import FLOAT_TYPES
from matchers.weights.consumers.operators import CONSUMERS
from matchers.weights.consumers.use import OUTPUT, Site
from matchers.weights.diagnosis import SAMPLE_ELEMENTS
from matchers.weights.levels import is_whole
from matchers.weights.matrix_kinds import MatrixKinds
from matchers.weights.routes import Route, find_routes
from matchers.weights.row_products import is_mixing

_READING_STACKS = frozenset({("", "MatMul"), ("", "Gemm"), ("", "Einsum"), ("com.microsoft", "FusedMatMul")})

# How many nodes may unpack gathered rows before a scale meets them.
_UNPACKING_DEPTH = 12
# These make whole numbers, or a few levels, out of any floats.
_QUANTIZING = frozenset({"DequantizeLinear", "Round", "Floor", "Ceil", "Sign"})
# A list of up to this many int64 is a shape, axes or pads.
_SHAPE_ELEMENTS = 8
# Exporters transpose, slice, cast and scale a float weight. Nothing takes more steps than this.
_FLOAT_STEPS = 8
# Each weight on a chain is evaluated from the chain's start, and is stored anew.
MOST_WEIGHTS_BEFORE = 8


class WeightSites:
    """Where a model reads weights. It is found once, for quantizing and for fusing.

    `sites` has every node input that may be a low-bit weight, be its reader supported or not, and every
    stored float that a consumer reads as its weight. They are in running order.
    """

    def __init__(self, dag: Dag) -> None:
        self.dag, self.routes = dag, find_routes(dag)
        found = _readers(dag, self.routes)
        # Each question takes one pass over these. Cone by cone, a long chain would take its length squared.
        self._nodes = dag.cone(*(site.weight for site in found))
        coded = self._worth_matching([site for site in found if not _is_bare_float(dag, site.weight)])
        floats = self._near_storage([site for site in found if site.is_consumer and site not in coded])
        self.sites = [replace(x, is_float=x in floats) for x in found if x in coded or x in floats]
        self.too_deep = self._far_down_a_chain(coded)
        self.kinds = MatrixKinds(dag, self.sites)
        self._largest = self._largest_leaves()

    def largest_leaf(self, site: Site) -> ir.Value:
        return self._largest.get(site.weight.producer(), site.weight)

    def by_tensor(self, *, floats: bool) -> dict[ir.Value, list[Site]]:
        """The sites that are worth reading, by the largest stored tensor that each is computed from."""
        sites = [site for site in self.sites if site not in self.too_deep and (floats or not site.is_float)]
        # Exporters store a tied head as a transposed copy of the embedding. Together they can share again.
        tables = (self.largest_leaf(site) for site in sites if site.is_float and site.is_lookup)
        by_size = {tensor_bytes(table): table for table in tables}
        groups: defaultdict[ir.Value, list[Site]] = defaultdict(list)
        for site in sites:
            leaf = self.largest_leaf(site)
            may_be_tied = site.is_float and (site.is_lookup or self.kinds.is_last(site.node))
            groups[by_size.get(tensor_bytes(leaf), leaf) if may_be_tied else leaf].append(site)
        return groups

    def _worth_matching(self, sites: Sequence[Site]) -> set[Site]:
        dag, nodes = self.dag, self._nodes
        sites = [site for site in sites if site.is_consumer or not _is_vector(dag, site.weight)]
        sources = [x for node in nodes for x in (*dag.operands(node), *node.outputs) if _may_be_codes(dag, x)]
        coded = dag.computed_from(sources, nodes, lambda node: _data(dag, node))
        coded.update(site.weight for site in sites if site.weight.producer() is None)
        # Codes may also be stored as floats. That takes a look at them, so only the doubtful cones get one.
        doubtful = [site.weight for site in sites if site.is_consumer and site.weight not in coded]
        whole = dag.computed_from(filter(_holds_whole_numbers, dag.leaves(*doubtful)), nodes)
        return {site for site in sites if site.weight in coded or (site.is_consumer and site.weight in whole)}

    def _near_storage(self, sites: Sequence[Site]) -> set[Site]:
        """The sites whose weight is stored, or is computed from stored tensors in a few steps."""
        dag = self.dag
        depth: dict[ir.Node | None, int] = {None: 0}
        for node in self._nodes:
            # Shapes and indices are small, however they are computed.
            floats = (x for x in dag.operands(node) if dag.dtype(x) in (*FLOAT_TYPES, None))
            depth[node] = 1 + max((depth[x.producer()] for x in floats), default=0)
        return {x for x in sites if dag.is_stored(x.weight) and depth[x.weight.producer()] <= _FLOAT_STEPS}

    def _far_down_a_chain(self, sites: Set[Site]) -> set[Site]:
        """The sites whose weight is computed from more than MOST_WEIGHTS_BEFORE others, one after another."""
        weights = {site.weight for site in sites}
        before: dict[ir.Node | None, int] = {None: 0}
        for node in self._nodes:
            operands = self.dag.operands(node)
            before[node] = max((before[x.producer()] + (x in weights) for x in operands), default=0)
        return {site for site in sites if before[site.weight.producer()] > MOST_WEIGHTS_BEFORE}

    def _largest_leaves(self) -> dict[ir.Node | None, ir.Value]:
        """For each node, the largest tensor in its cone. Of equal ones, the first read."""
        best: dict[ir.Node | None, tuple[tuple[int, ...], ir.Value]] = {}
        for position, node in enumerate(self._nodes):
            found = [
                best.get(value.producer()) or ((tensor_bytes(value), -position, -index), value)
                for index, value in enumerate(self.dag.operands(node))
            ]
            if found:
                best[node] = max(found, key=lambda ranked: ranked[0])
        return {node: value for node, (_, value) in best.items()}


def _readers(dag: Dag, routes: Mapping[ir.Value, Route]) -> list[Site]:
    sites: list[Site] = []
    scaled = _under_input_scales(dag)
    for node in dag.ordered(dag.graph):
        if node.outputs and dag.is_stored(node.outputs[0]):
            sites.extend(
                Site(node, OUTPUT, y) for y in node.outputs if y.is_graph_output() and _is_chain(dag, y)
            )
            continue
        if is_mixing(node):
            continue
        site = _routed_site(dag, node, routes) or _consumer_site(dag, node, scaled)
        if site is not None:
            sites.append(replace(site, is_consumer=True))
        sites.extend(
            Site(node, index, value)
            for index, value in enumerate(node.inputs)
            if value is not None and _is_chain(dag, value) and not (site and site.index == index)
        )
    # A node that only carries a weight on to its consumer is no reader: a batch's Expand, a Mul by
    # scales that are a graph input, or the Gather of a stack.
    fed = [site.weight for site in sites if site.batch is None and not dag.is_stored(site.weight)]
    expanded = [site.node.inputs[site.index] for site in sites if site.batch is not None]
    carriers = {*dag.cone(*fed), *(value.producer() for value in expanded if value is not None)}
    carriers.update(node for site in sites if site.route for node in site.route.nodes)
    return [site for site in sites if site.node not in carriers]


def _is_bare_float(dag: Dag, value: ir.Value) -> bool:
    tensor = stored_tensor(value)
    return tensor is not None and tensor.dtype in FLOAT_TYPES and dag.is_stored(value)


def _is_weight(dag: Dag, value: ir.Value) -> bool:
    return _is_chain(dag, value) or _is_bare_float(dag, value)


def _is_chain(dag: Dag, value: ir.Value) -> bool:
    producer = value.producer()
    computed = producer is not None and producer.op_type != "Constant"
    return computed and dag.is_stored(value) and dag.dtype(value) in (*FLOAT_TYPES, None)


def _is_scaled_later(dag: Dag, node: ir.Node) -> bool:
    return any(
        later.op_type in ("DequantizeLinear", "Mul") and dag.dtype(later.outputs[0]) in FLOAT_TYPES
        for later in nx.single_source_shortest_path_length(dag.graph, node, _UNPACKING_DEPTH)
    )


def _routed_site(dag: Dag, node: ir.Node, routes: Mapping[ir.Value, Route]) -> Site | None:
    if (node.domain, node.op_type) not in _READING_STACKS or len(node.inputs) < 2:
        return None
    for index in (1, 0):
        value, other = node.inputs[index], node.inputs[1 - index]
        if value is not None and value in routes and other is not None and not dag.is_stored(other):
            route = routes[value]
            # The rows of a matrix are embeddings, however they are reshaped.
            if len(route.tail) > 1 and (dag.rank(route.stack) or 0) > 2:
                return Site(node, index, route.stack, route=route)
    return None


def _consumer_site(dag: Dag, node: ir.Node, under_input_scales: set[ir.Value]) -> Site | None:
    consumer = CONSUMERS.get((node.domain, node.op_type))
    if consumer is None or len(node.inputs) < 2 or len(node.outputs) != 1:
        return None
    first, second = node.inputs[:2]
    if first is None or second is None:
        return None
    is_codes = dag.is_stored(first) and dag.dtype(first) in CODE_TYPES
    if node.op_type == "Gather" and is_codes and (dag.rank(first) or 0) > 1:
        return Site(node, 0, first) if _is_scaled_later(dag, node) else None
    allowed = consumer.weight_inputs
    for index in allowed:
        value = (first, second)[index]
        if _is_weight(dag, value):
            return Site(node, index, value)
        producer = value.producer()
        if node.op_type == "MatMul" and producer is not None and producer.op_type == "Expand":
            data, shape = (*producer.inputs, None, None)[:2]
            if data is not None and _is_weight(dag, data) and not producer.domain:
                return Site(node, index, data, shape)
    # Quantized activations also arrive as integer inputs, so only the usual side counts, and only if
    # the other is not stored.
    from_inputs = Depends.CODES in dag.depends(second) or second in under_input_scales
    if from_inputs and Depends.ACTIVATIONS not in dag.depends(second) and not dag.is_stored(first):
        return Site(node, 1, second) if allowed[0] == 1 and second.producer() is not None else None
    return None


def _under_input_scales(dag: Dag) -> set[ir.Value]:
    """The values that come from stored codes and from float graph inputs."""
    mixed = [y for node in dag.graph for y in node.outputs if dag.depends(y) == Depends.INPUT]
    codes = [
        leaf
        for leaf in dag.leaves(*mixed)
        if dag.is_constant(leaf) and (dtype := dag.dtype(leaf)) and dtype.is_integer() and dtype.bitwidth < 64
    ]
    return dag.computed_from(codes, dag.cone(*mixed)).intersection(mixed)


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
