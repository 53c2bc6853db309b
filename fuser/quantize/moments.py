"""What samples say of a product's input: the sum of x'x, and the factor of it that rounding needs.

Earlier matrices' errors make the input drift from the float model's. A matrix can undo the part of that drift
which is linear in its input.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fuser.quantize.rounding import BLOCKS
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array

_PANEL = 256
# Samples are few, and other text is not like them. So the diagonal grows by a share of itself and one of its
# mean, times the root of K over the rows. Under a few dozen rows, not even the diagonal is to be trusted.
_OWN_SHARE, _MEAN_SHARE, _FEW_ROWS, _LEAST_DOUBT = 0.3, 0.5, 32, 0.1
# A row is scaled to this power of its norm, up to so many times the median. At full weight, the massive
# activations of a few tokens would drown all others.
_NORM_POWER, _LARGEST_NORM = 0.25, 1e4
# The share of the drift that is undone. More gains nothing on other text, and loses in other languages.
_UNDONE = 0.5


@dataclass(frozen=True, eq=False)
class Factor:
    """The moments as U D U', with their columns in the order of rounding and U unit upper triangular."""

    order: NDArray[np.intp]
    feedback: Array
    """U', set only up to its diagonal: how much of each earlier error a column takes."""
    pivots: Array
    """D in the input's own order: what a column's squared error costs once later ones made up for it."""
    unit: float
    """What the sums off the diagonal were multiplied by."""

    def solve(self, right: Array) -> Array:
        """The moments' inverse times [k, columns]."""
        x = right[self.order]
        for own, inverse in reversed(self._panels):
            x[own] = inverse.T @ (x[own] - self.feedback[own.stop :, own].T @ x[own.stop :])
        x /= self.pivots[self.order, None]
        for own, inverse in self._panels:
            x[own] = inverse @ (x[own] - self.feedback[own, : own.start] @ x[: own.start])
        return np.asarray(x[np.argsort(self.order)])

    @cached_property
    def _panels(self) -> list[tuple[slice, Array]]:
        """Each with the inverse of the feedback within it."""
        panels = (slice(start, start + _PANEL) for start in range(0, len(self.order), _PANEL))
        return [(own, np.linalg.inv(np.tril(self.feedback[own, own]))) for own in panels]


class Moments:
    """Of the input that some matrices read. Add all samples first, as factoring comes at the first use."""

    def __init__(self, k: int) -> None:
        self.k, self.rows = k, 0
        self._factors: dict[float, Factor] = {}
        self._drift: Array | None = None

    @cached_property
    def _sums(self) -> Array:
        """Only the panels on and below the diagonal."""
        return np.zeros((self.k, self.k), np.float32)

    def add(self, x: Array, exact: Array | None = None) -> None:
        """Takes [rows, k], and the float model's if those differ. A zero, NaN or Inf row says nothing."""
        x = np.asarray(x, np.float32).reshape(-1, self.k)
        norms = np.sqrt(np.einsum("ij,ij->i", x, x, dtype=np.float64))
        telling = np.isfinite(norms) & (norms > 1e-30)
        if not telling.any():
            return
        norms = norms[telling]
        scaled = np.minimum(norms, _LARGEST_NORM * np.median(norms)) ** _NORM_POWER
        weights = (scaled / norms).astype(np.float32)[:, None]
        x = x[telling] * weights
        if exact is not None:
            self._add_drift(x, np.asarray(exact, np.float32).reshape(-1, self.k)[telling] * weights - x)
        for start in range(0, self.k, _PANEL):
            stop = start + _PANEL
            self._sums[start:stop, :stop] += x[:, start:stop].T @ x[:, :stop]
        self.rows += len(x)
        self._factors.clear()

    def _add_drift(self, x: Array, drift: Array) -> None:
        # A row that is off by more than its own size has taken another way, which no matrix can undo.
        with np.errstate(over="ignore", invalid="ignore"):
            drift[~(np.vecdot(drift, drift) <= np.vecdot(x, x))] = 0
        if drift.any():
            self._drift = np.zeros_like(self._sums) if self._drift is None else self._drift
            self._drift += x.T @ drift

    def factor(self, plain_share: float = 0.0) -> Factor:
        """`plain_share` of the cost is that of the plain error, in which all columns count the same."""
        if plain_share not in self._factors:
            self._factors[plain_share] = self._factored(plain_share)
        return self._factors[plain_share]

    @property
    def has_drift(self) -> bool:
        return self._drift is not None

    def correct(self, matrix: Array, plain_share: float = 0.0) -> None:
        """Moves [n, k] values, so that their product with these rows comes nearer to the float model's."""
        assert self._drift is not None
        factor = self.factor(plain_share)
        for rows in (window.of(matrix) for window in slabs(*matrix.shape)):
            rows += factor.solve(self._drift @ rows.T).T * np.float32(_UNDONE * factor.unit)

    def _factored(self, plain_share: float) -> Factor:
        k, sums = self.k, self._sums
        for start in range(_PANEL, k, _PANEL):
            sums[:start, start : start + _PANEL] = sums[start : start + _PANEL, :start].T
        unit = np.float32((1 - plain_share) / sums.diagonal().mean())
        doubt = max((k / self.rows) ** 0.5, _LEAST_DOUBT)
        diagonal = sums.diagonal() * unit * (1 + _OWN_SHARE * doubt)
        diagonal += _MEAN_SHARE * doubt * (1 + _FEW_ROWS / self.rows) + plain_share
        order = _order(diagonal)
        matrix, unit = np.empty_like(sums), unit * np.float32(1 - _chance(sums, self.rows) ** 2)
        for start in range(0, k, _PANEL):
            stop = start + _PANEL
            matrix[start:stop, :stop] = sums[order[start:stop]].take(order[:stop], axis=1) * unit
        np.fill_diagonal(matrix, diagonal[order])
        pivots = np.empty(k, np.float32)
        pivots[order] = _factor_in_place(matrix)
        return Factor(order, matrix, pivots, float(unit))


def _chance(sums: Array, rows: int) -> float:
    """The share of the squares off the diagonal that as many rows of unrelated columns would give."""
    diagonal = sums.diagonal().astype(np.float64)
    on = float(diagonal @ diagonal)
    off = float(np.einsum("ij,ij->", sums, sums, dtype=np.float64)) - on
    expected = (float(diagonal.sum()) ** 2 - on) / rows
    return expected / off if 0 < expected < off else 1.0


def _order(diagonal: Array) -> NDArray[np.intp]:
    """The costliest columns first, as most others can then make up for them, but each block's together."""
    keys = [-diagonal]
    for block in BLOCKS:
        blocks = np.arange(len(diagonal)) // block
        keys += [blocks, -(np.bincount(blocks, diagonal) / np.bincount(blocks))[blocks]]
    return np.lexsort(keys)


def _factor_in_place(matrix: Array) -> Array:
    """Turns the lower triangle of L' D L into that of L, from the last panel up, and gives D."""
    k = len(matrix)
    pivots = np.empty(k, np.float32)
    for start in reversed(range(0, k, _PANEL)):
        stop = min(start + _PANEL, k)
        panel, done = matrix[start:stop, :stop], matrix[stop:, :stop]
        panel -= (done[:, start:] * pivots[stop:, None]).T @ done
        upper = np.linalg.cholesky(panel[:, start:].T[::-1, ::-1].astype(np.float64))[::-1, ::-1]
        roots = upper.diagonal()
        panel[:, :start] = (np.linalg.inv(upper) / roots[:, None]).astype(np.float32) @ panel[:, :start]
        panel[:, start:], pivots[start:stop] = (upper / roots).T, roots**2
    return pivots
