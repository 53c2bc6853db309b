"""Two models, the inputs that the original can run, and what each gives for them in each mode."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import repeat

from fuser.errors import FuserError
from fuser.results.runs import Comparison, Tolerance, worst
from fuser.run.engine import Arrays, EngineError
from fuser.run.inputs.feeds import Feed, Feeder, Variation, primed
from fuser.run.inputs.given import ADVICE
from fuser.run.isolation import Crash, LimitError
from fuser.run.measured import MeasuredModel
from fuser.run.verify.cases import ROUND_SIZES, make_cases, one_row_at_a_time, smaller
from fuser.run.verify.comparing import all_pass, coarsest_accuracy, compare
from fuser.run.verify.convention import CallingConvention
from fuser.run.verify.modes import Run, RunMode, load, references
from fuser.run.verify.taps import Taps
from fuser.run.verify.unspecified import FILLERS, changed, excused, underspecified_nodes


class ModelPair:
    """Each session ends before the next begins, so only one model is in memory at a time."""

    def __init__(self, original: MeasuredModel, result: MeasuredModel, feeder: Feeder) -> None:
        self.original, self.result, self.feeder = original, result, feeder
        self.feeds: list[Feed] = []
        self.notes: list[str] = []
        self._outputs: dict[tuple[MeasuredModel, RunMode], list[Arrays]] = {}
        self.convention = CallingConvention(original, result, feeder.interface)
        cases = []
        for feed in make_cases(feeder, past_on_left=self.convention.past_on_left):
            rows = one_row_at_a_time(feed, feeder) if self.convention.refuses(feed) else []
            if rows:
                self.note("GroupQueryAttention takes several tokens after a past only in a batch of one")
            cases += rows or [feed]
        self._reference = self._find_reference(self.convention.with_buffers(cases))

    def reference(self, *, exact: bool) -> RunMode:
        return replace(self._reference, exact=True) if exact else self._reference

    def outputs(self, measured: MeasuredModel, mode: RunMode) -> list[Arrays]:
        if not mode.optimize and coarsest_accuracy(measured.model) == "exact":
            mode = replace(mode, exact=self._reference.exact)  # it would be the same run
        if (measured, mode) not in self._outputs:
            try:
                with load(measured, mode, self.feeder.limits) as run:
                    self._outputs[measured, mode] = [self._run(measured, run, feed) for feed in self.feeds]
            except LimitError as error:
                label = "the result" if measured is self.result else "the original"
                raise LimitError(f"{label} cannot be checked: {error}") from error
        return self._outputs[measured, mode]

    def compare(
        self, expected: list[Arrays], actual: list[Arrays], limit: Tolerance
    ) -> tuple[Comparison, ...]:
        """Each output in its worst run."""
        scores = self.feeder.interface.scores
        # A trained network is chaotic at padded positions. They are judged in the run without rounding.
        is_rounded = limit.spare_rows and limit.accuracy != "exact"

        def in_run(name: str, feed: Feed, want: Arrays, got: Arrays) -> Comparison:
            found = compare(name, want[name], got.get(name), limit, is_logits=name in scores)
            is_excused = is_rounded and feed.variation.padding is not None and found.largest_error is not None
            return Comparison(name, 0.0, 0.0) if is_excused else found

        def worst_runs(results: Iterable[Arrays]) -> tuple[Comparison, ...]:
            runs = list(zip(self.feeds, expected, results, strict=True))
            return tuple(worst([in_run(name, *run) for run in runs]) for name in expected[0])

        if all_pass(found := worst_runs(actual)) or not any(self._unspecified):
            return found
        self.note("what the original's GroupQueryAttention leaves unspecified is not compared")
        return worst_runs(map(excused, expected, actual, self._unspecified, repeat(self.feeder.interface)))

    def unspecified(self, feeds: Sequence[Feed], taps: Taps | None = None) -> list[Arrays]:
        """For each feed, the places in the original's outputs that may hold anything."""
        runs: list[list[Arrays]] = []
        try:
            for filler in FILLERS if underspecified_nodes(self.original.model) else ():
                mode = replace(self._reference, filler=filler)
                with load(self.original, mode, self.feeder.limits, taps) as run:
                    runs.append([self._run(self.original, run, feed) for feed in feeds])
        except (EngineError, Crash):
            runs = []
        return list(map(changed, *runs)) if runs else [{} for _ in feeds]

    @cached_property
    def _unspecified(self) -> list[Arrays]:
        return self.unspecified(self.feeds)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _run(self, measured: MeasuredModel, run: Run, feed: Feed) -> Arrays:
        is_result = measured is self.result
        try:
            outputs = self.convention.run_result(run, feed) if is_result else run(feed.arrays)
        except (EngineError, Crash) as error:
            raise type(error)(f"on the inputs {feed.describe()}, {error}") from error
        return self.convention.comparable(outputs, feed, cut=not is_result)

    def _find_reference(self, cases: list[Feed]) -> RunMode:
        refusals: list[FuserError] = []
        loaded = False
        for mode, note in references(self.original):
            if mode.form == "unfused" and loaded:
                break  # the inputs are at fault, and other operators would only be more lenient with them
            try:
                with load(self.original, mode, self.feeder.limits) as run:
                    loaded = True
                    self._outputs[self.original, mode] = self._run_what_runs(run, cases)
            except (Crash, LimitError) as error:
                raise FuserError(f"{self.original.label} cannot serve as the reference: {error}") from error
            except FuserError as error:
                refusals.append(error)
                continue
            self.notes[:0] = [note] if note else []
            return mode
        cause = next((error for error in refusals if loaded and ADVICE in str(error)), refusals[0])
        raise FuserError(f"{self.original.label} cannot serve as the reference: {cause}") from cause

    def _run_what_runs(self, run: Run, cases: list[Feed]) -> list[Arrays]:
        """Inputs that the original refuses are no fault of the result, so they are left out."""
        pending, outputs, refused = deque(cases), [], []
        last_resort = not self.feeder.given.shapes
        while pending:
            feed = pending.popleft()
            try:
                feed = primed(feed, run, self.feeder)
                outputs.append(self.convention.comparable(run(feed.arrays), feed, cut=True))
                self.feeds.append(feed)
            except (Crash, LimitError) as error:
                raise type(error)(f"on the inputs {feed.describe()}, {error}") from error
            except EngineError as error:
                refused.append((feed.describe(), error))
                pending.extend(smaller(feed, self.feeder))
            if last_resort and not pending and not outputs:
                rounded = [self.feeder.feed(x, Variation(seed)) for seed, x in enumerate(ROUND_SIZES)]
                pending, last_resort = deque(self.convention.with_buffers(rounded)), False
        if not outputs:
            raise EngineError(f"on the inputs {refused[0][0]} {ADVICE}, {refused[0][1]}")
        if refused:
            more = f" and {len(refused) - 1} more" * (len(refused) > 1)
            self.note(f"left out the inputs {refused[0][0]}{more}, as for the original {refused[0][1]}")
        return outputs
