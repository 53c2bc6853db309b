"""Decides which float matrices stay float under quantizing, and says why."""

from collections.abc import Iterable

from fuser.contracts.outcomes import FloatWeight
from fuser.contracts.passes import Job
from fuser.weights.sources import FloatMatrix
from matchers.graph.refusals import Refusal
from matchers.weights.matrix_kinds import MatrixKind

# A smaller matrix costs nothing to read, and a narrower one would be mostly padding and scales.
_FEWEST_ELEMENTS, _NARROWEST = 1024, 16
_SPARED: dict[MatrixKind, str] = {
    "router": "a router's rounding would choose other experts",
    "biases": "a table of the experts' biases is no weight",
    "factors": "a table of factors, such as rotary positions, is no weight",
    "indices": "a table whose rows are cast to integers is no weight",
    "sinusoids": "a table of sines and cosines, for positions or a Fourier transform, is no weight",
}


def check_not_spared(matrix: FloatMatrix, job: Job) -> None:
    """Raises the refusal of a matrix that must stay float."""
    if reason := why_spared(matrix.kind, matrix.n, matrix.k):
        raise Refusal("target", None, reason)


def quantizable(floats: Iterable[FloatWeight]) -> list[FloatWeight]:
    """The matrices that quantizing would take on any target."""
    return [x for x in floats if x.kind != "convolution" and not why_spared(x.kind, x.n, x.k)]


def why_spared(kind: MatrixKind, n: int, k: int) -> str | None:
    tiny = n * k < _FEWEST_ELEMENTS or min(n, k) < _NARROWEST
    return _SPARED.get(kind) or ("a tiny matrix would gain nothing" if tiny else None)
