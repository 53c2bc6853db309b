"""Chooses the float matrices and their widths, and rounds them.

The graph stays as it is. The codes wait in the spool for the weights' pass, which fits them to the target as
it does any others, so a matrix that the target has no form for keeps its floats.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
import onnx_ir as ir

from fuser.contracts.outcomes import NodeKey, PassResult, Quantization, QuantizedMatrix, Rounded
from fuser.contracts.passes import Job, Pass
from fuser.formats import pack_bits, unpack_bits
from fuser.graph.editing import Editor, remove_dead
from fuser.operators.lowbit.packed import spooled
from fuser.quantize.rounding import Scheme, for_long_sums, quantized
from fuser.quantize.sparing import check_not_spared
from fuser.registry import dag_of
from fuser.storage.spool import Spool
from fuser.weights.deciding import for_each_tensor
from fuser.weights.sources import FloatMatrix
from matchers.graph.refusals import Refusal
from matchers.graph.scopes import all_nodes
from matchers.lazy.expr import Window
from matchers.weights.consumers.use import Site
from matchers.weights.matrix_kinds import MatrixKind
from matchers.weights.sites import WeightSites
from matchers.weights.weight import Weight


class QuantizeFloats(Pass):
    def run(self, model: ir.Model) -> PassResult:
        if not self.job.quantizes:
            return PassResult()
        sites = WeightSites(dag_of(model))
        quantizer = _Quantizer(self.job, sites, node_keys(model) if self.job.check else None)
        rounded = for_each_tensor(quantizer.round_plain, sites.by_tensor(floats=True), self.job, stage=0)
        matrices = MappingProxyType(quantizer.evened(dict(rounded)))
        return PassResult(quantization=Quantization(sites, matrices, quantizer.round_late))


def bits_for(kind: MatrixKind, quantize: str | None) -> int:
    """Every token passes through the embedding and the head, and 4 bits there cost most."""
    return 4 if quantize == "int4" and kind == "projection" else 8


@dataclass(frozen=True)
class _Quantizer:
    job: Job
    sites: WeightSites
    keys: Mapping[ir.Node, NodeKey] | None
    """Of all nodes, where each matrix is also to be kept as floats, for a check against it."""

    def round_plain(self, readers: Sequence[Site]) -> list[tuple[Site, Rounded | Refusal]]:
        """All but those that may hold low-bit values already, which the weights' pass takes without loss."""
        found: list[tuple[Site, Rounded | Refusal]] = []
        previous = None
        for site in (site for site in readers if site.is_float):
            cone = site.cone(self.sites.dag)
            if previous is not None:
                cone.continue_from(previous)
            previous = cone
            try:
                matrix = FloatMatrix(site, cone, self.sites.kinds)
                if "recover" in self.job.skip or not matrix.may_be_folded():
                    found.append((site, self.round(matrix)))
            except Refusal as refusal:
                found.append((site, refusal.detached()))
        return found

    def evened(self, found: dict[Site, Rounded | Refusal]) -> dict[Site, Rounded | Refusal]:
        """Products of one activation can become one node only if their blocks are equally long."""
        products = {site: x for site, x in found.items() if isinstance(x, Rounded) and x.use.kind == "matmul"}
        shortest = {x.use.input: x.block for x in sorted(products.values(), key=lambda x: -x.block)}
        uneven = ((site, x) for site, x in products.items() if x.block > shortest[x.use.input])
        return found | {site: self.round_late(site, shortest[x.use.input]) for site, x in uneven}

    def round(self, matrix: FloatMatrix, longest: int | None = None) -> Rounded:
        n, k, spool = matrix.n, matrix.k, self.job.spool
        check_not_spared(matrix, self.job)
        matrix.chain.check_batch()
        bits, half = bits_for(matrix.kind, self.job.quantize), matrix.dtype == ir.DataType.FLOAT16
        rows, is_expert = matrix.chain.original, matrix.site.node in self.sites.kinds.of_experts
        long_sums = self.job.backend.weights.sums_long and self.job.accuracy == "int8"
        if long_sums and bits == 8 and matrix.kind == "projection" and not is_expert:
            result = for_long_sums(rows, n, k, half=half, longest=longest)
        else:
            result = quantized(rows, n, k, Scheme.usual(bits), half=half)
        if result is None:
            raise Refusal("not-finite", None, "it holds NaN or Inf")
        weight, error = result
        reference = None if self.keys is None else as_floats(matrix, weight, self.keys, spool)
        return Rounded(matrix.use, _set_aside(weight, spool), weight.group, error, reference)

    def round_late(self, site: Site, longest: int | None = None) -> Rounded:
        return self.round(FloatMatrix(site, site.cone(self.sites.dag), self.sites.kinds), longest)


def _set_aside(weight: Weight, spool: Spool) -> Callable[[], Weight]:
    """Gives the way to get it back, which holds on to no array."""
    k, bits, group = weight.k, weight.bits, weight.group
    arrays = pack_bits(weight.codes, bits), weight.scale, weight.zero.astype(np.uint8)
    codes, scale, zero = (spooled(spool, array) for array in arrays)
    return lambda: Weight(
        unpack_bits(codes.numpy(), bits)[:, :k], bits, group, scale.numpy(), zero.numpy().astype(np.float32)
    )


def node_keys(model: ir.Model) -> dict[ir.Node, NodeKey]:
    """What each node is known by in another copy of its model. Names that branches share count up."""
    keys: dict[ir.Node, NodeKey] = {}
    seen: Counter[tuple[str, str | None]] = Counter()
    for node in all_nodes(model):
        name = node.op_type, node.outputs[0].name if node.outputs else None
        keys[node] = (*name, seen[name])
        seen[name] += 1
    return keys


def as_floats(
    matrix: FloatMatrix, weight: Weight, keys: Mapping[ir.Node, NodeKey], spool: Spool
) -> QuantizedMatrix:
    """The rounded weight in the matrix's own type and shape: what a quantized result must agree with."""
    site, shape, axes = matrix.site, matrix.chain.root.shape, (*matrix.use.n_axes, *matrix.use.k_axes)
    rows = weight.dequantized(Window(0, 0, weight.n)).astype(matrix.dtype.numpy())
    moved = rows.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes))
    repeats = tuple(axis for axis in range(len(shape)) if axis not in axes)
    tensor = spool.add(np.broadcast_to(np.expand_dims(moved, repeats), shape), matrix.dtype, shape)
    reader, index = site.node, site.index
    if site.batch is not None and (carried := reader.inputs[index]) is not None:
        reader, index = carried.producer() or reader, 0
    picker = None if site.route is None else keys[next(iter(site.route.nodes))]
    return QuantizedMatrix(keys[reader], index, tensor, picker)


def has_readers(model: ir.Model, matrices: Iterable[QuantizedMatrix]) -> bool:
    return set(node_keys(model).values()) >= {each.reader for each in matrices}


def put_in_place(model: ir.Model, matrices: Iterable[QuantizedMatrix]) -> None:
    editor, nodes, replaced = Editor(model), {key: node for node, key in node_keys(model).items()}, []
    for matrix in (each for each in matrices if each.reader in nodes):
        node, value = nodes[matrix.reader], editor.constant("quantized", matrix.tensor)
        if matrix.picker and (gather := nodes.get(matrix.picker)) is not None:
            value = editor.at(node).op(gather.op_type, value, gather.inputs[1])
        replaced.append(node.inputs[matrix.index])
        node.replace_input_with(matrix.index, value)
    remove_dead((), filter(None, replaced))
