"""Chooses the float matrices and their widths, and rounds them.

The graph stays as it is. The codes wait in the spool for the weights' pass, which fits them to the target as
it does any others, so a matrix that the target has no form for keeps its floats.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType

import numpy as np
import onnx_ir as ir

from fuser.contracts.outcomes import Choice, NodeKey, PassResult, Quantization, QuantizedMatrix, Rounded
from fuser.contracts.passes import Job, Pass
from fuser.contracts.weights import ByteGrid
from fuser.formats import Scheme, pack_bits, unpack_bits
from fuser.operators.lowbit.packed import spooled
from fuser.quantize.columns import in_columns, mixed, with_mixing
from fuser.quantize.reference import as_floats, node_keys
from fuser.quantize.rounding import for_long_sums, quantized
from fuser.quantize.sparing import check_not_spared
from fuser.registry import dag_of, interface_of
from fuser.storage.spool import Spool
from fuser.weights.deciding import for_each_tensor
from fuser.weights.sources import FloatMatrix
from matchers.graph.refusals import Refusal
from matchers.weights.consumers.use import Site
from matchers.weights.matrix_kinds import MatrixKind
from matchers.weights.sites import WeightSites
from matchers.weights.weight import Weight

_NEARER_TO_EIGHT = 6.5


class QuantizeFloats(Pass):
    def run(self, model: ir.Model) -> PassResult:
        if not self.job.quantizes:
            return PassResult()
        sites = WeightSites(dag_of(model))
        keys, decodes = node_keys(model) if self.job.check else None, bool(interface_of(model).states)
        quantizer = _Quantizer(self.job, sites, self.earlier.choices, keys, decodes)
        rounded = for_each_tensor(quantizer.round_plain, sites.by_tensor(floats=True), self.job, "rounding")
        matrices = MappingProxyType(quantizer.evened(dict(rounded)))
        return PassResult(
            quantization=Quantization(sites, matrices, quantizer.round_late, self.job.bits is not None)
        )


def bits_for(kind: MatrixKind, quantize: str | None) -> int:
    """Every token passes through the embedding and the head, and 4 bits there cost most."""
    return 4 if quantize == "int4" and kind == "projection" else 8


def usual_choice(kind: MatrixKind, job: Job) -> Choice:
    is_narrow = job.bits is not None and job.bits < _NEARER_TO_EIGHT
    return Choice(Scheme.usual(bits_for(kind, "int4" if is_narrow else job.quantize)))


@dataclass(frozen=True)
class _Quantizer:
    job: Job
    sites: WeightSites
    choices: Mapping[tuple[ir.Node, int], Choice]
    keys: Mapping[ir.Node, NodeKey] | None
    """Of all nodes, where each matrix is also to be kept as floats, for a check against it."""
    decodes: bool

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
        if self.job.bits is not None:
            return found
        products = {site: x for site, x in found.items() if isinstance(x, Rounded) and x.use.kind == "matmul"}
        shortest = {x.use.input: x.block for x in sorted(products.values(), key=lambda x: -x.block)}
        uneven = ((site, x) for site, x in products.items() if x.block > shortest[x.use.input])
        return found | {site: self.round_late(site, shortest[x.use.input]) for site, x in uneven}

    def round(self, matrix: FloatMatrix, longest: int | None = None) -> Rounded:
        n, k, spool = matrix.n, matrix.k, self.job.spool
        # One that has a choice has passed these checks, which read all its values.
        if (choice := self.choices.get((matrix.site.node, matrix.site.index))) is None:
            check_not_spared(matrix, self.job)
            matrix.chain.check_batch()
            choice = usual_choice(matrix.kind, self.job)
        rows, half = matrix.chain.original, matrix.dtype == ir.DataType.FLOAT16
        use, grid = matrix.use, self._grid(matrix)
        # On the first two grids, the rounding of the activations outweighs all that calibration could gain.
        if grid == "columns":
            result, use = in_columns(rows, n, k), with_mixing(use, k)
        elif grid == "long sums":
            result = for_long_sums(rows, n, k, half=half, longest=longest)
        elif choice.load is not None:
            reference = self._reference(matrix, choice.load, grid)
            return Rounded(use, choice.load, choice.scheme.block, choice.error, reference, choice.loss_share)
        else:
            result = quantized(rows, n, k, choice.scheme, half=half)
        if result is None:
            raise Refusal("not-finite", None, "it holds NaN or Inf")
        weight, error = result
        load = set_aside(weight, spool)
        return Rounded(use, load, weight.group, error, self._reference(matrix, load, grid), choice.loss_share)

    def _grid(self, matrix: FloatMatrix) -> ByteGrid:
        job, is_expert = self.job, matrix.site.node in self.sites.kinds.of_experts
        if not job.quantize == job.accuracy == "int8" or matrix.kind != "projection" or is_expert:
            return "blocks"
        if job.is_temporary:
            return "blocks"
        return job.backend.weights.fastest_grid(
            matrix.use, matrix.n, matrix.k, matrix.dtype, decodes=self.decodes
        )

    def _reference(
        self, matrix: FloatMatrix, load: Callable[[], Weight], grid: ByteGrid
    ) -> QuantizedMatrix | None:
        if self.keys is None:
            return None
        rows = load().dequantized
        return as_floats(matrix, mixed(rows) if grid == "columns" else rows, self.keys, self.job.spool)

    def round_late(self, site: Site, longest: int | None = None) -> Rounded:
        return self.round(FloatMatrix(site, site.cone(self.sites.dag), self.sites.kinds), longest)


def stacked(parts: Sequence[tuple[Weight, float]]) -> tuple[Weight, float]:
    """The rounded matrices of a stack as one, with the root mean square of their errors."""
    if len(parts) == 1:
        return parts[0]
    weights, errors = zip(*parts, strict=True)
    arrays = {x: np.concatenate([getattr(each, x) for each in weights]) for x in ("codes", "scale", "zero")}
    return replace(weights[0], **arrays), float(np.sqrt(np.mean(np.square(errors))))


def set_aside(weight: Weight, spool: Spool) -> Callable[[], Weight]:
    """Gives the way to get it back, which holds on to no array."""
    k, bits, group = weight.k, weight.bits, weight.group
    arrays = pack_bits(weight.codes, bits), weight.scale, weight.zero.astype(np.uint8)
    codes, scale, zero = (spooled(spool, array) for array in arrays)
    return lambda: Weight(
        unpack_bits(codes.numpy(), bits)[:, :k], bits, group, scale.numpy(), zero.numpy().astype(np.float32)
    )
