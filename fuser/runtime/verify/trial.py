"""Two models, the inputs that the original can run, and what each gives for them in each way."""

from collections import deque
from dataclasses import replace

from fuser.errors import FuserError
from fuser.results.verification import Comparison, Tolerance, worst
from fuser.runtime.engine import Arrays, EngineError
from fuser.runtime.inputs.feeds import Feed, Feeder
from fuser.runtime.inputs.priming import primed
from fuser.runtime.subjects import Subject
from fuser.runtime.verify.cases import make_cases, one_row_at_a_time
from fuser.runtime.verify.comparing import compare
from fuser.runtime.verify.contract import Contract
from fuser.runtime.verify.tolerances import coarsest_accuracy
from fuser.runtime.verify.ways import Run, Way, load, references

ADVICE = "(choose others with --input-shapes or --inputs)"


class Trial:
    """Each session ends before the next begins, so only one model is in memory at a time."""

    def __init__(self, original: Subject, result: Subject, feeder: Feeder) -> None:
        self.original, self.result, self.feeder = original, result, feeder
        self.feeds: list[Feed] = []
        self.notes: list[str] = []
        self._outputs: dict[tuple[Subject, Way], list[Arrays]] = {}
        self.contract = Contract(original, result, feeder.specs)
        self._reference = self._find_reference(self._cases())

    def reference(self, *, exact: bool) -> Way:
        return replace(self._reference, exact=True) if exact else self._reference

    def outputs(self, subject: Subject, way: Way) -> list[Arrays]:
        if not way.optimize and coarsest_accuracy(subject.model) == "exact":
            way = replace(way, exact=self._reference.exact)  # it would be the same run
        if (subject, way) not in self._outputs:
            run = load(subject, way)
            self._outputs[subject, way] = [self._run(subject, run, feed) for feed in self.feeds]
        return self._outputs[subject, way]

    def compare(
        self, expected: list[Arrays], actual: list[Arrays], limit: Tolerance
    ) -> tuple[Comparison, ...]:
        """Each output in its worst run."""
        runs = list(zip(self.feeds, expected, actual, strict=True))
        return tuple(
            worst([_compare(name, want, got, feed, limit) for feed, want, got in runs])
            for name in expected[0]
        )

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _cases(self) -> list[Feed]:
        cases = []
        for feed in make_cases(self.feeder):
            rows = one_row_at_a_time(feed, self.feeder) if self.contract.refuses(feed) else []
            if rows:
                self.note("GroupQueryAttention takes several tokens after a past only in a batch of one")
            cases += rows or [feed]
        return self.contract.with_buffers(cases)

    def _run(self, subject: Subject, run: Run, feed: Feed) -> Arrays:
        is_result = subject is self.result
        try:
            outputs = self.contract.run_result(run, feed) if is_result else run(feed.arrays)
        except EngineError as error:
            raise EngineError(f"on the inputs {feed.describe()}, {error}") from error
        return self.contract.comparable(outputs, feed, cut=not is_result)

    def _find_reference(self, cases: list[Feed]) -> Way:
        refusals: list[FuserError] = []
        loaded = False
        for way, note in references(self.original):
            if way.form == "unfused" and loaded:
                break  # the inputs are at fault, and other operators would only be more lenient with them
            try:
                run = load(self.original, way)
                loaded = True
                self._outputs[self.original, way] = self._run_what_runs(run, cases)
            except FuserError as error:
                refusals.append(error)
                continue
            self.notes[:0] = [note] if note else []
            return way
        first = next((error for error in refusals if ADVICE in str(error)), refusals[0])
        cause = first if loaded else refusals[0]
        raise FuserError(f"{self.original.label} cannot serve as the reference: {cause}") from cause

    def _run_what_runs(self, run: Run, cases: list[Feed]) -> list[Arrays]:
        """Inputs that the original refuses are no fault of the result, so they are left out."""
        pending, outputs, refused = deque(cases), [], []
        while pending:
            feed = primed(pending.popleft(), run, self.feeder)
            try:
                outputs.append(self.contract.comparable(run(feed.arrays), feed, cut=True))
                self.feeds.append(feed)
            except EngineError as error:
                refused.append((feed.describe(), error))
                pending.extend(one_row_at_a_time(feed, self.feeder))
        if not outputs:
            raise EngineError(f"on the inputs {refused[0][0]} {ADVICE}, {refused[0][1]}")
        if refused:
            more = f" and {len(refused) - 1} more" * (len(refused) > 1)
            self.note(f"left out the inputs {refused[0][0]}{more}, as for the original {refused[0][1]}")
        return outputs


def _compare(name: str, want: Arrays, got: Arrays, feed: Feed, limit: Tolerance) -> Comparison:
    found = compare(name, want[name], got.get(name), limit)
    # A trained network is chaotic at padded positions. Their values are judged in the run without rounding.
    rounded = limit.spare_rows and limit.accuracy != "exact"
    excused = rounded and feed.variation.padding is not None and found.largest_error is not None
    return Comparison(name, 0.0, 0.0) if excused else found
