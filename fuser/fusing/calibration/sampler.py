"""Chooses where each model's samples come from, and draws them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from fuser import io
from fuser.contracts.calibration import Calibration
from fuser.contracts.passes import Progress
from fuser.errors import FuserError, shown
from fuser.fusing.calibration.files import (
    HELD_OUT_TOKENS,
    Rows,
    Text,
    Tokenizer,
    read_samples,
    read_text,
    rows_of,
)
from fuser.fusing.calibration.quick import quick_copy
from fuser.fusing.calibration.runner import Row, Runner, alike
from fuser.fusing.calibration.writing import Style, decoding
from fuser.fusing.genai.checkpoint import CONFIG, GENERATION, TOKENIZER, JsonFile
from fuser.fusing.options import Options
from fuser.fusing.progress import part
from fuser.run.inputs.feeds import Feed, Feeder
from fuser.run.inputs.sizing import StepSizes
from fuser.run.measured import MeasuredModel
from matchers.interface.inputs import InputKind
from matchers.interface.pairs import Outline, Pair, pair_of, pairs_among

T = TypeVar("T")

_TINY_BYTES, _LARGE_BYTES = 8e6, 256e6
_SPARE, _PROBE_TOKENS = 4, 128
_PIECE = 24
"""Without a cache a text's cost is its length squared, so it is joined from pieces of this many tokens."""
_MOST_PROMPTS, _MOST_ENCODED_BYTES, _PROMPTED_TOKENS = 96, 6e8, 4096


@dataclass(frozen=True)
class Drawn:
    source: Literal["self", "text", "inputs", "made-up"]
    calibration: Calibration | None = None
    held_out: Sequence[Feed] = ()
    notes: Sequence[str] = ()


