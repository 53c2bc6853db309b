"""Makes whole calls of a model from samples that give only some of its inputs, and runs them."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from functools import cached_property

import numpy as np

from fuser.errors import FuserError
from fuser.run.engine import Arrays, EngineError
from fuser.run.inputs.feeds import Feed, Feeder, Variation
from fuser.run.inputs.given import Given
from fuser.run.inputs.sizing import StepSizes
from fuser.run.measured import MeasuredModel
from fuser.run.slices import outputs_in_slices
from fuser.run.verify.modes import load, references
from matchers.interface.flow import is_float
from matchers.interface.inputs import Input, InputKind

Row = Arrays
"""One sample, as a batch of one. The inputs that it lacks follow from its sizes."""

_CALL_TOKENS, _CALL_ELEMENTS = 768, 1 << 17
_MOST_LOADED_BYTES = 1.2e9
_CONTENT = (InputKind.OTHER, InputKind.EMBEDDED, InputKind.ENCODED)


class Runner:
    def __init__(self, measured: MeasuredModel) -> None:
        self.measured, self.interface, self.size = measured, measured.interface, measured.size

    @cached_property
    def feeder(self) -> Feeder:
        return Feeder(self.measured)

    @cached_property
    def tokens(self) -> Input | None:
        """The words. Other tables, such as that of segments, are smaller."""
        found = (x for x in self.interface.of_kind(InputKind.TOKENS) if x.rank == 2 and x.rows)
        return max((x for x in found if not x.optional), key=lambda x: x.rows or 0, default=None)

    @cached_property
    def content(self) -> set[str]:
        """The inputs besides the tokens that only data can give, such as an image or an encoder's states."""
        is_merged = bool(self.interface.of_kind(InputKind.BRANCH))
        found = (x for x in self.interface.inputs if x.kind in _CONTENT or (x.is_cross and not is_merged))
        return {x.name for x in found if not x.optional and x.rank > 1 and is_float(x.value)}

    @cached_property
    def words(self) -> int:
        """How many tokens it can both read and score. 0 if it scores none."""
        logits, flow = self.interface.logits, self.interface.flow
        if logits is None or self.tokens is None:
            return 0
        rows = self.tokens.rows or 0
        scored = flow.size(logits, -1) or rows
        return min(rows, scored) if 2 * scored > rows else 0

    @cached_property
    def outputs(self) -> list[str]:
        """The logits, or else the float outputs that are no states."""
        found, states = self.interface, set(self.interface.presents.values())
        floats = [x for x in found.flow.graph.outputs if is_float(x) and x.name not in states]
        scores = [x for x in floats if x.name in found.scores]
        return [x.name or "" for x in scores or [x for x in floats if found.flow.rank(x) < 4] or floats]

    @property
    def gives_logits(self) -> bool:
        """A lone score, such as a reranker's, is no distribution."""
        flow = self.interface.flow
        scores = [x for x in flow.graph.outputs if x.name in self.interface.scores and is_float(x)]
        return bool(scores) and all(flow.rank(x) != 1 and flow.size(x, -1) != 1 for x in scores)

    def context(self, wanted: int) -> int:
        """So many tokens, or as many as its positions and its cache are seen to have room for."""
        tables = (x.rows for x in self.interface.of_kind(InputKind.POSITIONS) if x.rows)
        return min(wanted, *tables, self.feeder.fit(StepSizes(1, 1, capacity=wanted)).capacity)

    def length(self, wanted: int) -> int:
        """The nearest number of tokens that one call can take."""
        return self.feeder.fit(StepSizes(1, self.context(wanted))).sequence

    def batch(self, wanted: int) -> int:
        return self.feeder.fit(StepSizes(wanted, 1)).batch

    def feed(
        self, arrays: Arrays, sizes: StepSizes | None = None, without: Container[str] = (), seed: int = 0
    ) -> Feed:
        """Of the `arrays`, those that it takes. States and segments that they lack are zero."""
        specs = {x.name: x for x in self.interface.inputs if x.dtype}
        types = {name: spec.dtype.numpy() for name, spec in specs.items() if spec.dtype and name in arrays}
        arrays = {name: arrays[name].astype(dtype, copy=False) for name, dtype in types.items()}
        blank = self.interface.of_kind(InputKind.STATE, InputKind.TOKENS)
        zeros = {x.name for x in blank if x.state or (self.tokens and x is not self.tokens)} - self.content
        given = Given({name: array.shape for name, array in arrays.items()}, arrays)
        sizes = sizes or StepSizes(next((len(x) for x in arrays.values() if x.ndim), 1), 1)
        return self.feeder.feed(sizes, Variation(seed), given, without, zeros)

    def calls(self, rows: Iterable[Row], tokens: int = _CALL_TOKENS) -> list[Feed]:
        """Rows of equal shapes are joined, up to so many tokens, so that nothing is padded."""
        found = []
        for group in alike(rows):
            if any(x.shape[:1] not in ((), (1,)) for x in group[0].values()):
                found += map(self.feed, group)  # each is a whole call
                continue
            elements = max(x.size for x in group[0].values())
            text = group[0].get(self.tokens.name) if self.tokens else None
            count = (
                _CALL_ELEMENTS * tokens // _CALL_TOKENS // elements if text is None else tokens // text.size
            )
            found += map(self.feed, self.batches(group, count))
        return found

    def batches(self, rows: Sequence[Row], most: int) -> Iterable[Arrays]:
        """About equally large. A batch of a fixed size is filled with the first rows again."""
        count = -(-len(rows) // -(-len(rows) // self.batch(max(most, 1))))
        for start in range(0, len(rows), step := self.batch(count)):
            chosen = [rows[(start + n) % len(rows)] for n in range(self.batch(min(step, len(rows) - start)))]
            yield {x: np.concatenate([y[x] for y in chosen]) if z.ndim else z for x, z in rows[0].items()}

    def run(self, feeds: Sequence[Feed], names: Sequence[str]) -> list[Arrays]:
        """A large model is run a few layers at a time."""
        if self.size > _MOST_LOADED_BYTES:
            found = outputs_in_slices(self.measured.model, [feed.arrays for feed in feeds], names)
            return [dict(zip(names, each, strict=True)) for each in found]
        refusals = []
        for mode, _ in references(self.measured):
            if mode.evaluator or (mode.form == "unfused" and len(refusals) > 1):
                break
            try:
                with load(self.measured, mode, self.feeder.limits) as run:
                    return [run(feed.arrays, list(names)) for feed in feeds]
            except EngineError as error:
                refusals.append(error)
        raise refusals[0]

    def longest(self, wanted: int) -> int:
        """As `length`, for a table of positions that only a run shows. A large model has a long one."""
        while self.size <= _MOST_LOADED_BYTES:
            feed = self.feed({}, StepSizes(1, self.length(wanted)))
            try:
                self.run([feed], self.outputs)
                break
            except EngineError:
                if (wanted := min(wanted, feed.sizes.sequence) // 2) < 4:
                    raise
        return self.length(wanted)

    def is_causal(self, lasting: Arrays) -> bool:
        """Whether it takes several tokens, and scores the first whatever the last is."""
        if self.tokens is None or (length := self.length(4)) < 2:
            return False
        text = self.feed(lasting, StepSizes(self.batch(1), length)).arrays[self.tokens.name]
        other = text.copy()
        other[:, -1] = (other[:, -1] + 1) % self.words
        feeds = [self.feed(lasting | {self.tokens.name: each}) for each in (text, other)]
        a, b = (each[self.logits] for each in self.run(feeds, [self.logits]))
        return a.ndim == 3 and (a.shape[1] == 1 or np.allclose(a[:, 0], b[:, 0], rtol=1e-5, atol=1e-6))

    @property
    def logits(self) -> str:
        if self.interface.logits is None:
            raise FuserError("it gives no logits")
        return self.interface.logits.name or ""


def alike(rows: Iterable[Row]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(array.shape for array in row.values())].append(row)
    return list(groups.values())
