"""Runs samples through the float model a slice at a time, and rounds each matrix for its inputs.

Where it can, it runs them through the matrices that are rounded so far too, and rounds for those inputs.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fuser.contracts.calibration import Calibration
from fuser.errors import FuserError
from fuser.formats import Scheme
from fuser.quantize.calibration.matrices import Matrix, grouped
from fuser.quantize.calibration.readers import Copy, Reader
from fuser.quantize.calibration.trials import Trial, Trials
from fuser.quantize.feedback import calibrated, predicted_errors
from fuser.quantize.moments import Moments
from fuser.quantize.quantizing import stacked
from fuser.run.slices import Values, move_on, sliced
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array, Window
from matchers.weights.weight import Weight

# How much the plain error of a tied head counts, since its rows are embeddings too.
_PLAIN_SHARE = 0.1
# Moments take K x K floats. Above this K, they may be at most so many times as large as their matrix.
_ANY_K, _MOST_K_A_ROW = 8192, 16
# Following the rounded model adds a third to the time. A larger one would then take over half an hour.
_MOST_FOLLOWED_WEIGHTS = 1e9


class Rounding(NamedTuple):
    weight: Weight
    error: float
    """The norm of the difference, over the matrix's own."""
    predicted: Array
    """The squared error that each of the schemes on offer would leave in the product."""
    aim: Array
    """What was rounded: the matrix, corrected for the errors before it."""


