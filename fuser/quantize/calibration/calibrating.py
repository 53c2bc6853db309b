"""The pass that decides each matrix's width, and with samples its codes. The passes after it write them."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from fuser.contracts.calibration import SAMPLE_ERRORS, Calibration
from fuser.contracts.outcomes import Choice, PassResult
from fuser.contracts.passes import Pass, Progress
from fuser.formats import Scheme
from fuser.quantize.calibration.matrices import Matrix, find_matrices, units_of
from fuser.quantize.calibration.readers import Reader
from fuser.quantize.calibration.sweep import Sweep
from fuser.quantize.calibration.trials import Trial, Trials
from fuser.quantize.calibration.widths import Offers, spend
from fuser.quantize.feedback import predicted_errors
from fuser.quantize.quantizing import set_aside, usual_choice
from fuser.results.report import Caution
from matchers.lazy.expr import Window

Sizes = Mapping[Scheme, float]

# For all trials, in operations. Each passes half the weights on average, at two operations a row.
_TRIAL_WORK, _MOST_TRIAL_ROWS = 4e12, 1024
# Without samples, a matrix's loss is taken to be its relative error squared, times this.
_IMPORTANCE = {"head": 16.0, "embedding": 2.0}
# The trials need only the ratios of the losses, so their matrices are rounded on a part of the samples.
_FEWER_SAMPLES = 3
_SLACK = 0.01


class Calibrate(Pass):
    def run(self, model: ir.Model) -> PassResult:
        job = self.job
        if job.bits is None and job.draw_samples is None:
            return PassResult()
        matrices = find_matrices(model, job)
        offers = Offers(job)
        sizes = {x: offers.sizes(x) if job.bits else {usual_choice(x.kind, job).scheme: 0} for x in matrices}
        sizes = {matrix: own for matrix, own in sizes.items() if own}
        if not sizes:
            return PassResult()
        notes = []
        # Lookups are rounded without samples. Those could only tell how to share a budget among several.
        gains = any(x.is_multiplied for x in sizes) or (job.bits is not None and len(sizes) > 1)
        if gains and job.draw_samples and (given := job.draw_samples()):
            try:
                return self._calibrated(model, sizes, given)
            except SAMPLE_ERRORS as error:
                notes.append(Caution(f"the weights were rounded without samples, as {error}"))
        if job.bits is None:
            return PassResult(notes=notes)
        schemes, short = self._schemes(sizes, [])
        choices = {_place(x): Choice(scheme) for matrix, scheme in schemes.items() for x in matrix.readers}
        return PassResult(notes=[*notes, *short], choices=choices)

    def _calibrated(self, model: ir.Model, sizes: Mapping[Matrix, Sizes], given: Calibration) -> PassResult:
        """A budget takes a sweep of its own for the trials. Fixed widths need them only for the report."""
        job, units, sweep = self.job, units_of(list(sizes)), Sweep(model, list(sizes), given)
        offered, schemes = dict[Matrix, Sequence[Scheme]](), dict[Matrix, Scheme]()
        for unit in units:
            shared, wanted = _shared(unit, sizes), (job.bits or 0) * _elements(unit) / 8
            offered |= dict.fromkeys(unit, tuple(shared))
            schemes |= dict.fromkeys(unit, _nearest(shared, wanted))
        rows = min(_TRIAL_WORK / len(units) / _elements(sizes), _MOST_TRIAL_ROWS) if job.bits else 0
        trials, notes = Trials(given, offered, rows, job.spool), list[str]()
        if job.bits is None:
            roundings = sweep.run(given.samples, schemes, trials, given.progress, is_final=True)
        else:
            some = given.samples[: -(-len(given.samples) // _FEWER_SAMPLES)]
            deque(sweep.run(some, schemes, trials, _part(given.progress, 0, 2), is_final=False), maxlen=0)
            schemes, notes = self._schemes(sizes, trials.finished)
            roundings = sweep.run(given.samples, schemes, None, _part(given.progress, 1, 2), is_final=True)
        choices = {matrix: Choice(scheme) for matrix, scheme in schemes.items()}
        for matrix, (weight, error, *_) in roundings:
            choices[matrix] = Choice(schemes[matrix], set_aside(weight, job.spool), error)

        losses: defaultdict[Reader, float] = defaultdict(float)
        for trial in trials.finished:
            losses.update(
                dict.fromkeys(trial.readers, trial.losses[schemes[trial.matrix]] / len(trial.readers))
            )
        total = sum(losses.values())
        by_place = {
            _place(reader): replace(choice, loss_share=losses[reader] / (total or 1))
            for matrix, choice in choices.items()
            for reader in matrix.readers
        }
        return PassResult(notes=notes, choices=by_place)

    def _schemes(
        self, sizes: Mapping[Matrix, Sizes], trials: Sequence[Trial]
    ) -> tuple[dict[Matrix, Scheme], list[str]]:
        """With a note if they take more than was asked for."""
        bits = self.job.bits
        assert bits is not None
        units, measured = units_of(list(sizes)), defaultdict(list)
        # One that changed nothing was not reached by the probes, or ends in another output. It may matter.
        for trial in (x for x in trials if any(x.losses.values())):
            measured[trial.matrix.partners].append(trial.losses)
        choices = []
        for unit in units:
            shared = _shared(unit, sizes)
            losses = measured.get(unit[0].partners) or [_guessed(x, list(shared)) for x in unit]
            choices.append({x: (size, sum(each[x] for each in losses)) for x, size in shared.items()})
        elements = _elements(sizes)
        chosen = spend(bits * elements / 8, choices)
        taken = 8 * sum(own[x][0] for own, x in zip(choices, chosen, strict=True)) / elements
        note = f"--bits {bits:g} is too few, as {self.job.profile.name} runs nothing under {taken:.2f} fast"
        schemes = {matrix: x for unit, x in zip(units, chosen, strict=True) for matrix in unit}
        return schemes, [Caution(note)] * (taken > bits + _SLACK)


def _part(progress: Progress, before: int, sweeps: int) -> Progress:
    return lambda done, total: progress(before * total + done, sweeps * total)


def _elements(matrices: Iterable[Matrix]) -> int:
    return sum(matrix.n * matrix.k for matrix in matrices)


def _nearest(sizes: Sizes, wanted: float) -> Scheme:
    return min(sizes, key=lambda scheme: abs(sizes[scheme] - wanted))


def _place(reader: Reader) -> tuple[ir.Node, int]:
    return reader.node, reader.index


def _shared(unit: Sequence[Matrix], sizes: Mapping[Matrix, Sizes]) -> Sizes:
    """The schemes that all of them are offered, with the bytes of all."""
    return {
        x: sum(sizes[each][x] for each in unit) for x in sizes[unit[0]] if all(x in sizes[y] for y in unit)
    }


def _guessed(matrix: Matrix, schemes: Sequence[Scheme]) -> dict[Scheme, float]:
    floats = matrix.load()
    errors = predicted_errors(partial(Window.of, array=floats), matrix.n, matrix.k, schemes, None)
    factor = _IMPORTANCE.get(matrix.kind, 1.0) / (float(np.vecdot(floats, floats).sum()) or 1)
    return {scheme: error * factor for scheme, error in zip(schemes, errors, strict=True)}
