"""An original and a result, the inputs that the original can run, and what each gives in each mode."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from typing import Generic, Protocol, TypeVar

import onnx_ir as ir

from fuser.errors import FuserError
from fuser.results.runs import Comparison, Tolerance, worst
from fuser.run.engine import Arrays, EngineError
from fuser.run.inputs.feeds import Feed, Feeder, Variation, primed
from fuser.run.inputs.given import ADVICE
from fuser.run.isolation import Crash, LimitError
from fuser.run.measured import MeasuredModel
from fuser.run.verify.cases import ROUND_SIZES, make_cases, one_row_at_a_time, smaller
from fuser.run.verify.comparing import all_pass, coarsest_accuracy, coarsest_type, compare
from fuser.run.verify.convention import CallingConvention
from fuser.run.verify.modes import Run, RunMode, load, references
from fuser.run.verify.taps import Taps
from fuser.run.verify.unspecified import FILLERS, changed, excused, underspecified_nodes

UNROUNDED = "the reference is the original with float activations, as --accuracy replaced its own rounding"
_UNSPECIFIED = "what the original's GroupQueryAttention leaves unspecified is not compared"


class Case(Protocol):
    @property
    def variation(self) -> Variation: ...

    def describe(self) -> str: ...


Side = TypeVar("Side")
Given = TypeVar("Given", bound=Case)


class Compared(ABC, Generic[Side, Given]):
    """Each session ends before the next begins, so only one model is in memory at a time."""

    def __init__(
        self, original: Side, result: Side, scores: set[str], dtype: ir.DataType, accuracy: str
    ) -> None:
        """`scores` are the outputs that are logits. The type and the accuracy are the coarsest of either."""
        self.original, self.result, self.scores = original, result, scores
        self.dtype, self.accuracy = dtype, accuracy
        self.feeds: list[Given] = []
        self.notes: list[str] = []
        self._reference = RunMode()
        self._outputs: dict[tuple[Side, RunMode], list[Arrays]] = {}

    @abstractmethod
    def _run_all(self, side: Side, mode: RunMode) -> list[Arrays]:
        """For each feed, what the two must agree on."""

    @abstractmethod
    def _rounds(self, side: Side) -> bool:
        """Whether it rounds its activations."""

    def reference(self, *, exact: bool) -> RunMode:
        return replace(self._reference, exact=True) if exact else self._reference

    def outputs(self, side: Side, mode: RunMode) -> list[Arrays]:
        if not mode.optimize and not self._rounds(side):
            mode = replace(mode, exact=self._reference.exact)  # it would be the same run
        if (side, mode) not in self._outputs:
            try:
                self._outputs[side, mode] = self._run_all(side, mode)
            except LimitError as error:
                label = "the result" if side is self.result else "the original"
                raise LimitError(f"{label} cannot be checked: {error}") from error
        return self._outputs[side, mode]

    def compare(
        self, expected: list[Arrays], actual: list[Arrays], limit: Tolerance
    ) -> tuple[Comparison, ...]:
        """Each output in its worst run."""
        # A trained network is chaotic at padded positions. They are judged in the run without rounding.
        is_rounded = limit.spare_rows and limit.accuracy != "exact"

        def in_run(name: str, feed: Case, want: Arrays, got: Arrays) -> Comparison:
            found = compare(name, want[name], got.get(name), limit, is_logits=name in self.scores)
            is_excused = is_rounded and feed.variation.padding is not None and found.largest_error is not None
            return Comparison(name, 0.0, 0.0) if is_excused else found

        runs = list(zip(self.feeds, expected, actual, strict=True))
        return tuple(worst([in_run(name, *run) for run in runs]) for name in expected[0])

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class ModelPair(Compared[MeasuredModel, Feed]):
    def __init__(self, original: MeasuredModel, result: MeasuredModel, feeder: Feeder) -> None:
        self.feeder, self.convention = feeder, CallingConvention(original, result, feeder.interface)
        dtype = coarsest_type(original, self.convention.cache_types)
        super().__init__(
            original, result, feeder.interface.scores, dtype, coarsest_accuracy(original.model, result.model)
        )
        feeder.can_pad &= self.convention.takes_padding
        cases = []
        for feed in make_cases(
            feeder, past_on_left=self.convention.past_on_left, most_tokens=self.convention.most_tokens
        ):
            rows = one_row_at_a_time(feed, feeder) if self.convention.refuses(feed) else []
            if rows:
                self.note("GroupQueryAttention takes several tokens after a past only in a batch of one")
            cases += rows or [feed]
        self._reference = self._find_reference(self.convention.with_buffers(cases))

    def compare(
        self, expected: list[Arrays], actual: list[Arrays], limit: Tolerance
    ) -> tuple[Comparison, ...]:
        # Once they have shown, they are left out under a looser limit too, whose figures they would spoil.
        if _UNSPECIFIED not in self.notes:
            if all_pass(found := super().compare(expected, actual, limit)) or not any(self._unspecified):
                return found
            self.note(_UNSPECIFIED)
        actual = [*map(excused, expected, actual, self._unspecified, repeat(self.feeder.interface))]
        return super().compare(expected, actual, limit)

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

    def _rounds(self, side: MeasuredModel) -> bool:
        return coarsest_accuracy(side.model) != "exact"

    def _run_all(self, side: MeasuredModel, mode: RunMode) -> list[Arrays]:
        with load(side, mode, self.feeder.limits) as run:
            return [self._run(side, run, feed) for feed in self.feeds]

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
