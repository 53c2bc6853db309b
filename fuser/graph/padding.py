"""What a model that was written with --skip-padding says of itself."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Self

import onnx_ir as ir

SKIPS_PADDING = "ai.fuser.skips_padding"
"""The key in its metadata."""


@dataclass(frozen=True)
class SkippedPadding:
    mask: str
    shown: int
    """What that input holds for a real token."""
    outputs: Mapping[str, tuple[int | None, Sequence[int]]]
    """Those with zeros at the padding, each with its axis of the batch, if any, and its axes of tokens."""
    ends: Sequence[int]
    """The positions, 0 or -1, that must be real for the other outputs of a row to be the original's."""

    def text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def of(cls, model: ir.Model) -> Self | None:
        text = model.metadata_props.get(SKIPS_PADDING)
        return None if text is None else cls(**json.loads(text))
