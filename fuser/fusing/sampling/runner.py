"""Makes whole calls of a model from samples that give only some of its inputs, and runs them."""

from collections import defaultdict
from collections.abc import Container, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fuser.run.engine import Arrays, Engine, EngineError, SessionSettings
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

CALL_TOKENS, _ELEMENTS_A_TOKEN = 768, 256
_TINY_BYTES, _LARGE_BYTES, _MOST_LOADED_BYTES = 8e6, 256e6, 1.2e9
_CONTENT = (InputKind.OTHER, InputKind.EMBEDDED, InputKind.ENCODED)


class Runner:
    """`embedding` is the model that turns tokens into the vectors which this one takes."""

    def __init__(self, measured: MeasuredModel, embedding: "Runner | None" = None) -> None:
        self.measured, self.embedding, self.interface = measured, embedding, measured.interface
        size = measured.size
        self.is_tiny, self.is_large = size < _TINY_BYTES, size > _LARGE_BYTES
        self.fits = size <= _MOST_LOADED_BYTES

    @cached_property
    def feeder(self) -> Feeder:
        return Feeder(self.measured)

    @cached_property
    def tokens(self) -> Input | None:
        """The words. Other tables, such as that of segments, are smaller."""
        if self.embedding:
            return self.embedding.tokens
        found = (x for x in self.interface.of_kind(InputKind.TOKENS) if x.rank == 2 and x.rows)
        return max((x for x in found if not x.optional), key=lambda x: x.rows or 0, default=None)

    @cached_property
    def content(self) -> set[str]:
        """The inputs besides the tokens that only data can give, such as an image or an encoder's states."""
        is_merged = bool(self.interface.of_kind(InputKind.BRANCH))
        kinds = [kind for kind in _CONTENT if not (self.embedding and kind is InputKind.EMBEDDED)]
        found = (x for x in self.interface.inputs if x.kind in kinds or (x.is_cross and not is_merged))
        return {x.name for x in found if not x.optional and x.rank > 1 and is_float(x.value)}

    @cached_property
    def zeros(self) -> set[str]:
        """The inputs that are zero unless a sample gives them: states and segments."""
        found = self.interface.of_kind(InputKind.STATE, InputKind.TOKENS)
        return {x.name for x in found if x.state or (self.tokens and x is not self.tokens)} - self.content

    @property
    def reads_text(self) -> bool:
        return self.tokens is not None and not self.content

    @cached_property
    def writes(self) -> bool:
        """Without a cache, only a run tells a decoder from a model that fills in hidden words."""
        return self.reads_text and bool(self.words) and (self.interface.is_decoder or self.is_causal)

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
    def floats(self) -> list[str]:
        """The float outputs that are no states."""
        flow, states = self.interface.flow, set(self.interface.presents.values())
        found = [x for x in flow.graph.outputs if is_float(x) and x.name not in states]
        return [x.name or "" for x in [x for x in found if flow.rank(x) < 4] or found]

    @property
    def outputs(self) -> list[str]:
        """The logits, or else all of those, or else whatever it gives."""
        scores = [name for name in self.floats if name in self.interface.scores]
        return scores or self.floats or [x.name or "" for x in self.interface.flow.graph.outputs]

    @property
    def gives_logits(self) -> bool:
        """A lone score, such as a reranker's, is no distribution."""
        flow, names = self.interface.flow, self.interface.scores & {*self.floats}
        scores = [x for x in flow.graph.outputs if x.name in names]
        return bool(scores) and all(flow.size(x, -1) != 1 and flow.rank(x) != 1 for x in scores)

    @property
    def logits(self) -> str:
        assert self.interface.logits is not None
        return self.interface.logits.name or ""

    def takes_vectors_of(self, other: "Runner") -> bool:
        """Whether the other is its embedding, and gives an output that is named as its input."""
        names = [x.name for x in self.interface.of_kind(InputKind.EMBEDDED)]
        return self.tokens is None and other.tokens is not None and names == other.floats != []

    def context(self, wanted: int) -> int:
        """So many tokens, or as many as its positions and its cache are seen to have room for."""
        tables = (x.rows for x in self.interface.of_kind(InputKind.POSITIONS) if x.rows)
        return min(wanted, *tables, self.feeder.fit(StepSizes(1, 1, capacity=wanted)).capacity)

    def length(self, wanted: int) -> int:
        """The nearest number of tokens that one call can take."""
        return self.feeder.fit(StepSizes(1, self.context(wanted))).sequence

    def batch(self, wanted: int) -> int:
        return self.feeder.fit(StepSizes(wanted, 1)).batch

    def row(self, text: ArrayLike) -> Row:
        assert self.tokens is not None
        return {self.tokens.name: np.array([text], np.int64)}

    def cost(self, row: Row) -> float:
        """Its tokens, or as many as are about as much work."""
        text = row.get(self.tokens.name) if self.tokens else None
        return max(1, *(x.size / _ELEMENTS_A_TOKEN for x in row.values())) if text is None else text.size

    def feed(
        self, arrays: Arrays, sizes: StepSizes | None = None, without: Container[str] = (), seed: int = 0
    ) -> Feed:
        """Of the `arrays`, those that it takes, and the other inputs to fit them."""
        if self.embedding and self.tokens and self.tokens.name in arrays:
            arrays = arrays | self.embedding.vectors(arrays[self.tokens.name])
        types = {x.name: x.dtype.numpy() for x in self.interface.inputs if x.dtype and x.name in arrays}
        arrays = {name: arrays[name].astype(dtype, copy=False) for name, dtype in types.items()}
        given = Given({name: array.shape for name, array in arrays.items()}, arrays)
        sizes = sizes or StepSizes(next((len(x) for x in arrays.values() if x.ndim), 1), 1)
        return self.feeder.feed(sizes, Variation(seed), given, without, self.zeros)

    def vectors(self, texts: NDArray[Any]) -> Arrays:
        """Of an embedding. One that also takes the features of images gets none."""
        assert self.tokens is not None
        arrays = self.feed({self.tokens.name: texts}).arrays
        return self._engine.run(arrays | {name: arrays[name][:0] for name in self.content}, self.floats)

    @cached_property
    def _engine(self) -> Engine:
        return Engine(self.measured.path, SessionSettings(tiled=self.measured.tiled, threads=1))

    def calls(self, rows: Sequence[Row], tokens: int = CALL_TOKENS) -> list[Feed]:
        """Rows of equal shapes are joined, up to so many tokens, so that nothing is padded."""
        found: list[Feed] = []
        for group in alike(rows):
            if any(x.shape[:1] not in ((), (1,)) for x in rows[group[0]].values()):
                found += (self.feed(rows[number]) for number in group)  # each is a whole call
            else:
                most = int(tokens / self.cost(rows[group[0]]))
                found += (self.joined(rows, batch) for batch in self.batches(group, most))
        return found

    def batches(self, numbers: Sequence[int], most: int) -> list[list[int]]:
        """About equally large. A batch of a fixed size is filled with its first ones again."""
        parts = np.array_split(numbers, -(-len(numbers) // self.batch(max(most, 1))))
        return [np.resize(each, self.batch(len(each))).tolist() for each in parts]

    def joined(self, rows: Sequence[Row], batch: Sequence[int]) -> Feed:
        return self.feed(stacked(rows, batch))

    def run(self, feeds: Sequence[Feed], names: Sequence[str]) -> list[Arrays]:
        """A large model is run a few layers at a time."""
        if not self.fits:
            found = outputs_in_slices(self.measured.model, [feed.arrays for feed in feeds], names)
            return [dict(zip(names, each, strict=True)) for each in found]
        refusals = []
        for mode in (mode for mode, _ in references(self.measured) if not mode.evaluator):
            is_loaded = False
            try:
                with load(self.measured, mode, self.feeder.limits) as run:
                    is_loaded = True
                    return [run(feed.arrays, list(names)) for feed in feeds]
            except EngineError as error:
                if is_loaded:
                    raise
                refusals.append(error)
        raise refusals[0]

    def longest(self, wanted: int) -> int:
        """As `length`, for a table of positions that only a run shows. A large model has a long one."""
        while not self.is_large:
            feed = self.feed({}, StepSizes(1, self.length(wanted)))
            try:
                self.run([feed], self.outputs)
                break
            except EngineError:
                if (wanted := min(wanted, feed.sizes.sequence) // 2) < 4:
                    raise
        return self.length(wanted)

    @cached_property
    def is_causal(self) -> bool:
        """Whether it takes several tokens, and scores the first whatever the last is."""
        if self.tokens is None or (length := self.length(4)) < 2:
            return False
        texts = np.tile(np.arange(length) + self.words // 2, (2, self.batch(1), 1)) % self.words
        texts[1, :, -1] -= 1
        try:
            runs = self.run([self.feed({self.tokens.name: each}) for each in texts], [self.logits])
        except EngineError:
            return False
        a, b = (each[self.logits] for each in runs)
        return a.ndim == 3 and (a.shape[1] == 1 or np.allclose(a[:, 0], b[:, 0], rtol=1e-5, atol=1e-6))


def alike(rows: Sequence[Row]) -> list[list[int]]:
    """The numbers of those that have equal shapes."""
    groups = defaultdict(list)
    for number, row in enumerate(rows):
        groups[tuple(array.shape for array in row.values())].append(number)
    return list(groups.values())


def stacked(rows: Sequence[Row], batch: Sequence[int]) -> Arrays:
    first = rows[batch[0]].items()
    return {name: np.concatenate([rows[n][name] for n in batch]) if x.ndim else x for name, x in first}


def row_at(arrays: Arrays, index: int) -> Row:
    return {name: array[index : index + 1] if array.ndim else array for name, array in arrays.items()}
