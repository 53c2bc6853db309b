"""Runs of several models, of which later ones take what earlier ones gave.

The processes whose memory `bench` reports import this, so it imports neither onnx nor onnx-ir.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fuser.run.engine import Arrays, Engine, SessionSettings, Shared


@dataclass(frozen=True)
class Call:
    model: str
    arrays: Arrays
    shared: Shared = field(default_factory=dict)
    takes: Mapping[str, tuple[int, str]] = field(default_factory=dict)
    """Inputs, each with an earlier call's number and output. One that is in `arrays` too is a buffer."""

    def feed(self, earlier: Sequence[Arrays]) -> Arrays:
        feed = dict(self.arrays)
        for name, (number, output) in self.takes.items():
            taken = earlier[number][output]
            if name in feed:
                feed[name][tuple(map(slice, taken.shape))] = taken
            else:
                feed[name] = taken
        return feed


class Continued:
    """A decoder that keeps its inputs and states from step to step, so that no cache leaves its process."""

    def __init__(self, model: Path, settings: SessionSettings) -> None:
        self._engine = Engine(model, settings)
        self.restart()

    def restart(self) -> None:
        self._feed: Arrays = {}
        self._states: Arrays = {}

    def step(
        self, feed: Arrays, logits: str, position: int, presents: Shared, shared: Shared
    ) -> NDArray[Any]:
        """[batch, words] at that position, or at the only one. `presents` go to their pasts for the next."""
        self._feed = self._feed | self._states | feed
        outputs = self._engine.run(self._feed, [logits, *dict.fromkeys(presents.values())], shared)
        self._states = {past: outputs[present] for past, present in presents.items()}
        scores = outputs[logits].reshape(len(outputs[logits]), -1, outputs[logits].shape[-1])
        return scores[:, min(position, scores.shape[1] - 1)]

    def fed(self, without: Container[str]) -> Arrays:
        """The inputs of the last step."""
        return {name: array for name, array in self._feed.items() if name not in without}
