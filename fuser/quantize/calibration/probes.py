"""The probes on their way through the trials: where they wait between slices, and the loss at their end."""

from collections.abc import Iterator, Sequence

import numpy as np

from fuser.contracts.calibration import Calibration
from fuser.operators.lowbit.packed import spooled
from fuser.run.slices import Values
from fuser.storage.spool import Spool
from fuser.storage.tensors import StoredTensor
from matchers.lazy.expr import Array

_MEMORY_BYTES, _SMALL_BYTES = 384 << 20, 1 << 16


class Parking:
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


def unparked(live: Values) -> Values:
    return {name: x.numpy() if isinstance(x, StoredTensor) else x for name, x in live.items()}


class Gauge:
    """How far outputs are from the float model's: the KL divergence of logits, else one less the cosine."""

    def __init__(self, given: Calibration, exact: Sequence[Values]) -> None:
        self._names, self._logits = given.outputs, given.logits
        self._exact = list(self._rows(exact))
        with np.errstate(all="ignore"):
            if given.logits:
                chances = (np.exp(x - x.max(axis=1, keepdims=True)) for x in self._exact)
                self._chances = [x / x.sum(axis=1, keepdims=True) for x in chances]

    def _rows(self, lives: Sequence[Values]) -> Iterator[Array]:
        arrays = (np.atleast_1d(live[name]) for live in lives for name in self._names)
        return (x.reshape(-1, x.shape[-1]).astype(np.float32, copy=False) for x in arrays)

    @np.errstate(all="ignore")
    def loss(self, lives: Sequence[Values]) -> float:
        """Small differences are taken first, as float32 would lose them in a sum."""
        means = []
        for place, (want, got) in enumerate(zip(self._exact, self._rows(lives), strict=True)):
            if want.shape != got.shape:
                continue
            if self._logits:
                chances = self._chances[place]
                moved = np.subtract(got, want, out=np.zeros_like(want), where=chances > 0)
                moved -= np.vecdot(chances, moved)[:, None]
                rows = np.log1p(np.vecdot(chances, np.expm1(np.minimum(moved, 80)) - moved))
            elif want.shape[1] == 1:
                rows = np.square(got - want)[:, 0] / np.square(want).mean() / 2
            else:
                units = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (want, got))
                rows = np.square(np.subtract(*units)).sum(axis=1) / 2
            means += [float(rows.mean())] if (rows := rows[np.isfinite(rows)]).size else []
        return float(np.mean(means)) if means else 0.0
