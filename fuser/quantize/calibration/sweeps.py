"""The two ways through a model, a slice at a time: one measures what each matrix costs, one rounds."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from fuser.contracts.passes import Job
from fuser.formats import Scheme
from fuser.quantize.calibration.matrices import Matrix
from fuser.quantize.calibration.probes import Gauge, Parking, unparked
from fuser.quantize.calibration.readers import Copy, Reader
from fuser.quantize.feedback import calibrated, predicted_errors
from fuser.quantize.moments import Moments
from fuser.quantize.quantizing import stacked
from fuser.quantize.rounding import quantized
from fuser.run.engine import EngineError
from fuser.run.slices import Slice, Values, sliced
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array, Window
from matchers.weights.weight import Weight

T = TypeVar("T")
Rounding = tuple[Weight, float]
Step = Callable[[Values, Values], Values]

# How much the plain error of a tied head counts, since its rows are embeddings too.
_PLAIN_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Trial:
    """The loss of a model in which only these readers have rounded matrices."""

    readers: Sequence[Reader]
    matrix: Matrix
    """One of theirs. They all have its partners."""
    losses: Mapping[Scheme, float]
    """Measured in one scheme, and scaled to the others by the error that each leaves in the products."""


class Sweeps:
    """For a job with samples. Raises EngineError where the float model does not run on them."""

    def __init__(self, model: ir.Model, matrices: Sequence[Matrix], job: Job) -> None:
        assert job.calibration is not None
        copy, given = Copy(model), job.calibration
        self._given, self._job, self._done = given, job, 0
        self._matrix = {reader: matrix for matrix in matrices for reader in matrix.readers}
        self._fed = {
            reader: ir.val(copy.editor.fresh("matrix"), matrix.dtype, ir.Shape(reader.shape))
            for reader, matrix in self._matrix.items()
        }
        copy.model.graph.inputs.extend(self._fed.values())
        self._taps = {reader: reader.wire(copy, fed) for reader, fed in self._fed.items()}
        stops = {fed: self._taps[reader] for reader, fed in self._fed.items()}
        readers = {fed: reader for reader, fed in self._fed.items()}
        slices = sliced(copy.model, [*given.samples, *given.probes], given.outputs, stops)
        self._slices = [(each, [readers[x] for x in each.weights]) for each in slices]
        self._total = (
            2 * sum(x.n * x.k for _, own in self._slices for x in {*map(self._matrix.get, own)} if x) or 1
        )
        # Those in a loop, or in a branch that only some samples take, show nothing.
        self._watched = {
            reader
            for _, own in self._slices
            for reader in own
            if reader.source is not None and all(x.graph is copy.model.graph for x in self._taps[reader])
        }

    def measure(
        self, tried: Mapping[Matrix, Scheme], offered: Mapping[Matrix, Sequence[Scheme]], rows: float
    ) -> list[Trial]:
        """Each trial runs the probes from its own slice to the end, beside the float model.

        They are as many as give the first product these `rows`, and at least one.
        """
        lives = list(self._given.samples[: -(-len(self._given.samples) // 2)])
        base, trials, found = list(self._given.probes), dict[Trial, list[Values]](), []
        for each, readers, floats, run in self._walk(base):
            if rows < math.inf and (first := next((x for x in readers if x in self._watched), None)):
                own = np.cumsum([math.prod(x[self._taps[first][0].name or ""].shape[:-1]) for x in base])
                del base[max(int((own <= rows).sum()), 1) :]
                rows = math.inf
            exact = self._feed(readers, floats)
            after = [run(live, exact) for live in base]
            gauge = Gauge(self._given, after) if each is self._slices[-1][0] else None
            parking, running = Parking(self._job.spool, after), dict.fromkeys(trials, exact).items()
            for trial, changed in chain(running, self._trials(readers, floats, lives, tried, offered)):
                results = [
                    run(unparked(x), {**exact, **changed}) for x in trials.pop(trial, base)[: len(base)]
                ]
                if gauge is None:
                    trials[trial] = list(map(parking.park, results))
                    continue
                loss = gauge.loss(results)
                found.append(replace(trial, losses={x: loss * ratio for x, ratio in trial.losses.items()}))
            base[:] = after
            if gauge is None:
                _move_on(lives, run, exact)
        return found

    def _trials(
        self,
        readers: Sequence[Reader],
        floats: Mapping[Matrix, Array],
        lives: Sequence[Values],
        tried: Mapping[Matrix, Scheme],
        offered: Mapping[Matrix, Sequence[Scheme]],
    ) -> Iterator[tuple[Trial, Values]]:
        """Those that begin in this slice, with a loss of 1, and what each is fed."""
        weights: dict[Reader, Weight] = {}
        errors: defaultdict[Reader, Array] = defaultdict(lambda: np.zeros(1))
        for group in _grouped(readers, lambda x: x.source if x in self._watched else x):
            parts: defaultdict[Reader, list[Rounding]] = defaultdict(list)
            for number, moments in enumerate(self._moments(group[:1], lives, lives)):
                for reader in group:
                    matrix = self._matrix[reader]
                    arguments, share = _part(matrix, floats[matrix], number), _plain_share(matrix)
                    parts[reader].append(_round(matrix, arguments, tried[matrix], moments))
                    errors[reader] = errors[reader] + predicted_errors(
                        *arguments, offered[matrix], moments, plain_share=share
                    )
            weights |= {reader: stacked(own)[0] for reader, own in parts.items()}
        for group in _grouped(readers, lambda x: self._matrix[x].partners):
            matrix = self._matrix[group[0]]
            total = dict(
                zip(offered[matrix], np.sum([errors[x] for x in group], axis=0).tolist(), strict=True)
            )
            losses = {scheme: error / (total[tried[matrix]] or 1) for scheme, error in total.items()}
            feed: dict[str, Array] = {}
            for reader in group:
                own = self._matrix[reader]
                feed |= self._feed([reader], {own: _dequantized(weights.pop(reader), floats[own])})
            yield Trial(group, matrix, losses), feed

    def round(self, schemes: Mapping[Matrix, Scheme]) -> Iterator[tuple[Matrix, Rounding]]:
        """Each matrix that a sample reaches.

        A matrix is rounded for the inputs that the rounded ones before it give, and towards the results of
        the float model. One that is read in several slices waits for the last.
        """
        lives, exact_lives = list(self._given.samples), list(self._given.samples)
        unseen = {matrix: self._watched.intersection(matrix.readers) for matrix in schemes}
        lookups = {matrix for matrix, readers in unseen.items() if not readers}
        earlier: dict[Matrix, list[Moments | None]] = {}
        for each, readers, floats, run in self._walk(lives):
            rounded = dict(floats)

            def sources(matrix: Matrix) -> Hashable:
                own = [x for x in matrix.readers if x in self._watched]
                return own[0].source if len(own) == 1 else matrix

            for group in _grouped(floats, sources):
                own = [x for x in readers if x in unseen[group[0]]]
                if not own and group[0] not in lookups:
                    continue
                unseen[group[0]].difference_update(own)
                own = list({x.source: x for x in own}.values()) or group[0].readers[:1]
                statistics = self._moments(own, lives, exact_lives, earlier.pop(group[0], None))
                if unseen[group[0]]:
                    earlier[group[0]] = list(statistics)
                    continue
                lookups.discard(group[0])
                parts: defaultdict[Matrix, list[Rounding]] = defaultdict(list)
                for number, moments in enumerate(statistics):
                    for matrix in group:
                        arguments = _part(matrix, floats[matrix], number)
                        parts[matrix].append(_round(matrix, arguments, schemes[matrix], moments))
                moments = None
                for matrix in group:
                    weight, error = stacked(parts.pop(matrix))
                    if each is not self._slices[-1][0]:
                        rounded[matrix] = _dequantized(weight, floats[matrix])
                    yield matrix, (weight, error)
            if each is not self._slices[-1][0]:
                _move_on(exact_lives, run, self._feed(readers, floats))
                _move_on(lives, run, self._feed(readers, rounded))

    def _walk(
        self, lives: Sequence[Values]
    ) -> Iterator[tuple[Slice, Sequence[Reader], dict[Matrix, Array], Step]]:
        for each, readers in self._slices:
            floats = {x: x.load() for x in dict.fromkeys(map(self._matrix.__getitem__, readers))}
            yield each, readers, floats, each.load(lives[0])
            self._done += sum(x.n * x.k for x in floats)
            self._job.advance("calibrating", self._done, self._total)
            floats.clear()

    def _feed(self, readers: Iterable[Reader], values: Mapping[Matrix, Array]) -> Values:
        pairs = ((reader, self._matrix[reader]) for reader in readers)
        return {
            self._fed[reader].name or "": np.ascontiguousarray(
                reader.arranged(values[matrix].astype(matrix.dtype.numpy(), copy=False))
            )
            for reader, matrix in pairs
        }

    def _moments(
        self,
        readers: Sequence[Reader],
        lives: Sequence[Values],
        exact_lives: Sequence[Values],
        earlier: Sequence[Moments | None] | None = None,
    ) -> Iterator[Moments | None]:
        """Of all that these readers of one matrix multiply, for each matrix of its stack."""
        matrix = self._matrix[readers[0]]
        if readers[0] not in self._watched:
            yield from [None] * matrix.count
            return

        def rows(reader: Reader, values: Sequence[Values]) -> Iterator[Iterator[Array]]:
            return reader.rows([[live[x.name or ""] for x in self._taps[reader]] for live in values])

        own = [rows(x, lives) for x in readers]
        exact = [None if x.is_routed or lives is exact_lives else rows(x, exact_lives) for x in readers]
        for number in range(matrix.count):
            moments = (earlier and earlier[number]) or Moments(matrix.k)
            for ours, theirs in zip(own, exact, strict=True):
                others = None if theirs is None else next(theirs)
                for x in next(ours):
                    other = None if others is None else next(others)
                    moments.add(x, other if other is not None and other.shape == x.shape else None)
            yield moments


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> Iterable[list[T]]:
    groups: defaultdict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()


def _move_on(lives: list[Values], run: Step, weights: Values) -> None:
    for place, live in enumerate(lives):
        lives[place] = run(live, weights)


def _part(matrix: Matrix, floats: Array, number: int) -> tuple[Callable[[Window], Array], int, int]:
    """The rows and the shape of one matrix of a stack."""
    n = matrix.n // matrix.count
    return partial(Window.of, array=floats[number * n : number * n + n]), n, matrix.k


def _plain_share(matrix: Matrix) -> float:
    return _PLAIN_SHARE * matrix.is_looked_up


def _round(
    matrix: Matrix, part: tuple[Callable[[Window], Array], int, int], scheme: Scheme, moments: Moments | None
) -> Rounding:
    half = matrix.dtype == ir.DataType.FLOAT16
    if moments is None:
        found = quantized(*part, scheme, half=half)
    else:
        found = calibrated(*part, scheme, moments, half=half, plain_share=_plain_share(matrix))
    if found is None:
        raise EngineError("a matrix holds NaN or Inf")
    return found


def _dequantized(weight: Weight, like: Array) -> Array:
    """In the same order in memory, so that feeding it copies nothing."""
    values = np.empty_like(like)
    for window in slabs(weight.n, weight.k):
        window.of(values)[...] = weight.dequantized(window)
    return values
