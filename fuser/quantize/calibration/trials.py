"""Measures what each matrix costs: the loss on a few probes, in a model in which it alone is rounded."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fuser.contracts.calibration import Calibration
from fuser.formats import Scheme
from fuser.operators.lowbit.packed import spooled
from fuser.quantize.calibration.matrices import Matrix
from fuser.quantize.calibration.readers import Reader
from fuser.run.slices import Step, Values, move_on, side_by_side
from fuser.storage.spool import Spool
from fuser.storage.tensors import StoredTensor
from matchers.lazy.expr import Array

_MEMORY_BYTES, _SMALL_BYTES = 384 << 20, 1 << 16
_MOST_WORDS = 2048


@dataclass(frozen=True, eq=False)
class Trial:
    """Of the readers in one slice whose matrices are partners."""

    readers: Sequence[Reader]
    matrix: Matrix
    """One of theirs."""
    losses: Mapping[Scheme, float]
    """Measured in one scheme, and scaled to the others by the error that each leaves in the products."""


class Trials:
    """Each runs the probes from its own slice to the end, beside the float model."""

    def __init__(
        self, given: Calibration, offered: Mapping[Matrix, Sequence[Scheme]], rows: float, spool: Spool
    ) -> None:
        self.offered, self.finished = offered, list[Trial]()
        self._given, self._rows, self._spool = given, rows, spool
        self._exact, self._running = list(given.probes), dict[Trial, list[Values]]()

    def limit(self, name: str) -> None:
        """The first call keeps as many probes as have the wanted rows in this value, and at least one."""
        if self._rows < np.inf:
            fitting = np.cumsum([math.prod(live[name].shape[:-1]) for live in self._exact]) <= self._rows
            del self._exact[max(int(fitting.sum()), 1) :]
            self._rows = np.inf

    def advance(self, run: Step, weights: Values, begun: Mapping[Trial, Values], *, is_last: bool) -> None:
        """Through one slice. Those that begin here have a loss of 1 so far, and weights of their own."""
        running, exact = self._running, self._exact
        running |= {trial: list(exact) for trial in begun}
        move_on(exact, run, weights)

        def results(trial: Trial) -> list[Values]:
            own = {**weights, **begun.get(trial, {})}
            return [run(_unparked(live), own) for live in running[trial][: len(exact)]]

        if is_last:
            gauge = _Gauge(self._given, exact)
            losses = side_by_side(lambda trial: gauge.loss(results(trial)), running)
            for trial, loss in zip(running, losses, strict=True):
                self.finished.append(replace(trial, losses={x: loss * y for x, y in trial.losses.items()}))
            running.clear()
        else:
            parking = _Parking(self._spool, exact)
            side_by_side(lambda x: running.update({x: list(map(parking.park, results(x)))}), list(running))


class _Parking:
    """For the live values of all trials after one slice. What memory cannot hold waits on disk."""

    def __init__(self, spool: Spool, shared: Sequence[Values]) -> None:
        """The `shared` values take no further memory."""
        self._spool, self._room = spool.another(), _MEMORY_BYTES
        self._shared = {id(value) for live in shared for value in live.values()}

    def park(self, live: Values) -> Values:
        parked = dict(live)
        for name, value in live.items():
            is_large = (
                isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.nbytes > _SMALL_BYTES
            )
            if is_large and id(value) not in self._shared:
                self._room -= value.nbytes
                parked[name] = value if self._room > 0 else spooled(self._spool, value)
        return parked


def _unparked(live: Values) -> Values:
    return {name: x.numpy() if isinstance(x, StoredTensor) else x for name, x in live.items()}


@np.errstate(all="ignore")
def _likeliest(logits: Array) -> tuple[Array, Array]:
    """The words that hold nearly all of each row's probability, and their shares of that."""
    count = min(_MOST_WORDS, logits.shape[1])
    words = np.sort(np.argpartition(logits, -count)[:, -count:])
    chances = np.exp(np.take_along_axis(logits, words, 1) - logits.max(axis=1, keepdims=True))
    return words, chances / chances.sum(axis=1, keepdims=True)


class _Gauge:
    """How far outputs are from the float model's: the KL divergence of logits, else one less the cosine."""

    def __init__(self, given: Calibration, exact: Sequence[Values]) -> None:
        self._names, self._logits = given.outputs, given.logits
        self._exact = list(self._rows(exact))
        self._likeliest = [_likeliest(x) for x in self._exact if given.logits]

    def _rows(self, lives: Sequence[Values]) -> Iterator[Array]:
        """Labels, texts and sequences have none."""
        for x in (live[name] for live in lives for name in self._names):
            has_rows = isinstance(x, np.ndarray) and x.size and x.dtype.kind in "fV"  # V is bfloat16
            x = np.atleast_2d(x) if has_rows else np.empty((0, 1))
            yield x.reshape(-1, x.shape[-1]).astype(np.float32, copy=False)

    @np.errstate(all="ignore")
    def loss(self, lives: Sequence[Values]) -> float:
        """Small differences are taken first, as float32 would lose them in a sum."""
        means = []
        for place, (want, got) in enumerate(zip(self._exact, self._rows(lives), strict=True)):
            if want.shape != got.shape or not want.size:
                continue
            if self._logits:
                words, chances = self._likeliest[place]
                moved = np.take_along_axis(got, words, 1) - np.take_along_axis(want, words, 1)
                moved[~(chances > 0)] = 0
                moved -= np.vecdot(chances, moved)[:, None]
                rows = np.log1p(np.vecdot(chances, np.expm1(np.minimum(moved, 80)) - moved))
            elif want.shape[1] == 1:
                rows = np.square(got - want)[:, 0] / np.square(want).mean() / 2
            else:
                units = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (want, got))
                rows = np.square(np.subtract(*units)).sum(axis=1) / 2
            means += [float(rows.mean())] if (rows := rows[np.isfinite(rows)]).size else []
        return max(float(np.mean(means)), 0.0) if means else 0.0
