"""`fuse` and `explain`: their keywords and defaults."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fuser import io
from fuser.checkpoints.fusing import fuse_checkpoint, fuse_from_hub
from fuser.checkpoints.hub import refuse_bare_name
from fuser.contracts.passes import Progress
from fuser.errors import FuserError
from fuser.fusing.folder import fuse_folder
from fuser.fusing.model import FuseResult, fuse_model
from fuser.fusing.options import Options, StrPath
from fuser.io.folders.listing import HUB, Listing
from fuser.results.report import Report

if TYPE_CHECKING:
    from fuser.run.inputs.given import Inputs, InputShapes


def fuse(
    model_or_path: io.Loadable,
    output: StrPath | None = None,
    *,
    fast: bool = False,
    target: StrPath | None = None,
    accuracy: str | None = None,
    freeze_initializers: bool = False,
    skip: str | Iterable[str] = (),
    runtime_version: str | None = None,
    shared_cache: bool = False,
    cache_type: str | None = None,
    last_logits: bool = False,
    skip_padding: bool = False,
    quantize: str | None = None,
    bits: float | None = None,
    calibrate: StrPath | None = None,
    keep_float: str | Iterable[str] = (),
    genai: bool = False,
    strict: bool = False,
    check: bool = False,
    input_shapes: "InputShapes | None" = None,
    inputs: "Inputs | None" = None,
    rtol: float | None = None,
    atol: float | None = None,
    save_as_external_data: bool = False,
    report: StrPath | None = None,
    progress: Progress | None = None,
) -> FuseResult | Any:
    """Fuse every low-bit weight that can be proved unchanged, and write the model if `output` is given.

    For a folder or the string "hf:OWNER/NAME", `output` is a folder, and the result is a FolderResult. What
    is passed in is not changed. Raises CheckError, and writes nothing, if `strict` finds a weight left or
    `check` finds other results than the original's; FuserError for bad usage or bad input.
    """
    options, path = Options.of(locals()), None if output is None else Path(output)
    if isinstance(model_or_path, str) and model_or_path.startswith(HUB):
        return fuse_from_hub(model_or_path, path, options)
    if isinstance(model_or_path, str | os.PathLike) and os.path.isdir(model_or_path):  # noqa: PTH112
        listing = Listing.of(Path(model_or_path), needs_models=False)
        return (fuse_folder if listing.models else fuse_checkpoint)(listing, path, options)
    if isinstance(model_or_path, str):
        refuse_bare_name(model_or_path)
    if genai:
        raise FuserError("--genai needs a folder, with the model, its config.json and its tokenizer")
    return fuse_model(model_or_path, path, options)


def explain(
    model_or_path: io.Loadable,
    *,
    fast: bool = False,
    target: StrPath | None = None,
    accuracy: str | None = None,
    freeze_initializers: bool = False,
    skip: str | Iterable[str] = (),
    runtime_version: str | None = None,
    shared_cache: bool = False,
    cache_type: str | None = None,
    last_logits: bool = False,
    skip_padding: bool = False,
    quantize: str | None = None,
    bits: float | None = None,
    calibrate: StrPath | None = None,
    keep_float: str | Iterable[str] = (),
    genai: bool = False,
    progress: Progress | None = None,
) -> Report | Any:
    """Each low-bit weight: what it is, and what `fuse` with the same options would do with it.

    For a folder the result is a FolderReport.
    """
    return fuse(**locals()).report
