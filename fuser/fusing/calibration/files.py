"""Samples from the file that `--calibrate` names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from fuser.errors import FuserError, blaming, shown
from fuser.fusing.calibration.runner import Row, Runner
from fuser.run.engine import Arrays
from fuser.run.inputs.given import read_arrays, read_given

HELD_OUT_TOKENS = 1024
_HELD_OUT_SHARE = 1 / 6
_FEWEST_TOKENS = 16
_PIECES, _PIECE_CHARACTERS = 128, 4096
_WINDOWS, _WINDOW_TOKENS, _MOST_OVERLAP = (16, 32, 64, 128, 256), 12288, 4


@dataclass(frozen=True)
class Rows:
    source: Literal["self", "text", "inputs", "made-up"]
    samples: Sequence[Row] = ()
    held_out: Sequence[Row] = ()
    probes: Sequence[Row] = ()
    """If there are none to spare, the samples serve."""
    notes: Sequence[str] = field(default_factory=tuple)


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

    @classmethod
    def of(cls, path: Path, text: str, tokenizer: Tokenizer, runner: Runner) -> "Text":
        found = cls(tokenizer.tokens(text), tokenizer.before, tokenizer.after)
        if len(found.tokens) < _FEWEST_TOKENS:
            raise FuserError(f"{shown(path)}: this is too little text to calibrate on; a page is enough")
        rows = runner.tokens.rows if runner.tokens else None
        if rows and (largest := max(*found.tokens, *found.before, *found.after)) >= rows:
            raise FuserError(f"the tokenizer gives the token {largest}, and the model has only {rows}")
        return found

    def for_decoder(self, runner: Runner, length: int, count: int) -> Rows:
        """Up to `count` texts that do not overlap, and the probes."""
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

        return Rows(
            "text", windows(kept, _WINDOW_TOKENS * longest // 256), windows(held_out, HELD_OUT_TOKENS)
        )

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
        assert runner.tokens is not None
        around = len(self.before) + len(after)
        room = (
            max(runner.length(min(length, len(tokens) + around)), min(length, len(tokens) + around)) - around
        )
        last, looped = max(len(tokens) - room, 0), np.resize(tokens, max(room, len(tokens)))
        starts = [*range(0, last, stride(max(room, 1))), last]
        texts = ([*self.before, *looped[start : start + room], *after] for start in starts)
        return [{runner.tokens.name: np.array([text], np.int64)} for text in texts]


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


def rows_of(arrays: Arrays, runner: Runner) -> Rows:
    """An array with one axis more than its input holds whole calls."""
    specs = {x.name: x for x in runner.interface.inputs if x.name in arrays}
    count, rows = max(len(arrays[name]) for name in specs if arrays[name].ndim), []
    is_fixed = runner.batch(1) > 1

    def entry(name: str, index: int) -> np.ndarray:
        array = arrays[name]
        return (
            array if not array.ndim else array[index] if array.ndim > specs[name].rank else array[index, None]
        )

    for index in range(count):
        row = {name: entry(name, index) for name in specs}
        whole = next(iter(runner.batches([row], 1))) if is_fixed and len(row[next(iter(row))]) == 1 else row
        converted = read_given(runner.interface, None, whole).arrays
        rows.append(_unpadded(row if is_fixed else converted, runner))
    if (tokens := runner.tokens) and tokens.name in arrays:
        lowest, highest = arrays[tokens.name].min(), arrays[tokens.name].max()
        if lowest < 0 or highest >= (tokens.rows or 0):
            raise FuserError(f"{tokens.name!r} holds tokens beyond the model's {tokens.rows}")
    rows = [rows[index] for index in np.random.default_rng(0).permutation(count)]
    held = max(int(_HELD_OUT_SHARE * count), count > 1)
    made_up = sorted(runner.content.union([tokens.name] if tokens else []) - arrays.keys())
    notes = [f"the samples have no {name!r}, so that input was made up" for name in made_up]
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