class Sampler:
    """The models' names lead from `root`. Raises FuserError at once where `--calibrate` cannot be followed."""

    def __init__(
        self, models: Mapping[str, tuple[io.Loadable, Options]], root: Path | None, scratch: Path
    ) -> None:
        self._models = {name: model for name, (model, _) in models.items()}
        self._options = {name: options for name, (_, options) in models.items()}
        self._root, self.scratch, options = root, scratch, next(iter(self._options.values()))
        self._runners: dict[str, Runner] = {}
        self._writers: dict[str, bool] = {}
        self._drawn: dict[str, Rows] = {}
        self._written: dict[str, Rows] = {}
        self._texts: dict[str, Text] = {}
        given = options.calibrate
        self._is_asked = given not in (None, "none")
        self.calibrates = self._is_asked or (given is None and options.quantize != "int8")
        if given == "self":
            if not any(self._writes(name) or self._echo(name) for name in models):
                raise FuserError(
                    "--calibrate self needs a decoder that takes tokens and gives logits; "
                    "name a .txt or an .npz file of samples"
                )
        elif given is not None and self._is_asked:
            (self._read_arrays if Path(given).suffix.lower() == ".npz" else self._read_text)(Path(given))

    def runner(self, name: str) -> Runner:
        if name not in self._runners:
            copy = self.scratch / f"{len(self._runners)}.onnx"
            self._runners[name] = Runner(MeasuredModel(self._models[name], "the model", copy))
        return self._runners[name]

    def draw(self, name: str, progress: Progress) -> Drawn:
        """The samples that guide quantizing, if any do, and the others that were drawn with them."""
        if not self.calibrates:
            return Drawn("made-up")
        try:
            rows = self._rows(name, progress)
            if rows.source == "made-up" or not rows.samples:
                return Drawn("made-up", notes=[f"--calibrate would lower the loss {self._advice(name)}"])
            runner, samples = self.runner(name), _shuffled(self._calls(name, rows.samples))
            probes = samples[:_SPARE]
            if self._takes_prompts(name):
                probes = self._probes(runner, rows.probes or _shuffled(rows.samples))
            inputs = ([feed.arrays for feed in each] for each in (samples, probes))
            calibration = Calibration(next(inputs), next(inputs), runner.outputs, runner.gives_logits)
            return Drawn(rows.source, calibration, self._calls(name, _few(rows.held_out, runner)), rows.notes)
        except FuserError as error:
            if self._is_asked:
                raise FuserError(f"--calibrate: {error}") from error
            return Drawn(
                "made-up", notes=[f"--calibrate self failed, so no samples guided the rounding: {error}"]
            )

    def held_out(self, name: str, result: Runner) -> Drawn:
        """For a model that has none from `draw`. A large decoder's are written by the result, which is quick."""
        runner, silent = self.runner(name), part(None, 0, 1)
        if self._options[name].inputs is not None and not self._pair(name):
            return Drawn("inputs", held_out=_made_up(runner, self._options[name]))
        with suppress(FuserError):
            if self._writes(name) and runner.size > _LARGE_BYTES and name not in self._drawn:
                rows = Rows("self", held_out=self._write(name, result, 16, HELD_OUT_TOKENS // 16, silent))
            else:
                rows = self._rows(name, silent)
            if rows.held_out:
                return Drawn(rows.source, held_out=self._calls(name, _few(rows.held_out, runner)))
        return Drawn("made-up", held_out=_made_up(runner, self._options[name]))

    def _read_arrays(self, path: Path) -> None:
        arrays = read_samples(path)
        inputs = {name: self.runner(name).interface.inputs for name in self._models}
        if unknown := sorted(arrays.keys() - {x.name for each in inputs.values() for x in each}):
            known = dict.fromkeys(x.name for each in inputs.values() for x in each if not x.state)
            raise FuserError(
                f"{shown(path)}: {unknown[0]!r} is no input; there are {', '.join([*known][:8])}"
            )
        for name in (name for name in self._models if not self._pair(name)):
            given = [x for x in inputs[name] if x.name in arrays and arrays[x.name].ndim]
            if any(x.kind not in (InputKind.MASK, InputKind.POSITIONS) for x in given):
                runner = self.runner(name)
                try:
                    self._drawn[name] = rows = rows_of(arrays, runner)
                    longest = max(rows.samples, key=lambda row: sum(x.size for x in row.values()))
                    runner.run(runner.calls([longest]), runner.outputs)
                except FuserError as error:
                    raise FuserError(f"{shown(path)}: {error}") from error
        if not self._drawn:
            raise FuserError(f"{shown(path)}: this file has no samples of an input such as tokens or images")

    def _read_text(self, path: Path) -> None:
        text = read_text(path)
        for name in (name for name in self._models if self._reads_text(name) and not self._pair(name)):
            if (tokenizer := self._beside(name, TOKENIZER)) is None:
                raise FuserError(
                    f"--calibrate: a text needs the model's {TOKENIZER}, and there is none beside the model; "
                    "put it there, or give the tokens in an .npz file"
                )
            self._texts[name] = Text.of(path, text, Tokenizer(tokenizer), self.runner(name))
        if not self._texts:
            raise FuserError("--calibrate: a text needs a model that takes only tokens; name an .npz file")

    def _rows(self, name: str, progress: Progress) -> Rows:
        if name not in self._drawn:
            self._drawn[name] = self._new_rows(name, progress)
        return self._drawn[name]

    def _new_rows(self, name: str, progress: Progress) -> Rows:
        runner, text = self.runner(name), self._texts.get(name)
        count, length = (16, 32) if runner.size < _TINY_BYTES else (32, 256)
        if pair := self._pair(name):
            return self._prompted(pair, progress)
        if self._writes(name):
            rows = text.for_decoder(runner, length, count + _SPARE) if text else Rows("self")
            wanted = count + _SPARE if self.calibrates else 0
            lacking = wanted - len(rows.samples) + _SPARE * (not text)
            own = (
                self._quickly(name, lambda x: self._write(name, x, lacking, length, progress))
                if lacking
                else []
            )
            kept = [*rows.samples, *own[: wanted - len(rows.samples)]]
            probes, samples = kept[count:], kept[:count]
            return Rows(rows.source, samples, rows.held_out or own[-_SPARE:], probes)
        if text:
            return text.for_encoder(runner, length)
        if pair := self._echo(name):
            return self._echoed(pair, min(length, 64), progress)
        return Rows("made-up")

    def _write(self, name: str, writer: Runner, count: int, length: int, progress: Progress) -> list[Row]:
        """Texts of a decoder that reads nothing else. Gemma's, for one, are noise without their first token."""
        start: Sequence[int] = ()
        with suppress(FuserError):
            start = Tokenizer(path).before if (path := self._beside(name, TOKENIZER)) else ()
        runner, style = self.runner(name), Style([x for x in start if x < writer.words])
        with decoding(writer) as decoder:
            if runner.interface.is_decoder:
                return decoder.write([{}] * count, length, style, 0, progress)
            length = runner.longest(length)
            pieces = -(-length // _PIECE)
            rows = decoder.write([{}] * min(count * pieces, 128), min(length, _PIECE), style, 0, progress)
        (key,), each = rows[0], max(len(rows) // count, 1)
        joined = [np.concatenate([x[key] for x in rows[n * each :][:each]], 1) for n in range(count)]
        return [{key: np.resize(x, (1, runner.length(min(x.size, length))))} for x in joined]

    def _prompted(self, pair: Pair, progress: Progress) -> Rows:
        """All decoders of one encoder get the same texts, which the quickest of them writes."""
        if pair.encoder not in self._written:
            source, encoder = self._rows(pair.encoder, part(progress, 0, 0.2)), self.runner(pair.encoder)
            held_out = _few(source.held_out, encoder)[:16]
            if not held_out:
                feeds = _made_up(encoder, self._options[pair.encoder])
                held_out = [_row(x.arrays, n) for x in feeds for n in range(x.sizes.batch)][:_SPARE]
            samples = _shuffled(source.samples)[:_MOST_PROMPTS] if self.calibrates else []
            length = 16 if encoder.size < _TINY_BYTES else _PROMPTED_TOKENS // max(len(samples), 32)
            written = self._answers(pair.encoder, [*held_out, *samples], length, part(progress, 0.2, 1))
            self._written[pair.encoder] = Rows(
                source.source, written[len(held_out) :], written[: len(held_out)]
            )
        rows = self._written[pair.encoder]
        tokens, found = self.runner(pair.step).tokens, [*rows.held_out, *rows.samples]
        assert tokens is not None
        states = self._encoded(pair, [{x: y for x, y in row.items() if x} for row in found])
        whole = [state | {tokens.name: row[""]} for state, row in zip(states, found, strict=False)]
        return Rows(rows.source, whole[len(rows.held_out) :], whole[: len(rows.held_out)])

    def _answers(self, encoder: str, prompts: Sequence[Row], length: int, progress: Progress) -> list[Row]:
        """The first of the encoder's samples, each with the decoder's text under an empty name."""
        pair = next(x for x in self._pairs if x.encoder == encoder)
        states = [x | {"": np.array([n])} for n, x in enumerate(self._encoded(pair, prompts))]
        length = length if self.runner(pair.step).interface.is_decoder else min(length, _PIECE)

        def write(writer: Runner) -> list[Row]:
            with decoding(writer) as decoder:
                return decoder.write(states, length, self._style(pair.step), 0, progress)

        written = sorted(self._quickly(pair.step, write), key=lambda row: int(row[""][0]))
        tokens = self.runner(pair.step).tokens
        assert tokens is not None
        return [prompt | {"": row[tokens.name]} for prompt, row in zip(prompts, written, strict=False)]

    def _echoed(self, pair: Pair, length: int, progress: Progress) -> Rows:
        """An encoder of text reads what its decoder wrote: first about random tokens, then about that."""
        encoder = self.runner(pair.encoder)
        assert encoder.tokens is not None
        name, length = encoder.tokens.name, encoder.longest(length)
        count = _SPARE + (0 if not self.calibrates else 16 if encoder.size < _TINY_BYTES else 64)
        texts = np.random.default_rng(0).integers(
            0, self.runner(pair.step).words, (count, 1, encoder.length(4))
        )
        rows, after = [{name: text} for text in texts], list(self._style(pair.step).banned[:1])
        for number in range(2):
            answers = self._answers(pair.encoder, rows, length, part(progress, number / 2, (number + 1) / 2))
            ended = ([*row[""][0, 1:], *after] for row in answers)
            rows = [{name: np.resize(text, (1, encoder.length(len(text))))} for text in ended]
        return Rows("self", rows[_SPARE:], rows[:_SPARE])

    def _encoded(self, pair: Pair, rows: Sequence[Row]) -> list[Row]:
        """What the decoder of the steps reads, for as many of the encoder's samples as memory allows."""
        found = self._states(pair, rows[:1])
        size = sum(array.nbytes for array in found[0].values())
        return found + self._states(pair, rows[1 : max(int(_MOST_ENCODED_BYTES / size), 2 * _SPARE)])

    def _states(self, pair: Pair, rows: Sequence[Row]) -> list[Row]:
        encoder, first, step = map(self.runner, (pair.encoder, pair.first, pair.step))
        groups = alike([row | {"": np.array([n])} for n, row in enumerate(rows)])
        batches = [x for group in groups for x in encoder.batches(group, 1 if encoder.content else 8)]
        feeds = list(map(encoder.feed, batches))
        outputs = encoder.run(feeds, sorted(set(pair.encoded.values()))) if feeds else []
        states = [
            {x: given[y] for x, y in pair.encoded.items()}
            | {x: feed.arrays[y] for x, y in pair.masks.items()}
            for feed, given in zip(feeds, outputs, strict=True)
        ]
        if states and (cross := {x: y for x, y in pair.started.items() if x in step.content}):
            outputs = first.run(list(map(first.feed, states)), sorted(cross.values()))
            states = [x | {y: z[cross[y]] for y in cross} for x, z in zip(states, outputs, strict=True)]
        taken = {x.name for x in step.interface.inputs}
        found = {
            int(number): _row({x: y for x, y in state.items() if x in taken}, n)
            for batch, state in zip(batches, states, strict=True)
            for n, number in enumerate(batch[""])
        }
        return [found[number] for number in range(len(rows))]

    def _quickly(self, name: str, work: Callable[[Runner], T], *, as_it_is: bool = False) -> T:
        """By the first that can of the model itself, if it is small, and of its int8 copies."""
        runner, refusals = self.runner(name), []
        changes: list[Mapping[str, Any] | None] = [None] if runner.size <= _LARGE_BYTES else []
        if not (changes or as_it_is or runner.content):
            if runner.interface.is_decoder:
                changes.append({"shared_cache": True, "cache_type": "float16"})
            elif runner.length(1) == 1:
                changes.append({"last_logits": True})
        for change in [*changes, {}]:
            try:
                if change is None:
                    return work(runner)
                with quick_copy(self._models[name], self._options[name], change, self.scratch) as copy:
                    return work(copy)
            except FuserError as error:
                refusals.append(error)
        raise refusals[-1 if changes != [None] else 0]

    def _calls(self, name: str, rows: Sequence[Row]) -> list[Feed]:
        if not rows or self._takes_prompts(name):
            return self.runner(name).calls(rows)

        def record(writer: Runner) -> list[Feed]:
            with decoding(writer) as decoder:
                return decoder.record(rows)

        return self._quickly(name, record, as_it_is=True)

    def _probes(self, runner: Runner, rows: Sequence[Row]) -> list[Feed]:
        tokens = runner.tokens.name if runner.tokens else ""
        if runner.words and runner.length(_PROBE_TOKENS) <= _PROBE_TOKENS:
            rows = [x | {tokens: x[tokens][:, :_PROBE_TOKENS]} if set(x) == {tokens} else x for x in rows]
        return _shuffled(runner.calls(rows[:32], _PROBE_TOKENS))[: 2 * _SPARE]

    def _takes_prompts(self, name: str) -> bool:
        """If not, its samples are single steps. A decoder that was traced for those may hide no later token."""
        runner, pair = self.runner(name), self._pair(name)
        if not (pair or self._writes(name)) or (self._drawn[name].source == "inputs" and not pair):
            return True
        if pair and pair.first != pair.step and name not in self._writers:
            self._writers[name] = False
            with suppress(FuserError):
                self._writers[name] = runner.is_causal({})
        return self._writers[name] if pair and pair.first != pair.step else runner.length(8) > 1

    def _reads_text(self, name: str) -> bool:
        return self.runner(name).tokens is not None and not self.runner(name).content

    def _writes(self, name: str) -> bool:
        """Without a cache, only a run tells a decoder from a model that fills in hidden words."""
        runner = self.runner(name)
        if not (self._reads_text(name) and runner.words):
            return False
        if name not in self._writers:
            self._writers[name] = runner.interface.is_decoder or runner.is_causal({})
        return self._writers[name]

    def _echo(self, name: str) -> Pair | None:
        """Where this is the encoder, and reads the words that its decoder writes."""
        pair, tokens = next((x for x in self._pairs if x.encoder == name), None), self.runner(name).tokens
        is_alike = pair and tokens and self._reads_text(name) and tokens.rows == self.runner(pair.step).words
        return pair if is_alike else None

    @cached_property
    def _pairs(self) -> list[Pair]:
        """One for each decoder that has an encoder here. Those with a cache come first."""
        if len(self._models) < 2:
            return []
        outlines = {name: Outline.of(self.runner(name).interface) for name in self._models}
        others = (pair_of(name, outlines) for name in outlines if not outlines[name].is_decoder)
        return [x for x in (*pairs_among(outlines), *filter(None, others)) if self.runner(x.step).words]

    def _pair(self, name: str) -> Pair | None:
        return next((pair for pair in self._pairs if pair.step == name), None)

    def _style(self, name: str) -> Style:
        """An answer ends after a few words, unless its last token is forbidden."""
        paths = filter(None, (self._beside(name, each) for each in (GENERATION, CONFIG)))
        with suppress(FuserError):
            for config in map(JsonFile.of, paths):
                start, words = config.wholes("decoder_start_token_id")[:1], self.runner(name).words
                if start and 0 <= start[0] < words:
                    return Style(start, True, [x for x in config.wholes("eos_token_id") if 0 <= x < words])
        return Style()

    def _beside(self, name: str, file: str) -> Path | None:
        """In the model's folder, or up to the folder above all: a hub's repository keeps models in onnx/."""
        if self._root is None:
            return None
        folders = [self._root / each for each in Path(name).parents]
        if self._root.absolute().name == "onnx":
            folders.append(self._root.absolute().parent)
        return next((each / file for each in folders if (each / file).is_file()), None)

    def _advice(self, name: str) -> str:
        runner, pair = self.runner(name), self._pair(name)
        if self._reads_text(pair.encoder if pair else name):
            return "with a page of text in a .txt file"
        if not pair and (runner.interface.of_kind(InputKind.ENCODED) or runner.words):
            return "on the whole folder, where this decoder gets its samples from the encoder"
        return f"with real inputs{' of the encoder' * bool(pair)} in an .npz file"


def _made_up(runner: Runner, options: Options) -> list[Feed]:
    """About as many rows of the outputs as real ones would give, or what `--check` was given."""
    if options.input_shapes is not None or options.inputs is not None:
        given = Feeder(runner.measured, options.input_shapes, options.inputs)
        feed = given.feed(StepSizes(1, 16), zeros=runner.interface.presents.keys() - runner.content)
        return [feed]
    tokens = 32 if runner.size < _TINY_BYTES else 128
    is_text = runner.tokens is not None or runner.interface.is_decoder
    sizes = StepSizes(2, runner.longest(tokens) if is_text else 32)
    return [runner.feed({}, sizes, seed=seed) for seed in range(4 if is_text else 2)]


def _few(rows: Sequence[Row], runner: Runner) -> list[Row]:
    """Enough to measure the loss on. The logits of a large vocabulary take a megabyte a token."""
    room, found = min(HELD_OUT_TOKENS, (1 << 27) // max(runner.words, 1)), []
    for row in _shuffled(rows):
        found.append(row)
        text = row.get(runner.tokens.name) if runner.tokens else None
        if (
            room := room - (max(x.size for x in row.values()) // 1024 + 1 if text is None else text.size)
        ) <= 0:
            break
    return found


def _row(arrays: Row, index: int) -> Row:
    return {name: array[index : index + 1] if array.ndim else array for name, array in arrays.items()}


def _shuffled(items: Sequence[T]) -> list[T]:
    return [items[index] for index in np.random.default_rng(0).permutation(len(items))]