class Sweep:
    """Raises FuserError where the float model does not run on the samples."""

    def __init__(self, model: ir.Model, matrices: Sequence[Matrix], given: Calibration) -> None:
        copy = Copy(model)
        self._matrix = {reader: matrix for matrix in matrices for reader in matrix.readers}
        self._fed = {
            reader: ir.val(copy.editor.fresh("matrix"), matrix.dtype, ir.Shape(reader.shape))
            for reader, matrix in self._matrix.items()
        }
        copy.model.graph.inputs.extend(self._fed.values())
        self._taps = {reader: reader.wire(copy, fed) for reader, fed in self._fed.items()}
        readers = {fed: reader for reader, fed in self._fed.items()}
        stops = {fed: self._taps[reader] for fed, reader in readers.items()}
        slices = sliced(copy.model, [*given.samples, *given.probes], given.outputs, stops)
        self._slices = [(each, [readers[x] for x in each.weights]) for each in slices]
        # A lookup shows no inputs. Nor does a product in a loop, or in a branch that only some samples take.
        self._watched = {
            reader
            for _, own in self._slices
            for reader in own
            if reader.source is not None and all(x.graph is copy.model.graph for x in self._taps[reader])
            if (matrix := self._matrix[reader]).k <= max(_ANY_K, _MOST_K_A_ROW * matrix.n // matrix.count)
        }
        # After a router, the two models' rows are not each other's.
        is_routed = any(reader.is_routed for reader in self._matrix)
        self._can_follow = not is_routed and sum(x.n * x.k for x in matrices) <= _MOST_FOLLOWED_WEIGHTS

    def run(
        self,
        samples: Sequence[Values],
        schemes: Mapping[Matrix, Scheme],
        trials: Trials | None,
        progress: Callable[[int, int], None],
        *,
        is_final: bool,
    ) -> Iterator[tuple[Matrix, Rounding]]:
        """Gives each matrix that the samples reach, once all its readers have shown their inputs.

        Only a final sweep follows the rounded model. The codes of any other serve the trials alone.
        """
        lives, last = list(samples), self._slices[-1][0]
        followed = list(samples) if is_final and self._can_follow else []
        unseen = {matrix: self._watched.intersection(matrix.readers) for matrix in schemes}
        earlier: dict[Matrix, list[Moments]] = {}
        work = [sum(self._matrix[x].n * self._matrix[x].k for x in own) for _, own in self._slices]
        for done, (each, readers) in enumerate(self._slices, 1):
            floats = {x: x.load() for x in dict.fromkeys(map(self._matrix.__getitem__, readers))}
            roundings, settled = dict[Matrix, Rounding](), list[Matrix]()
            for group in grouped(floats, self._inputs):
                own = [x for x in group[0].readers if x in self._watched and x in readers]
                waits = bool(unseen.get(group[0], set()).difference(own))
                moments: Iterable[Moments] = self._moments(
                    own, lives, followed, group[0], earlier.pop(group[0], None)
                )
                if waits:
                    unseen[group[0]].difference_update(own)
                    moments = earlier[group[0]] = list(moments)
                if trials or (group[0] in unseen and not waits):
                    offered = trials.offered if trials else {}
                    roundings |= _rounded({x: floats[x] for x in group}, moments, schemes, offered)
                settled += [] if waits else [x for x in group if unseen.pop(x, None) is not None]
            yield from ((x, roundings[x]) for x in settled)
            run, exact = each.load(lives[0], len(lives)), self._feed(readers, floats)
            if trials:
                if first := next((x for x in readers if x in self._watched), None):
                    trials.limit(self._taps[first][0].name or "")
                begun = dict(self._trials(readers, floats, roundings, schemes, trials))
                trials.advance(run, exact, begun, is_last=each is last)
            if each is not last:
                move_on(lives, run, exact)
                if followed:
                    floats |= {x: _dequantized(roundings[x].weight, floats[x]) for x in settled}
                    move_on(followed, run, self._feed(readers, floats))
            del run, exact, floats, roundings
            progress(sum(work[:done]), sum(work) or 1)

    def _inputs(self, matrix: Matrix) -> Hashable:
        """Equal for matrices that multiply the same rows and no others, and so share their moments."""
        own = [x for x in matrix.readers if x in self._watched]
        return own[0].source if len(own) == 1 and not matrix.is_looked_up else matrix

    def _moments(
        self,
        readers: Sequence[Reader],
        lives: Sequence[Values],
        followed: Sequence[Values],
        matrix: Matrix,
        earlier: list[Moments] | None,
    ) -> Iterator[Moments]:
        """Of all that these readers multiply, for one matrix of a stack after another."""
        readers = list({x.source: x for x in readers}.values())
        exact, drifted = self._rows(readers, lives), self._rows(readers, followed)
        for number in range(matrix.count):
            moments = earlier[number] if earlier else Moments(matrix.k)
            for rows, own in zip_longest(next(exact), next(drifted) if followed else ()):
                if own is not None and own.shape == rows.shape:
                    moments.add(own, rows)
                else:
                    moments.add(rows)
            yield moments

    def _rows(self, readers: Sequence[Reader], lives: Sequence[Values]) -> Iterator[Iterator[Array]]:
        """For one matrix of a stack after another, what each reader multiplies it by in each sample."""
        stacks = [x.rows([[live[y.name or ""] for y in self._taps[x]] for live in lives]) for x in readers]
        while True:
            yield (rows for stack in stacks for rows in next(stack))

    def _trials(
        self,
        readers: Sequence[Reader],
        floats: Mapping[Matrix, Array],
        roundings: Mapping[Matrix, Rounding],
        schemes: Mapping[Matrix, Scheme],
        trials: Trials,
    ) -> Iterator[tuple[Trial, Values]]:
        """One for each group of partners in a slice, with the rounded matrices that it is fed."""
        for group in grouped(readers, lambda x: self._matrix[x].partners):
            matrices = list(dict.fromkeys(map(self._matrix.__getitem__, group)))
            errors = np.sum([roundings[x].predicted for x in matrices], axis=0).tolist()
            by_scheme = dict(zip(trials.offered[matrices[0]], errors, strict=True))
            tried = by_scheme[schemes[matrices[0]]] or 1
            trial = Trial(group, matrices[0], {scheme: x / tried for scheme, x in by_scheme.items()})
            yield trial, self._feed(group, {x: _tried(roundings[x], floats[x]) for x in matrices})

    def _feed(self, readers: Iterable[Reader], values: Mapping[Matrix, Array]) -> Values:
        feed = {}
        for reader in readers:
            matrix = self._matrix[reader]
            typed = values[matrix].astype(matrix.dtype.numpy(), copy=False)
            feed[self._fed[reader].name or ""] = np.ascontiguousarray(reader.arranged(typed))
        return feed


def _rounded(
    floats: Mapping[Matrix, Array],
    statistics: Iterable[Moments],
    schemes: Mapping[Matrix, Scheme],
    offered: Mapping[Matrix, Sequence[Scheme]],
) -> dict[Matrix, Rounding]:
    """Matrices that share their moments. Those of a stack are made and dropped one at a time."""
    parts: defaultdict[Matrix, list[tuple[Weight, float]]] = defaultdict(list)
    predicted = {matrix: np.zeros(len(offered.get(matrix, ()))) for matrix in floats}
    aims: dict[Matrix, Array] = {}
    for number, moments in enumerate(statistics):
        for matrix, values in floats.items():
            n, half = matrix.n // matrix.count, matrix.dtype == ir.DataType.FLOAT16
            rows, share = slice(number * n, number * n + n), _PLAIN_SHARE * matrix.is_looked_up
            if moments.has_drift:
                if matrix not in aims:
                    aims[matrix] = values.copy(order="K")
                moments.correct(aims[matrix][rows], share)
            own = partial(Window.of, array=aims.get(matrix, values)[rows]), n, matrix.k
            if (part := calibrated(*own, schemes[matrix], moments, half=half, plain_share=share)) is None:
                raise FuserError("a matrix holds NaN or Inf")
            parts[matrix].append(part)
            if len(others := offered.get(matrix, ())) > 1:
                predicted[matrix] += predicted_errors(*own, others, moments, share)
            else:
                predicted[matrix] += 1
    found = {}
    for matrix, each in parts.items():
        weight, error = stacked(each)
        if matrix in aims:  # That error is from the aim, and not from the float values.
            error = _error(weight, floats[matrix])
        found[matrix] = Rounding(weight, error, predicted[matrix], aims.get(matrix, floats[matrix]))
    return found


def _error(weight: Weight, values: Array) -> float:
    squares = (
        np.square(weight.dequantized(x) - x.of(values), dtype=np.float64) for x in slabs(*values.shape)
    )
    total = np.einsum("ij,ij->", values, values, dtype=np.float64)
    return math.sqrt(sum(x.sum() for x in squares) / (total or 1))


def _tried(rounding: Rounding, floats: Array) -> Array:
    """With its own error alone. A correction would be one more, as a trial's earlier matrices are exact."""
    values = _dequantized(rounding.weight, floats)
    if rounding.aim is not floats:
        values -= rounding.aim
        values += floats
    return values


def _dequantized(weight: Weight, like: Array) -> Array:
    """In the same order in memory, so that feeding it copies nothing."""
    values = np.empty_like(like)
    for window in slabs(weight.n, weight.k):
        window.of(values)[...] = weight.dequantized(window)
    return values
