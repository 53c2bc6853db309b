"""The widths that a target runs fast, their true sizes, and how a budget is spent on them."""

from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from fuser.contracts.passes import Job
from fuser.formats import BLOCK, Scheme
from fuser.operators.checks import type_name
from fuser.quantize.calibration.matrices import Matrix
from fuser.quantize.rounding import HALF_RANGE, as_blocks, quantized
from fuser.storage.spool import Spool
from fuser.targets import Form
from fuser.weights.fitting.fitter import Fitter
from matchers.graph.refusals import Refusal
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Window
from matchers.weights.weight import Match

# Blocks, and whether they have zero points. The longest need them, and the others are about as good without.
_GRIDS = ((128, True), (64, False), (64, True), (32, False), (32, True))
SCHEMES = (*(Scheme(bits, *grid) for bits in (2, 3, 4, 5, 6) for grid in _GRIDS), Scheme.usual(8))
_ROWS = 16
# A form counts as fast if it beats a float product, or takes at most this many times the best one's time.
_SLOWEST = 2.5


class Offers:
    def __init__(self, job: Job) -> None:
        self._job, self._row_bytes = job, cache(self._fit_all)

    def sizes(self, matrix: Matrix) -> dict[Scheme, float]:
        """The bytes that it takes in each scheme that the target runs fast. Empty if it must stay float."""
        is_expert = any(reader.is_routed for reader in matrix.readers)
        row_bytes = partial(
            self._row_bytes, matrix.k, matrix.dtype, matrix.is_multiplied, matrix.is_looked_up, is_expert
        )
        # One scale that float16 cannot hold, as of a dead channel, makes all of them float32.
        room, usual = _faintest(matrix) / HALF_RANGE[0], row_bytes(False)
        return {x: row_bytes(2**x.bits > room).get(x, size) * matrix.n for x, size in usual.items()}

    def _fit_all(
        self, k: int, dtype: ir.DataType, multiplied: bool, looked_up: bool, is_expert: bool, is_faint: bool
    ) -> dict[Scheme, float]:
        """A few random rows go the way that the matrix will."""
        job, sizes, costs = self._job, {}, {}
        values = np.random.default_rng(0).standard_normal((_ROWS, k), np.float32)
        values[0] *= HALF_RANGE[0] / 16 if is_faint else 1
        rows = partial(Window.of, array=values)
        forms = [Form("matmul", 0, 0, type_name(dtype), "none", job.accuracy or "exact")] * multiplied
        forms += [Form("gather", 0, 0, type_name(dtype), "none", "exact")] * looked_up
        for scheme in SCHEMES:
            rounded = quantized(rows, _ROWS, k, scheme, half=dtype == ir.DataType.FLOAT16)
            assert rounded is not None
            match = Match(rounded[0], dtype, dtype, rounded[0].dequantized)
            fitter = Fitter(job.backend.weights, Spool(), len(forms) > 1, looked_up, set(), not is_expert)
            try:
                packings = [fitter.fit(match, form)[0] for form in forms]
            except Refusal:
                continue
            # Codes that are stored wider, or blocks that are split, are a finer scheme that is rounded worse.
            if packings[0].form.bits <= scheme.bits and not (is_expert and packings[0].planes):
                tensors = {id(tensor): tensor.nbytes for each in packings for tensor in each.tensors}
                sizes[scheme], costs[scheme] = sum(tensors.values()) / _ROWS, packings[0].cost
        limit = max(1.0, _SLOWEST * min(costs.values(), default=0))
        return {scheme: size for scheme, size in sizes.items() if costs[scheme] <= limit}


def _faintest(matrix: Matrix) -> float:
    """The least of its blocks' largest values. A block of zeros takes any scale."""
    floats = matrix.load()
    peaks = (np.abs(as_blocks(x.of(floats), BLOCK)).max(axis=0) for x in slabs(matrix.n, matrix.k))
    return min(float(x.min(initial=np.inf, where=x > 0)) for x in peaks)


def spend(budget: float, choices: Sequence[Mapping[Scheme, tuple[float, float]]]) -> list[Scheme]:
    """One of each group's schemes, given with their sizes and losses. The smallest, if the budget is short.

    From the smallest, it takes the step that saves the most loss for its bytes, as long as one fits.
    """
    table = np.full((len(choices), max(map(len, choices), default=1), 2), np.inf)
    for row, own in zip(table, choices, strict=True):
        row[: len(own)] = list(own.values())
    sizes, losses, rows = table[..., 0], table[..., 1], np.arange(len(choices))
    chosen = np.lexsort((losses, sizes))[:, 0]
    while True:
        extra, saved = sizes - sizes[rows, chosen, None], losses[rows, chosen, None] - losses
        fits = (saved > 0) & (extra <= max(budget - sizes[rows, chosen].sum(), 0))
        if not fits.any():
            return [list(own)[place] for own, place in zip(choices, chosen, strict=True)]
        worth = np.divide(saved, np.maximum(extra, 1e-9), out=np.zeros_like(saved), where=fits)
        group, place = np.unravel_index(worth.argmax(), worth.shape)
        chosen[group] = place
