"""Chooses the float matrices and their widths, and rounds them.

The graph stays as it is. The codes wait in the spool for the weights' pass, which fits them to the target as
it does any others, so a matrix that the target has no form for keeps its floats.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
import onnx_ir as ir

from fuser.contracts.outcomes import FloatWeight, NodeKey, PassResult, Quantization, Rounded
from fuser.contracts.passes import Job, Pass
from fuser.formats import pack_bits, unpack_bits
from fuser.operators.lowbit.packed import spooled
from fuser.quantize.reference import as_floats, node_keys
from fuser.quantize.rounding import quantized
from fuser.registry import dag_of
from fuser.storage.spool import Spool
from fuser.weights.deciding import for_each_tensor
from fuser.weights.sources.floats import FloatMatrix
from matchers.graph.refusals import Refusal
from matchers.weights.consumers.use import Site
from matchers.weights.matrix_kinds import MatrixKind
from matchers.weights.sites import WeightSites
from matchers.weights.weight import Weight

# A smaller matrix costs nothing to read, and a narrower one would be mostly padding and scales.
_FEWEST_ELEMENTS, _NARROWEST = 1024, 16
_SPARED: dict[MatrixKind, str] = {
    "router": "a router's rounding would choose other experts",
    "factors": "a table of factors, such as rotary positions, is no weight",
    "indices": "a table whose rows are cast to integers is no weight",
    "sinusoids": "a table of sines and cosines, for positions or a Fourier transform, is no weight",
}


class QuantizeFloats(Pass):
    def run(self, model: ir.Model) -> PassResult:
        if not self.job.quantize:
            return PassResult()
        sites = WeightSites(dag_of(model))
        quantizer = _Quantizer(self.job, sites, node_keys(model) if self.job.check else None)
        rounded = for_each_tensor(quantizer.round_plain, sites.by_tensor(floats=True), self.job, stage=0)
        return PassResult(
            quantization=Quantization(sites, MappingProxyType(dict(rounded)), quantizer.round_late)
        )


def quantizable(floats: Iterable[FloatWeight]) -> list[tuple[ir.TensorProtocol, int]]:
    """The matrices that `--quantize` would take, with the bits that int4 would give each."""
    return [(x.tensor, _bits_for(x.kind, "int4")) for x in floats if not _why_spared(x.kind, x.n, x.k)]


def _why_spared(kind: MatrixKind, n: int, k: int) -> str | None:
    tiny = n * k < _FEWEST_ELEMENTS or min(n, k) < _NARROWEST
    return _SPARED.get(kind) or ("a tiny matrix would gain nothing" if tiny else None)


def _bits_for(kind: MatrixKind, quantize: str | None) -> int:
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

    def round(self, matrix: FloatMatrix) -> Rounded:
        n, k, spool = matrix.n, matrix.k, self.job.spool
        if reason := _why_spared(matrix.kind, n, k):
            raise Refusal("target", None, reason)
        matrix.chain.check_batch()
        bits, half = _bits_for(matrix.kind, self.job.quantize), matrix.dtype == ir.DataType.FLOAT16
        if (result := quantized(matrix.chain.original, n, k, bits, half=half)) is None:
            raise Refusal("not-finite", None, "it holds NaN or Inf")
        weight, error = result
        reference = None if self.keys is None else as_floats(matrix, weight, self.keys, spool)
        return Rounded(matrix.use, _set_aside(weight, spool), error, reference)

    def round_late(self, site: Site) -> Rounded:
        return self.round(FloatMatrix(site, site.cone(self.sites.dag), self.sites.kinds))


def _set_aside(weight: Weight, spool: Spool) -> Callable[[], Weight]:
    """Gives the way to get it back, which holds on to no array."""
    k, bits, group = weight.k, weight.bits, weight.group
    arrays = pack_bits(weight.codes, bits), weight.scale, weight.zero.astype(np.uint8)
    codes, scale, zero = (spooled(spool, array) for array in arrays)
    return lambda: Weight(
        unpack_bits(codes.numpy(), bits)[:, :k], bits, group, scale.numpy(), zero.numpy().astype(np.float32)
    )
