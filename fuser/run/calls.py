"""Runs of several models, of which later ones take what earlier ones gave.

The processes whose memory `bench` reports import this, so it imports neither onnx nor onnx-ir.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fuser.run.engine import Arrays, Shared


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
