"""Decides which float matrices stay float under quantizing, and says why."""

from collections.abc import Iterable

import onnx_ir as ir

from fuser.contracts.outcomes import FloatWeight
from fuser.contracts.passes import Job
from fuser.formats import BLOCK
from fuser.weights.sources import FloatMatrix
from matchers.graph.constants import origin
from matchers.graph.ops import operands
from matchers.graph.refusals import Refusal
from matchers.weights.matrix_kinds import MatrixKind
from matchers.weights.tables import holds_whole_numbers, is_computed, why_out_of_range

# A smaller matrix costs nothing to read, and a narrower one would be mostly padding and scales.
_FEWEST_ELEMENTS, _NARROWEST = 1024, 16
_SPARED: dict[MatrixKind, str] = {
    "router": "a router's rounding would choose other experts",
    "biases": "a table of the experts' biases is no weight",
    "factors": "a table of factors, such as rotary positions, is no weight",
    "indices": "a table whose rows are cast to integers is no weight",
    "scores": "a table of biases on an attention's scores is no weight",
    "sinusoids": "a table of sines and cosines, for positions or a Fourier transform, is no weight",
}


def check_not_spared(matrix: FloatMatrix, job: Job) -> None:
    """Raises the refusal of a matrix that must stay float."""
    cone = matrix.chain.cone
    reason = why_kept(job, matrix.site.node, [*cone.nodes, *cone.leaves])
    if reason := reason or why_spared(matrix.kind, matrix.n, matrix.k) or _why_by_values(matrix):
        raise Refusal("target", None, reason)


def why_kept(job: Job, reader: ir.Node, weight: Iterable[ir.Node | ir.Value]) -> str | None:
    pattern = job.kept.pattern_for(reader, weight)
    return pattern and f"--keep-float matches it by {pattern!r}"


def why_block_is_kept(job: Job, node: ir.Node) -> str | None:
    """An operator of experts takes all its stacks as floats, or none."""
    return why_kept(job, node, map(origin, operands(node)))


def _why_by_values(matrix: FloatMatrix) -> str | None:
    rows, n = matrix.chain.original, matrix.n
    if reason := why_out_of_range(rows, n, matrix.k, BLOCK):
        return reason
    if is_computed(rows, n):
        return "a computed table, such as a mask, a filter bank or an interpolation, is no weight"
    return "a table of whole numbers, such as ids, is no weight" if holds_whole_numbers(rows, n) else None


def quantizable(floats: Iterable[FloatWeight]) -> list[FloatWeight]:
    """The matrices that quantizing would take on any target."""
    return [x for x in floats if x.kind != "convolution" and not why_spared(x.kind, x.n, x.k)]


def why_spared(kind: MatrixKind, n: int, k: int) -> str | None:
    tiny = n * k < _FEWEST_ELEMENTS or min(n, k) < _NARROWEST
    return _SPARED.get(kind) or ("a tiny matrix would gain nothing" if tiny else None)
