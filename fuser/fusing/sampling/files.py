"""Samples from the file that `--calibrate` names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fuser.errors import FuserError, blaming, shown
from fuser.fusing.genai.checkpoint import TOKENIZER
from fuser.fusing.sampling.models import Models
from fuser.fusing.sampling.runner import Row, Runner, stacked
from fuser.run.engine import Arrays
from fuser.run.inputs.given import read_arrays, read_given
from matchers.interface.inputs import InputKind

Source = Literal["self", "text", "inputs", "made-up"]

HELD_OUT_TOKENS = 1024
_HELD_OUT_SHARE = 1 / 6
_FEWEST_TOKENS = 16
_RANDOM_SHARES = (0, 0.25, 0.5, 0.75)
_PIECES, _PIECE_CHARACTERS = 128, 4096
_WINDOWS, _WINDOW_TOKENS, _MOST_OVERLAP = (16, 32, 64, 128, 256), 12288, 4


@dataclass(frozen=True)
class Rows:
    source: Source
    samples: Sequence[Row] = ()
    held_out: Sequence[Row] = ()
    probes: Sequence[Row] = ()
    """If there are none to spare, the samples serve."""
    notes: Sequence[str] = ()


class Tokenizer:
    def __init__(self, path: Path) -> None:
        try:
            import tokenizers

            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()
            word = self._tokenizer.encode("a")
        except Exception as error:  # the library raises nothing more specific
            raise FuserError(f"{shown(path)}: cannot read this tokenizer: {error}") from None
        own = [n for n, text in enumerate(word.sequence_ids) if text is not None] or [0]
        self.before: list[int] = word.ids[: own[0]]
        self.after: list[int] = word.ids[own[-1] + 1 :]

    def tokens(self, text: str) -> list[int]:
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        except Exception as error:
            raise FuserError(f"the tokenizer cannot read the text: {error}") from None


@dataclass(frozen=True)
class Text:
    """The tokens of a text file, and those that the model expects around each sample."""

    tokens: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]

    def for_decoder(self, runner: Runner, length: int, count: int) -> Rows:
        """Up to `count` texts, from all over it."""
        length = runner.longest(length) if runner.length(length) > 1 else runner.context(length)
        kept, held_out = self._split()
        rows = self._windows(runner, kept, length, lambda room: max(room, len(kept) // count), ())
        return Rows("text", rows[:count], self._windows(runner, held_out, length, lambda room: room, ()))

    def for_encoder(self, runner: Runner, longest: int) -> Rows:
        """Windows of several lengths. Those of a short text overlap, so that each word has many contexts."""
        longest, (kept, held_out) = runner.longest(longest), self._split()
        lengths = sorted({runner.length(min(each, longest)) for each in _WINDOWS})
        lengths = [each for each in lengths if each < 2 * len(kept)] or lengths[:1]

        def windows(tokens: Sequence[int], total: int) -> list[Row]:
            def stride(room: int) -> int:
                return max(room // _MOST_OVERLAP, len(tokens) * room * len(lengths) // total, 1)

            return [row for x in lengths for row in self._windows(runner, tokens, x, stride, self.after)]

        total = _WINDOW_TOKENS * longest // _WINDOWS[-1]
        samples = windows(kept, total)
        if len(kept) < total:
            self._vary(samples, runner)
        return Rows("text", samples, windows(held_out, HELD_OUT_TOKENS))

    def _vary(self, rows: Sequence[Row], runner: Runner) -> None:
        """A page has few different words, and rounding would suit only those. So some become random ones."""
        assert runner.tokens is not None
        random = np.random.default_rng(0)
        for row, share in zip(rows, cycle(_RANDOM_SHARES)):
            text = row[runner.tokens.name][0]
            words = text[len(self.before) : len(text) - len(self.after)]
            chosen = random.random(len(words)) < share
            words[chosen] = random.integers(0, runner.tokens.rows, chosen.sum())

    def _split(self) -> tuple[Sequence[int], Sequence[int]]:
        end = len(self.tokens) - min(int(_HELD_OUT_SHARE * len(self.tokens)), HELD_OUT_TOKENS)
        return self.tokens[:end], self.tokens[end:]

    def _windows(
        self,
        runner: Runner,
        tokens: Sequence[int],
        length: int,
        stride: Callable[[int], int],
        after: Sequence[int],
    ) -> list[Row]:
        """The last one ends with the text. For a model that takes only longer ones, that is repeated."""
        around = len(self.before) + len(after)
        length = min(length, len(tokens) + around)
        room = max(runner.length(length), length, around + 1) - around
        last, looped = max(len(tokens) - room, 0), np.resize(tokens, max(room, len(tokens)))
        starts = [*range(0, last, stride(room)), last]
        return [runner.row([*self.before, *looped[start : start + room], *after]) for start in starts]


def texts_in(path: Path, models: Models) -> dict[str, Text]:
    """For each model that reads text and nothing else."""
    text, found = read_text(path), {}
    for name in models:
        if not (spec := models[name].tokens) or not models[name].reads_text:
            continue
        if (beside := models.beside(name, TOKENIZER)) is None:
            raise FuserError(
                f"--calibrate: a text needs the model's {TOKENIZER}, and there is none beside the model; "
                "put it there, or give the tokens in an .npz file"
            )
        tokenizer = Tokenizer(beside)
        found[name] = Text(tokens := tokenizer.tokens(text), tokenizer.before, tokenizer.after)
        if len(tokens) < _FEWEST_TOKENS:
            raise FuserError(f"{shown(path)}: this is too little text to calibrate on; a page is enough")
        if (last := max(*tokens, *tokenizer.before, *tokenizer.after)) >= (spec.rows or 0):
            raise FuserError(f"{shown(beside)}: it gives the token {last}, and the model has {spec.rows}")
    if not found:
        raise FuserError("--calibrate: a text needs a model that takes only tokens; name an .npz file")
    return found


def holds_arrays(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def check_file(path: Path) -> None:
    """For a refusal before a model is fetched, built or rewired."""
    (read_samples if holds_arrays(path) else read_text)(path)


def read_text(path: Path) -> str:
    """Of a long one, pieces from all over it."""
    with blaming(path, "read it"):
        try:
            text = path.read_text("utf-8-sig").strip()
        except UnicodeDecodeError:
            text = "\0"
    if "\0" in text:
        raise FuserError(f"{shown(path)}: this is not text in UTF-8; save it in that encoding")
    if not text:
        raise FuserError(f"{shown(path)}: this file has no text to calibrate on")
    stride = max(len(text) // _PIECES, _PIECE_CHARACTERS)
    return "".join(text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), stride))


def read_samples(path: Path) -> Arrays:
    arrays = read_arrays(path)
    counts = {len(array) for array in arrays.values() if array.ndim}
    if len(counts) > 1:
        raise FuserError(f"{shown(path)}: the first axis counts the samples, and the arrays differ in it")
    if not any(array.size for array in arrays.values() if array.ndim):
        raise FuserError(f"{shown(path)}: this file has no samples to calibrate on")
    for name in (name for name, x in arrays.items() if x.dtype.kind == "f" and np.isnan(x).any()):
        raise FuserError(f"{shown(path)}: {name!r} holds NaN")
    return arrays


def rows_in(path: Path, models: Models) -> dict[str, Rows]:
    """For each model that it has more than masks for. A decoder gets its own from its encoder."""
    arrays, found = read_samples(path), {}
    inputs = [spec for name in models for spec in models[name].interface.inputs]
    for unknown in sorted(arrays.keys() - {spec.name for spec in inputs}):
        known = list(dict.fromkeys(spec.name for spec in inputs if not spec.state))
        raise FuserError(f"{shown(path)}: no input is named {unknown!r}; there are {', '.join(known[:8])}")
    for name in (name for name in models if not models.pair(name)):
        runner = models[name]
        given = (x for x in runner.interface.inputs if x.name in arrays and arrays[x.name].ndim)
        if any(x.kind not in (InputKind.MASK, InputKind.POSITIONS) for x in given):
            try:
                found[name] = rows = _rows(arrays, runner)
                runner.run(runner.calls([max(rows.samples, key=runner.cost)]), runner.outputs)
            except FuserError as error:
                raise FuserError(f"{shown(path)}: {error}") from error
    if not found:
        raise FuserError(f"{shown(path)}: this file has no samples of an input such as tokens or images")
    return found


def _rows(arrays: Arrays, runner: Runner) -> Rows:
    """An array with one axis more than its input holds whole calls."""
    ranks = {x.name: x.rank for x in runner.interface.inputs if x.name in arrays}
    count, batch = max(len(x) for x in arrays.values() if x.ndim), runner.batch(1)

    def entry(array: NDArray[Any], rank: int, index: int) -> NDArray[Any]:
        if array.ndim > rank:
            return array[index, ...]
        return array[index, None] if array.ndim else array

    rows = [{name: entry(arrays[name], rank, n) for name, rank in ranks.items()} for n in range(count)]
    are_calls = any(arrays[name].ndim > rank > 0 for name, rank in ranks.items())
    for row in rows:  # It refuses other shapes, and values that the inputs' types cannot hold.
        read_given(runner.interface, None, row if are_calls else stacked([row], [0] * batch))
    tokens = [runner.tokens] if runner.tokens else []
    for spec in (x for x in tokens if x.name in arrays):
        if not 0 <= arrays[spec.name].min() <= arrays[spec.name].max() < (spec.rows or 0):
            raise FuserError(f"{spec.name!r} holds tokens beyond the model's {spec.rows}")
    rows = [_unpadded(rows[index], runner) for index in np.random.default_rng(0).permutation(count)]
    held = max(int(_HELD_OUT_SHARE * count), count > 1)
    made_up = sorted(runner.content.union(x.name for x in tokens if not runner.embedding) - arrays.keys())
    notes = [f"--calibrate: the samples have no {name!r}, so that input was made up" for name in made_up]
    return Rows("inputs", rows[held:], rows[:held], notes=notes)


def _unpadded(row: Row, runner: Runner) -> Row:
    mask = runner.interface.mask
    if mask is None or mask.name not in row or row[mask.name].shape[:-1] != (1,) or runner.content:
        return row
    real = np.flatnonzero(row[mask.name][0] == mask.masking.shown)
    if not real.size or runner.length(length := int(real[-1] + 1 - real[0])) != length:
        return row
    shape = row[mask.name].shape
    return {name: x[:, real[0] : real[-1] + 1] if x.shape == shape else x for name, x in row.items()}
