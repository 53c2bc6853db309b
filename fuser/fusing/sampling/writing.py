"""A decoder, run a token at a time: to write texts, or to follow given ones."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuser.contracts.passes import Progress
from fuser.errors import FuserError
from fuser.fusing.sampling.runner import Row, Runner, alike, stacked
from fuser.run.calls import Continued
from fuser.run.engine import Arrays, EngineError, SessionSettings
from fuser.run.inputs.feeds import Feed, pairs, shareable
from fuser.run.inputs.sizing import StepSizes
from fuser.run.isolation import Child, borrowed
from matchers.interface.inputs import InputKind

Texts = NDArray[np.int64]
"""[texts, tokens], or one text."""

PIECE = 24
"""Without a cache, a text costs its length squared. So it is written in pieces of this many tokens."""
_MOST_CACHE_BYTES, _MOST_RECORDED_BYTES, _LARGEST_BATCH = 1.1e9, 4e8, 80
_SHORTEST, _STRAY_SHARE, _BLOCK = 4, 1 / 12, 256
# A text that has ended, or is in a loop, repeats a few tokens or a longer phrase.
_MOST_SHARE, _LONGEST_REPEAT, _PENALTY = 1 / 8, 8, 1e4


@dataclass(frozen=True)
class Style:
    start: Sequence[int] = ()
    """The tokens that every text begins with."""
    is_prompted: bool = False
    """An encoder's states tell the texts apart. Otherwise a random token follows the `start`."""
    banned: Sequence[int] = ()
    straying: Container[int] = ()
    """The texts in which now and then a token is random. They reach other scripts and rare words."""


class Decoder:
    def __init__(self, runner: Runner, child: Child) -> None:
        assert runner.tokens is not None
        self._runner, self._child, self._tokens = runner, child, runner.tokens.name
        self._buffers = shareable(runner.measured)

    def write(self, rows: Sequence[Row], length: int, style: Style, progress: Progress) -> list[Texts]:
        """A text for each row, at temperature 1. It is shorter where the model's positions end."""
        random, words = np.random.default_rng(0), self._runner.words
        found: dict[int, Texts] = {}
        length = self._runner.context(length)
        for batch in self._batches(rows, length):
            texts = np.tile(np.array(style.start, np.int64), (len(batch), 1))
            if not style.is_prompted:
                texts = np.column_stack([texts, random.integers(0, words, len(batch))])
            step = self.steps(stacked(rows, batch), length)
            for read in range(1, length + 1):
                try:
                    logits = step(texts[:, :read])[:, :words]
                except EngineError:
                    if read <= _SHORTEST:
                        raise
                    length = read - 1
                    break
                if read == texts.shape[1]:
                    chosen = _next_tokens(logits, texts, style.banned, random)
                    strays = random.random(len(batch)) < [_STRAY_SHARE * (x in style.straying) for x in batch]
                    chosen[strays] = random.integers(0, words, strays.sum())
                    texts = np.column_stack([texts, chosen])
                progress(len(found) * length + len({*batch}) * read, len(rows) * length)
            found |= zip(batch, texts[:, :length], strict=True)
        return [found[number] for number in range(len(rows))]

    def record(self, rows: Sequence[Row]) -> list[Feed]:
        """The calls in which it reads the rows' texts, each with its states, as far as memory allows."""
        batches, found = self._batches(rows, max(row[self._tokens].size for row in rows)), []
        for lasting in (stacked(rows, batch) for batch in batches):
            texts, room = lasting.pop(self._tokens), _MOST_RECORDED_BYTES / len(batches)
            step = self.steps(lasting, texts.shape[1], in_place=False)
            for past in range(texts.shape[1]):
                step(texts[:, : past + 1])
                fed = self._child.call("fed", set(lasting))
                found.append(self._runner.feed(lasting | fed, StepSizes(len(texts), 1, past)))
                if (room := room - sum(array.nbytes for array in fed.values())) < 0:
                    break
        return found

    def steps(
        self, lasting: Arrays, length: int, *, in_place: bool = True
    ) -> Callable[[Texts], NDArray[Any]]:
        """A function from texts that grow by a token at each call, to the logits of their next tokens."""
        runner, interface = self._runner, self._runner.interface
        buffers = self._buffers if in_place else []
        cross = {x.name for x in interface.inputs if x.is_cross}
        own = {past: present for past, present in interface.presents.items() if past not in cross}
        started = interface.presents if interface.of_kind(InputKind.BRANCH) else own
        kept = {*lasting, *interface.presents, *cross}

        def step(texts: Texts) -> NDArray[Any]:
            batch, read = texts.shape
            if not interface.is_decoder:  # it reads the whole text again
                padded = np.pad(texts, [(0, 0), (0, max(runner.length(read) - read, 0))])
                arrays = runner.feed(lasting | {self._tokens: padded}).arrays
                return np.asarray(self._child.call("step", arrays, runner.logits, read - 1, {}, {}))
            sizes = StepSizes(batch, 1, read - 1, capacity=length)
            feed = runner.feed(lasting | {self._tokens: texts[:, -1:]}, sizes, kept if sizes.past else ())
            if (feed.sizes.sequence, feed.sizes.past) != (1, sizes.past):
                raise EngineError("it cannot start from an empty past, and go on a token at a time")
            arrays = feed.arrays | (runner.feeder.lengths(sizes) if buffers else {})
            for each in (x for x in buffers if x.grows and not sizes.past):
                shape = [length if n == each.axis else size for n, size in enumerate(arrays[each.past].shape)]
                arrays[each.past] = np.zeros(shape, arrays[each.past].dtype)
            carried = own if sizes.past else started
            return np.asarray(self._child.call("step", arrays, runner.logits, 0, carried, pairs(buffers)))

        self._child.call("restart")
        return step

    def _batches(self, rows: Sequence[Row], length: int) -> list[list[int]]:
        """As large as the bytes of their caches allow. One that grows is held twice, with room to spare."""
        found = []
        for group in alike(rows):
            lasting = {name: array for name, array in rows[group[0]].items() if name != self._tokens}
            last = self._runner.feed(lasting, StepSizes(1, 1, length - 1, capacity=length))
            size = sum(x.nbytes for x in last.arrays.values()) * (1 if self._buffers else 3)
            most = int(_MOST_CACHE_BYTES * last.sizes.batch / size)
            found += self._runner.batches(group, min(most, _LARGEST_BATCH))
        return found


