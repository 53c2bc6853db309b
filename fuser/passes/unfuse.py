"""load -> inline -> read -> raise the opset if need be -> write the chains -> save."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fuser import io
from fuser.errors import FuserError
from fuser.graph.editing import constant_initializers
from fuser.passes.expanding import expand_all
from fuser.storage.spool import Spool

STYLES = ("qdq", "unpack")


@dataclass(frozen=True)
class UnfuseResult:
    count: int
    """How many weights were written out as chains."""
    _build: Callable[[], Any] = field(repr=False, compare=False)
    layers: int = 0
    """How many attentions, rotaries, norms and activations were written out."""

    @cached_property
    def model(self) -> Any:
        """The standard model, of the kind that was passed in: a ModelProto for a path."""
        return self._build()


def unfuse(
    model_or_path: io.Loadable,
    output: str | os.PathLike[str] | None = None,
    *,
    style: str = "qdq",
    save_as_external_data: bool = False,
) -> UnfuseResult:
    """Replace the low-bit and layer operators of onnxruntime, and all of ours, by standard ones.

    "qdq" writes opset 21's blocked DequantizeLinear, on signed codes where the weight is symmetric.
    "unpack" writes an explicit unpack and broadcast chain, and keeps any opset from 11 on.
    A model passed in is not changed.
    """
    if style not in STYLES:
        raise FuserError(f"unknown style {style!r}: give qdq or unpack")
    path = None if output is None else Path(output)
    if path is not None:
        io.check_output(path)
    source = io.load(model_or_path)
    with constant_initializers(source.model):
        count, layers = expand_all(source.model, style, Spool(near=path), source.path)
    if path is not None:
        io.save(source.model, path, source=source, external_data=save_as_external_data)
    return UnfuseResult(count, lambda: source.as_given(source.model, path), layers)
