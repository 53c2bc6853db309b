"""A run of `fuse` on a checkpoint: fetch it, have it built in a child process, and fuse that folder."""

import importlib
import importlib.util
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from fuser.backends import backend_for
from fuser.checkpoints import hub
from fuser.checkpoints.files import Repository
from fuser.errors import CheckError, FuserError, InvalidModel, OptionError, blaming, root_cause, shown
from fuser.fusing.fast import NO_PADDING_IN_GENAI
from fuser.fusing.folder import check_destinations, fuse_folder
from fuser.fusing.genai.checkpoint import CONFIG
from fuser.fusing.genai.whisper import is_whisper
from fuser.fusing.members import Member, pairs_of
from fuser.fusing.options import Options
from fuser.io.folders.listing import HUB, Listing
from fuser.io.folders.writing import copy
from fuser.io.write import atomic
from fuser.kernels import cache
from fuser.results.report import FolderResult
from fuser.run.isolation import Child, Crash
from fuser.run.measured import MeasuredModel

_PACKAGES = ("mobius", "torch", "transformers")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def fuse_from_hub(label: str, output: Path | None, options: Options) -> FolderResult:
    check_destinations(Listing(Path(label), (), {}), output, options)
    found, part = hub.repository(label)
    if not (models := found.models(part)):
        return _build_and_fuse(found, output, options)
    names = tuple(sorted({*models, *found.data_of(models), *found.companions(models)}))
    return _fuse(Listing(found.fetch(names), names, {}, label), output, options, [])


def fuse_checkpoint(listing: Listing, output: Path | None, options: Options) -> FolderResult:
    check_destinations(listing, output, options)
    label = f"./{listing.name}" if listing.name.startswith(HUB) else listing.name
    return _build_and_fuse(Repository(label, listing.names, lambda _: listing.root), output, options)


def _build_and_fuse(found: Repository, output: Path | None, options: Options) -> FolderResult:
    label = shown(found.label)
    if not found.is_checkpoint:
        if any(name.startswith("pytorch_model") and name.endswith(".bin") for name in found.names):
            raise FuserError(
                f"{label}: its weights are pickles, which are never opened; save them as safetensors"
            )
        raise FuserError(
            f"{label}: this folder and its subfolders hold no .onnx file, and it is no checkpoint, "
            f"which has {CONFIG} and model.safetensors"
        )
    for package in (x for x in _PACKAGES if importlib.util.find_spec(x) is None):
        raise FuserError(f"{label}: building this checkpoint needs {package}; {hub.INSTALL}")
    with _scratch(output) as scratch:
        notes = _build(found, scratch, options)
        listing = replace(Listing.of(scratch), alias=found.label)
        return _fuse(listing, output, replace(options, is_built=True), notes)


def _build(found: Repository, scratch: Path, options: Options) -> list[str]:
    """Gives the notes. The architecture is refused, if it must be, before the weights are fetched."""
    root = found.fetch(companions := found.companions())
    for name in companions:
        copy(root / name, scratch / name)
    # torch's memory is freed only when its process ends.
    with blaming(found.label, "build it"), closing(Child(quiet=True, environment=_OFFLINE)) as child:

        def call(method: str, *arguments: object) -> Any:
            try:
                return child.call(method, *arguments)
            except Crash:
                raise InvalidModel(f"the process that built it died with status {child.exit_code}") from None
            except FuserError as error:
                raise type(error)(f"{shown(found.label)}: {error}") from None

        call("hold", imported, "fuser.checkpoints.building")
        call("recognize", root.absolute())
        weights = found.weights()
        if options.progress:
            options.progress(0, 1)
        return list(call("build", root.absolute(), weights, scratch, options.check))


def imported(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except Exception as error:  # such as a transformers that optimum has kept at version 4
        raise FuserError(f"{root_cause(error)}; {hub.INSTALL}") from None


@contextmanager
def _scratch(output: Path | None) -> Iterator[Path]:
    """Beside the output or in the user's cache, as the temporary folder is often memory."""
    near = output and Path(os.path.realpath(output))
    if near is None or not os.access(near.parent, os.W_OK):
        near = cache.folder() / "checkpoint"
        with blaming(near.parent, "write it"):
            near.parent.mkdir(parents=True, exist_ok=True)
    with atomic.staging(near) as stage:
        (stage / "built").mkdir()  # The stage itself is locked.
        yield stage / "built"


def _fuse(listing: Listing, output: Path | None, options: Options, notes: list[str]) -> FolderResult:
    """With a config for genai where that can be. Errors name the user's input, and not its stand-in."""

    def renamed(text: object) -> str:
        return str(text).replace(str(listing.root), listing.name)

    try:
        if not options.genai and (decoder := _decoder_for_genai(listing, options)):
            try:
                return fuse_folder(listing, output, _for_genai(options, decoder), notes)
            except OptionError as error:
                notes = [*notes, f"--genai is left out: {renamed(error)}"]
        return fuse_folder(listing, output, options, notes)
    except FuserError as error:
        error.args = (renamed(error),)
        if isinstance(error, CheckError) and error.report:
            error.report = replace(error.report, source=renamed(error.report.source))
        raise


def _for_genai(options: Options, decoder: Path) -> Options:
    """Without what `--fast` adds under a `--genai` that was given, which changes types and shapes."""
    if "shared_cache" in options.implied or not options.shared_cache:
        # The passes would find this only after the calibration.
        interface = MeasuredModel(decoder, "", decoder).interface
        if reason := backend_for(options.profile).caches.why_not(interface):
            raise OptionError(f"it needs a shared cache, and {reason}")
    options = options.without(dict.fromkeys(options.implied & {"skip_padding"}, NO_PADDING_IN_GENAI))
    needed = options.needed | (options.implied & {"shared_cache"})
    return replace(options, genai=True, shared_cache=True, implied=options.implied - needed, needed=needed)


def _decoder_for_genai(listing: Listing, options: Options) -> Path | None:
    """A lone one. Whisper gets other inputs and outputs, so its decoder counts only if it is newly built."""
    if "attention" in options.skip or (options.skip_padding and "skip_padding" not in options.implied):
        return None
    members = [Member.of(listing.root, name, outlined=True) for name in listing.models]
    if options.is_built and (pairs := pairs_of(members)) and is_whisper(listing, pairs[0]):
        return listing.root / pairs[0].step
    return members[0].path if len(members) == 1 and members[0].outline.is_decoder else None