@contextmanager
def decoding(runner: Runner) -> Iterator[Decoder]:
    """In a process of its own, which keeps the states."""
    with borrowed(runner.feeder.limits) as child:
        child.hold(Continued, runner.measured.path, SessionSettings(tiled=runner.measured.tiled))
        yield Decoder(runner, child)


def _next_tokens(
    logits: NDArray[Any], texts: Texts, banned: Sequence[int], random: np.random.Generator
) -> Texts:
    (count, length), words = texts.shape, logits.shape[1]
    scores = np.empty((count, words + -words % _BLOCK), np.float32)
    scores[:, :words], scores[:, words:] = logits, -np.inf
    unwanted = (texts[:, :, None] == texts[:, None]).sum(2) > 1 + _MOST_SHARE * length
    if length > _LONGEST_REPEAT:
        phrases = np.lib.stride_tricks.sliding_window_view(texts, _LONGEST_REPEAT, 1)
        unwanted[:, _LONGEST_REPEAT:] |= (phrases[:, :-1] == phrases[:, -1:]).all(2)
    rows, places = np.nonzero(unwanted)
    scores[rows, texts[rows, places]] -= _PENALTY
    scores[:, [token for token in banned if token < words]] -= _PENALTY
    if not np.isfinite(highest := scores.max(1, keepdims=True)).all():
        raise FuserError("its logits hold NaN or Inf")
    scores -= highest
    # First a block of words and then one of them, as a running sum over all of them is slow.
    blocks = np.exp(scores, out=scores).reshape(count, -1, _BLOCK)
    block = _drawn(blocks.sum(2), random)
    return block * _BLOCK + _drawn(blocks[np.arange(count), block], random)


def _drawn(odds: NDArray[Any], random: np.random.Generator) -> Texts:
    sums = odds.cumsum(1, np.float64)
    return np.asarray((sums <= random.random((len(sums), 1)) * sums[:, -1:]).sum(1), np.int64)
