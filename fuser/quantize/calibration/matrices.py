"""Finds the matrices that are going to be rounded, and those of them that have to share a width."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from fuser.contracts.passes import Job
from fuser.graph.editing import Editor
from fuser.layers.experts.matrices import Matrices
from fuser.layers.experts.stock import reading
from fuser.layers.windows import CONV
from fuser.operators.checks import type_name
from fuser.operators.layer import Layer
from fuser.quantize.calibration.readers import BlockReader, ProductReader, Reader
from fuser.quantize.sparing import check_not_spared, why_block_is_kept, why_spared
from fuser.registry import dag_of, layer_nodes, ordinary_shapes
from fuser.weights.sources import FloatMatrix
from matchers.graph.refusals import Refusal
from matchers.lazy.expr import Array, Window
from matchers.weights.consumers.use import Site
from matchers.weights.matrix_kinds import MatrixKind
from matchers.weights.recovery import recovered
from matchers.weights.sites import WeightSites

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Matrix:
    """`n` counts the rows of all `count` matrices of a stack."""

    n: int
    k: int
    count: int
    dtype: ir.DataType
    kind: MatrixKind
    load: Callable[[], Array] = field(repr=False)
    """Gives [n, k] in float32, and keeps nothing."""
    partners: Hashable
    """Equal for matrices that one node can only take in one width."""
    readers: list[Reader] = field(default_factory=list)

    @property
    def is_multiplied(self) -> bool:
        return any(reader.source is not None for reader in self.readers)

    @property
    def is_looked_up(self) -> bool:
        return any(reader.source is None for reader in self.readers)


def find_matrices(model: ir.Model, job: Job) -> list[Matrix]:
    sites = WeightSites(dag_of(model))
    depths = _depths(sites)
    groups = sites.by_tensor(floats=True).values()
    found = [matrix for group in groups for matrix in _read_by(group, sites, depths, job)]
    return found + ([] if "experts" in job.skip else list(_of_blocks(model, job)))


def _depths(sites: WeightSites) -> dict[ir.Node, int]:
    """The most weights on a way to each node. Those in one role of a block's experts have the same."""
    dag, readers, depths = sites.dag, {site.node for site in sites.sites}, dict[ir.Node, int]()
    for node in dag.ordered(dag.graph):
        depths[node] = max((depths.get(x, 0) + (x in readers) for x in dag.graph.pred[node]), default=0)
    return depths


def _read_by(group: Sequence[Site], sites: WeightSites, depths: dict[ir.Node, int], job: Job) -> list[Matrix]:
    """Sites that read equal values get one matrix, so that they can share their codes."""
    found: list[Matrix] = []
    # A tied embedding follows its head.
    for site in sorted((x for x in group if x.is_float), key=lambda x: x.is_lookup):
        try:
            read = _rounded_at(site, sites, job)
        except Refusal:
            continue
        use, is_expert = read.use, site.node in sites.kinds.of_experts
        # Of the products of one input, a gate and its partner are those that widen it.
        key = (
            depths[site.node] if is_expert else use.input if read.n > read.k and not site.is_lookup else site
        )
        count, partners = use.stack.count if use.stack else 1, (key, read.n, read.k)
        own = Matrix(read.n, read.k, count, read.dtype, read.kind, partial(_load, site, sites), partners)
        reader = ProductReader(site.node, site.index, read.chain.root.shape, is_expert, site, use)
        if (matrix := next((x for x in found if _is_same(x, own, reader)), own)) is own:
            found.append(own)
        matrix.readers.append(reader)
    return found


def _rounded_at(site: Site, sites: WeightSites, job: Job) -> FloatMatrix:
    """Raises a Refusal unless quantizing rounds the matrix that the site reads."""
    matrix = FloatMatrix(site, site.cone(sites.dag), sites.kinds)
    check_not_spared(matrix, job)
    matrix.chain.check_batch()
    if matrix.use.windows and not job.profile.operator(CONV.name, type_name(matrix.dtype)):
        raise Refusal("target", None, "the target has no low-bit convolution")
    may_be_folded = "recover" not in job.skip and matrix.may_be_folded()
    if may_be_folded and any(recovered(matrix.chain.original, matrix.n, matrix.k, matrix.dtype)):
        raise Refusal("target", None, "it holds low-bit values already")
    return matrix


def _load(site: Site, sites: WeightSites) -> Array:
    matrix = FloatMatrix(site, site.cone(sites.dag), sites.kinds)
    return np.asarray(matrix.chain.original(Window(0, 0, matrix.n)), np.float32)


def _is_same(matrix: Matrix, other: Matrix, reader: ProductReader) -> bool:
    if (matrix.n, matrix.k, matrix.count, matrix.dtype) != (other.n, other.k, other.count, other.dtype):
        return False
    first = matrix.readers[0]
    assert isinstance(first, ProductReader)
    is_one_value = (first.site.weight, first.use.k_axes) == (reader.site.weight, reader.use.k_axes)
    return is_one_value or np.array_equal(matrix.load(), other.load())


def _of_blocks(model: ir.Model, job: Job) -> Iterator[Matrix]:
    blocks = [node for node, operator in layer_nodes(model).items() if operator.weights]
    if not blocks:
        return
    editor, shapes = Editor(model), ordinary_shapes(model)
    for node in blocks:
        layer = Layer(node, editor.at(node), shapes)
        with suppress(Refusal):
            stacks = reading.held_by(layer)
            mlps = reading.mlps_of(layer, stacks)
            for place, each in stacks.items():
                if each.coding or why_block_is_kept(job, node) or why_spared("projection", each.n, each.k):
                    continue
                shape = tuple(layer.size(place, axis) for axis in range(len(layer.dims(place))))
                reader = BlockReader(node, place, shape, True, each, mlps, each is mlps.down)
                load, n = partial(_load_stack, each), each.count * each.n
                yield Matrix(n, each.k, each.count, layer.dtype, "projection", load, reader.source, [reader])


def _load_stack(matrices: Matrices) -> Array:
    return np.concatenate(list(matrices.floats()))


def units_of(matrices: Sequence[Matrix]) -> list[list[Matrix]]:
    """The groups that get one width each."""
    return grouped(matrices, lambda matrix: matrix.partners)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: defaultdict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
