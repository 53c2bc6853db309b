"""How near an encoder's results stay to the float model's, on real inputs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from benchmarks.models.hub import cached
from benchmarks.models.samples import Samples
from benchmarks.race.contenders import Options, Source
from benchmarks.race.running import OnnxModel
from benchmarks.race.speech import PROMPT, Speech
from fuser.run.engine import Arrays


class Encoder(Protocol):
    def run(self, feed: Arrays) -> Arrays: ...


@dataclass(frozen=True)
class Similarity:
    """Of each text's mean over its real tokens, or else of each position."""

    reference: Source
    samples: Samples

    @property
    def heading(self) -> str:
        return "cosine to the float model: mean (least)"

    def prepare(self, options: Options) -> Path:
        def write(output: Path) -> None:
            np.save(output, self._vectors(OnnxModel(self.reference.find(options), options.threads)))

        return cached(options.folder / "made" / f"{self.reference.name}-{self.samples.name}.npy", write)

    def of(self, model: Any, options: Options) -> str:
        cosines = (self._vectors(model) * np.load(self.prepare(options))).sum(-1)
        return f"{cosines.mean():.5f} ({cosines.min():.4f})"

    def _vectors(self, model: Encoder) -> NDArray[np.float64]:
        feed = self.samples.held_out()
        states = _states(model, feed).astype(np.float64)
        if "attention_mask" in feed:
            states = (states * feed["attention_mask"][..., None]).sum(1)
        return np.asarray(states / np.linalg.norm(states, axis=-1, keepdims=True))


@dataclass(frozen=True)
class Heard:
    """What the float decoder makes of an encoder's result, when it is given the right tokens so far."""

    decoder: Source
    speech: Speech

    @property
    def heading(self) -> str:
        return "tokens that change"

    def prepare(self, options: Options) -> None:
        self.speech.recorded(options)

    def of(self, model: Any, options: Options) -> str:
        features, tokens = self.speech.recorded(options)
        states = _states(model, {"input_features": features})
        decoder = OnnxModel(self.decoder.find(options), options.threads)
        feed = {"input_ids": np.array([tokens[:-1]], np.int64), "encoder_hidden_states": states}
        heard = decoder.run(feed, ["logits"])["logits"][0].argmax(-1)
        changed = (heard != tokens[1:])[len(PROMPT) - 1 :]
        return f"{changed.sum()} of {changed.size}"


def _states(model: Encoder, feed: Arrays) -> NDArray[Any]:
    return next(iter(model.run(feed).values()))
