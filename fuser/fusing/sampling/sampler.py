"""Chooses where each model's samples come from, and draws them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from fuser.contracts.calibration import SAMPLE_ERRORS, Calibration
from fuser.contracts.passes import Progress
from fuser.errors import FuserError
from fuser.fusing.genai.checkpoint import TOKENIZER
from fuser.fusing.progress import part
from fuser.fusing.sampling.answers import answers, echoes, echoing, encoded
from fuser.fusing.sampling.files import (
    HELD_OUT_TOKENS,
    Rows,
    Source,
    Text,
    Tokenizer,
    holds_arrays,
    rows_in,
    texts_in,
)
from fuser.fusing.sampling.models import Models
from fuser.fusing.sampling.runner import CALL_TOKENS, Row, Runner, row_at
from fuser.fusing.sampling.writing import PIECE, Decoder, Style, Texts, decoding
from fuser.run.inputs.feeds import Feed, Feeder
from fuser.run.inputs.sizing import StepSizes
from matchers.interface.pairs import Pair

T = TypeVar("T")

_SPARE = 4
"""The texts for the probes."""
_PROBE_TOKENS, _MOST_PIECES, _MOST_LOGITS = 128, 160, 1 << 27
_MOST_PROMPTS, _ANSWERED_TOKENS = 96, 4096
_SILENT = part(None, 0, 1)


@dataclass(frozen=True)
class Drawn:
    source: Source = "made-up"
    calibration: Calibration | None = None
    held_out: Sequence[Feed] = ()
    notes: Sequence[str] = ()


class Sampler:
    """Raises FuserError at once where `--calibrate` cannot be followed."""

    def __init__(self, models: Models) -> None:
        self.models, options = models, models.options(next(iter(models)))
        self._rows: dict[str, Rows] = {}
        self._texts: dict[str, Text] = {}
        self._answered: dict[str, tuple[Source, list[Row], list[Texts], int]] = {}
        given = options.calibrate
        self._is_asked = given not in (None, "none")
        self.calibrates = self._is_asked or (given is None and options.quantize != "int8")
        if given == "self":
            if not any(models[name].writes or echoing(models, name) for name in models):
                raise FuserError(
                    "--calibrate self needs a decoder that takes tokens and gives logits; "
                    "name a .txt or an .npz file of samples"
                )
        elif given is not None and holds_arrays(Path(given)):
            self._rows = rows_in(Path(given), models)
        elif given is not None and self._is_asked:
            self._texts = texts_in(Path(given), models)

    def draw(self, name: str, progress: Progress) -> Drawn:
        """The samples that guide quantizing, if there are any, and the others that were drawn with them."""
        runner = self.models[name]
        try:
            rows = self._rows_of(name, progress)
            if not rows.samples:
                return Drawn(notes=self._advice(name))
            samples = _shuffled(self._calls(name, rows.samples))
            probes = samples if self._steps(name) else _probes(runner, rows.probes or rows.samples)
            inputs = ([feed.arrays for feed in each] for each in (samples, probes[: 2 * _SPARE]))
            calibration = Calibration(next(inputs), next(inputs), runner.outputs, runner.gives_logits)
            return Drawn(rows.source, calibration, self._for_loss(name, rows), rows.notes)
        except SAMPLE_ERRORS as error:
            if self._is_asked:
                raise FuserError(f"--calibrate: {error}") from error
            return Drawn(notes=[f"--calibrate self failed, so no samples guided the rounding: {error}"])

    def held_out(self, name: str, drawn: Drawn, result: Runner) -> Drawn:
        """Those for the loss. A large decoder's, if it has none yet, are written by the result."""
        runner = self.models[name]
        if self.models.options(name).inputs is not None and not self.models.pair(name):
            return Drawn("inputs", held_out=self._made_up(name))
        if drawn.held_out:
            return drawn
        with suppress(FuserError):
            if runner.is_large and runner.writes:
                with decoding(result) as decoder:
                    own = self._write(name, 16, HELD_OUT_TOKENS // 16, _SILENT, range(0), decoder)
                rows = Rows("self", held_out=own)
            else:
                rows = self._rows_of(name, _SILENT)
            if rows.held_out:
                return Drawn(rows.source, held_out=self._for_loss(name, rows))
        return Drawn(held_out=self._made_up(name))

    def _rows_of(self, name: str, progress: Progress) -> Rows:
        """An encoder's are kept for its decoders."""
        if pair := self.models.pair(name):
            return self._for_answerer(pair, progress)
        if name not in self._rows:
            self._rows[name] = self._new_rows(name, progress)
        return self._rows[name]

    def _new_rows(self, name: str, progress: Progress) -> Rows:
        runner, text = self.models[name], self._texts.get(name)
        # At equal tokens, many short texts guide the rounding better than a few long ones.
        count, length, held = (16, 32, _SPARE) if runner.is_tiny else (64, 128, 2 * _SPARE)
        count *= self.calibrates
        if runner.writes:
            wanted = count + _SPARE * self.calibrates
            rows = text.for_decoder(runner, length, wanted) if text else Rows("self")
            found = [*rows.samples]
            if lacking := wanted - len(found) + (0 if text else held):
                straying = range(2, count - len(found), 3)
                write = partial(self._write, name, lacking, length, progress, straying)
                found += self.models.decode(name, write)
            return Rows(rows.source, found[:count], rows.held_out or found[wanted:], found[count:wanted])
        if text:
            return text.for_encoder(runner, 32 if runner.is_tiny else 256)
        if pair := echoing(self.models, name):
            found = echoes(self.models, pair, held + count, length // 2, progress)
            return Rows("self", found[held:], found[:held])
        return Rows("made-up")

    def _write(
        self, name: str, count: int, length: int, progress: Progress, straying: range, decoder: Decoder
    ) -> list[Row]:
        """A text begins as the tokenizer would begin it, if there is one. Some models need that token."""
        runner, start = self.models[name], list[int]()
        with suppress(FuserError):
            start = Tokenizer(path).before if (path := self.models.beside(name, TOKENIZER)) else []
        style = Style([token for token in start if token < runner.words], straying=straying)
        if runner.interface.is_decoder:
            return list(map(runner.row, decoder.write([{}] * count, length, style, progress)))
        length = runner.longest(length)
        each = max(min(-(-length // PIECE), _MOST_PIECES // count), 1)
        pieces = decoder.write([{}] * (count * each), min(length, PIECE), style, progress)
        texts = (np.concatenate(pieces[number::count])[:length] for number in range(count))
        return [runner.row(np.resize(text, runner.length(len(text)))) for text in texts]

    def _for_answerer(self, pair: Pair, progress: Progress) -> Rows:
        """All decoders of one encoder get the same texts."""
        if pair.encoder not in self._answered:
            rows, encoder = self._rows_of(pair.encoder, part(progress, 0, 0.3)), self.models[pair.encoder]
            prompts = _few(rows.held_out, encoder)[: 4 * _SPARE]
            if not prompts:
                feeds = self._made_up(pair.encoder)
                prompts = [row_at(x.arrays, n) for x in feeds for n in range(x.sizes.batch)][:_SPARE]
            held, prompts = len(prompts), prompts + _shuffled(rows.samples)[:_MOST_PROMPTS]
            length = 16 if encoder.is_tiny else min(_ANSWERED_TOKENS // len(prompts), 128)
            texts = answers(self.models, pair.encoder, prompts, length, part(progress, 0.3, 1))
            self._answered[pair.encoder] = rows.source, prompts[: len(texts)], texts, held
        source, prompts, texts, held = self._answered[pair.encoder]
        states, row = encoded(self.models, pair, prompts), self.models[pair.step].row
        found = [state | row(text) for state, text in zip(states, texts, strict=False)]
        held = min(held, max(len(found) // 4, 1)) if held < len(prompts) else held
        return Rows(source, found[held:], found[:held])

    def _calls(self, name: str, rows: Sequence[Row], tokens: int = CALL_TOKENS) -> list[Feed]:
        if rows and self._steps(name):
            return self.models.decode(name, lambda decoder: decoder.record(rows), as_it_is=True)
        return self.models[name].calls(rows, tokens)

    def _for_loss(self, name: str, rows: Rows) -> list[Feed]:
        """Where the result will take a token at a time, a batch saves steps. Elsewhere it costs memory."""
        tokens = HELD_OUT_TOKENS if self.models.options(name).last_logits else HELD_OUT_TOKENS // 4
        return self._calls(name, _few(rows.held_out, self.models[name]), tokens)

    def _steps(self, name: str) -> bool:
        """Whether its samples are single steps. A decoder that was traced for those may see later tokens."""
        runner, pair = self.models[name], self.models.pair(name)
        if pair and pair.first != pair.step:
            return not runner.is_causal
        is_given = not pair and self._rows.get(name, Rows("self")).source == "inputs"
        return bool(pair or runner.writes) and not is_given and runner.length(8) == 1

    def _made_up(self, name: str) -> list[Feed]:
        """Around the shapes and arrays that `--check` was given, if any."""
        runner, options = self.models[name], self.models.options(name)
        if options.input_shapes is not None or options.inputs is not None:
            feeder = Feeder(runner.measured, options.input_shapes, options.inputs)
            return [feeder.feed(StepSizes(1, 16), zeros=runner.zeros)]
        if runner.tokens is None and not runner.interface.is_decoder:
            return [runner.feed({}, StepSizes(2, 32), seed=seed) for seed in range(2)]
        sizes = StepSizes(2, runner.longest(32 if runner.is_tiny else 128))
        return [runner.feed({}, sizes, seed=seed) for seed in range(4)]

    def _advice(self, name: str) -> list[str]:
        """The summary itself suggests a file."""
        runner = self.models[name]
        if runner.words and runner.content and not self.models.pair(name):
            return ["--calibrate: this decoder gets samples from its encoder, if you fuse their folder"]
        return ["--calibrate has no samples for this model, so none guided the rounding"] * self._is_asked


def _probes(runner: Runner, rows: Sequence[Row]) -> list[Feed]:
    rows, tokens = _shuffled(rows)[: 8 * _SPARE], runner.tokens
    if tokens and runner.words and runner.length(_PROBE_TOKENS) <= _PROBE_TOKENS:
        rows = [runner.row(x[tokens.name][0, :_PROBE_TOKENS]) if [*x] == [tokens.name] else x for x in rows]
    return _shuffled(runner.calls(rows, _PROBE_TOKENS))


def _few(rows: Sequence[Row], runner: Runner) -> list[Row]:
    """Enough to measure the loss on. The logits of a large vocabulary take a megabyte a token."""
    rows, room = _shuffled(rows), min(HELD_OUT_TOKENS, _MOST_LOGITS // max(runner.words, 1))
    return rows[: 1 + int(np.searchsorted(np.cumsum([runner.cost(row) for row in rows]), room))]


def _shuffled(items: Sequence[T]) -> list[T]:
    return [items[index] for index in np.random.default_rng(0).permutation(len(items))]
