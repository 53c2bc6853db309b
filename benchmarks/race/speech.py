"""Whole transcriptions by whisper-tiny, from the features of spoken text to its tokens."""

import difflib
import importlib
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from timeit import timeit
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fuser
from benchmarks.measuring import Seconds, interleave, print_table
from benchmarks.models import hub
from benchmarks.models.samples import spoken
from benchmarks.race.contenders import Contender, Fusion, Measurement, Options, Source, excused
from benchmarks.race.quality import tokenizer_of
from benchmarks.race.speed import Goal, print_goals

Features = NDArray[np.float32]
Transcribe = Callable[[Features, int], Sequence[int]]
"""Gives the tokens for some features and a number of beams."""

PROMPT = [50258, 50259, 50359, 50363]  # transcribe English, without timestamps
_END = 50257  # Every token from here on is special.
_MAX_LENGTH = 448


@dataclass(frozen=True)
class Speech:
    """A column of the race."""

    title: str
    text: str
    beams: int

    def __str__(self) -> str:
        return f"{self.title}, {'greedy' if self.beams == 1 else f'{self.beams} beams'}"

    def recorded(self, options: Options) -> tuple[Features, list[int]]:
        """Its features, and the tokens that the float model gives for them in transformers."""
        name = f"{self.title.replace(' ', '-')}-{self.beams}.npz"
        with np.load(hub.cached(options.folder / "made" / name, self._record)) as saved:
            return saved["features"], saved["tokens"].tolist()

    def _record(self, output: Path) -> None:
        import torch
        import transformers

        features = spoken([self.text])
        model = transformers.WhisperForConditionalGeneration.from_pretrained(hub.WHISPER)
        # Whisper's own `generate` would also suppress tokens, which no contender does.
        model.generation_config = transformers.GenerationConfig(
            pad_token_id=_END,
            max_length=_MAX_LENGTH,
            num_beams=self.beams,
            decoder_start_token_id=PROMPT[0],
            eos_token_id=_END,
        )
        tokens = transformers.GenerationMixin.generate(
            model, torch.tensor(features), decoder_input_ids=torch.tensor([PROMPT])
        )
        np.savez(output, features=features, tokens=tokens[0])


@dataclass(frozen=True)
class Genai:
    """A folder in onnxruntime-genai, with the settings of its own config."""

    name: str
    source: Source
    fusion: Fusion | None = None

    def path(self, options: Options) -> Path:
        if self.fusion is None:
            return self.source.find(options)
        folder = options.folder / "fused" / f"{self.source.name}-{self.fusion.name}"
        if not folder.exists():
            print(f"fusing {folder.name}", file=sys.stderr)
            folder.parent.mkdir(parents=True, exist_ok=True)
            fuser.fuse(self.source.find(options), folder, genai=True, **self.fusion.keywords)
        return folder

    def load(self, options: Options) -> Transcribe:
        genai = _package("onnxruntime_genai")
        config = genai.Config(str(self.path(options)))
        described = json.loads((self.path(options) / "genai_config.json").read_text())["model"]
        for part in ("encoder", "decoder"):
            # An overlay replaces all of the encoder's options, which are the decoder's if it has none.
            own = (described["decoder"] | described[part])["session_options"]
            own = own | {"intra_op_num_threads": options.threads}
            config.overlay(json.dumps({"model": {part: {"session_options": own}}}))
        model = genai.Model(config)

        def transcribe(features: Features, beams: int) -> Any:
            search = genai.GeneratorParams(model)
            search.set_search_options(num_beams=beams, max_length=_MAX_LENGTH)
            generator = genai.Generator(model, search)
            generator.set_model_input(described["encoder"]["inputs"]["audio_features"], features)
            generator.append_tokens(np.array([PROMPT], np.int32))
            while not generator.is_done():
                generator.generate_next_token()
            return generator.get_sequence(0).tolist()

        return transcribe


class CTranslate2:
    name = "ctranslate2-int8"

    def path(self, options: Options) -> Path:
        def convert(output: Path) -> None:
            converter = _package("ctranslate2").converters.TransformersConverter(hub.WHISPER)
            converter.convert(str(output), quantization="int8")

        return hub.cached(options.folder / "made" / f"whisper-{self.name}", convert)

    def load(self, options: Options) -> Transcribe:
        package = _package("ctranslate2")
        model = package.models.Whisper(
            str(self.path(options)), compute_type="int8", intra_threads=options.threads
        )

        def transcribe(features: Features, beams: int) -> Any:
            (result,) = model.generate(
                package.StorageView.from_array(features),
                [PROMPT],
                beam_size=beams,
                max_length=_MAX_LENGTH,
                suppress_blank=False,
                suppress_tokens=[],
            )
            return result.sequences_ids[0]

        return transcribe


@dataclass(frozen=True)
class Transcriptions(Measurement[Contender[Transcribe]]):
    workloads: Sequence[Speech]
    goals: Sequence[Goal]

    def prepare(self, chosen: Sequence[Contender[Transcribe]], options: Options) -> None:
        for speech in self.workloads:
            speech.recorded(options)

    def run(self, chosen: Sequence[Contender[Transcribe]], options: Options) -> None:
        loaded = {}
        for contender in chosen:
            with excused(contender.name):
                loaded[contender.name] = contender.load(options)
        timings: dict[Speech, Seconds] = {}
        rows = {name: [name] for name in loaded}
        for speech in self.workloads:
            features, wanted = speech.recorded(options)
            calls = {name: partial(each, features, speech.beams) for name, each in loaded.items()}
            words = {name: self._words(call()) for name, call in calls.items()}  # which also warms them up
            turns = {name: partial(timeit, call, number=1) for name, call in calls.items()}
            timings[speech] = interleave(turns, options.rounds)
            for name, seconds in timings[speech].items():
                agreement = _agreement(words[name], self._words(wanted))
                rows[name].append(f"{median(seconds) * 1e3:,.0f} ms, {agreement}")
        print("### whisper-tiny: the time of a transcription, and its words against the float model's\n")
        print_table(["contender", *map(str, timings)], rows.values())
        print_goals(self.goals, timings)

    def _words(self, tokens: Sequence[int]) -> list[str]:
        return str(tokenizer_of(self.source).decode([token for token in tokens if token < _END])).split()


def _agreement(words: list[str], wanted: list[str]) -> str:
    """A change of case or of punctuation counts too."""
    edits = difflib.SequenceMatcher(None, wanted, words, autojunk=False).get_opcodes()
    wrong = sum(max(i - h, k - j) for kind, h, i, j, k in edits if kind != "equal")
    return f"{wrong} of {len(wanted)} differ" if wrong else "same"


def _package(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise hub.MissingError(f"it needs {error.name}: pip install '.[speech]'") from error
