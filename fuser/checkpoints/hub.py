"""The Hugging Face hub. Nothing else in the package uses the network."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from fuser.checkpoints.files import Repository
from fuser.errors import FuserError, root_cause, shown
from fuser.fusing.genai.checkpoint import CONFIG
from fuser.io.folders.listing import HUB, is_model
from fuser.io.folders.record import files_in

_NAME = re.compile(r"hf:(?P<name>[\w.-]+/[\w.-]+)(/(?P<part>[^@]*?))?/?(@(?P<revision>.+))?", re.ASCII)
_SITE = "https://huggingface.co/"
_SECONDS_TO_ANSWER = 10
INSTALL = 'in the clone of onnx-fuser, run: pip install ".[checkpoints]"'


def refuse_bare_name(path: str) -> None:
    """A name without `hf:` is a path, and so never reaches the network."""
    name = path.removeprefix(_SITE)
    is_like_one = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?", name) and not is_model(name)
    if is_like_one and not os.path.lexists(path.partition("/")[0]):
        raise FuserError(
            f"{shown(path)}: no such file; for the model on the Hugging Face hub, write {HUB}{name}"
        )


def repository(label: str) -> tuple[Repository, str]:
    """Also the path that follows its name. Without a network, it is what was downloaded before."""
    if not (given := _NAME.fullmatch(label)):
        raise FuserError(f"{shown(label)}: name a model as hf:OWNER/NAME, such as hf:openai/whisper-tiny")
    name, revision, part = given["name"], given["revision"], given["part"] or ""
    try:
        import huggingface_hub as hub
    except ImportError:
        raise FuserError(f"{label}: downloading needs huggingface_hub; {INSTALL}") from None

    with _asking(label):
        try:
            info = hub.HfApi().model_info(name, revision=revision, timeout=_SECONDS_TO_ANSWER)
        except Exception as error:
            if _is_offline(error) and isinstance(
                config := hub.try_to_load_from_cache(name, CONFIG, revision=revision), str
            ):
                root = Path(config).parent
                return Repository(label, files_in(root), lambda _: root), part
            raise
    names = [each.rfilename for each in info.siblings or ()]

    def fetch(wanted: Sequence[str]) -> Path:
        with _asking(label):
            # The first is asked for by the revision's name, which the cache then knows without a network.
            path = hub.hf_hub_download(name, wanted[0], revision=revision)
            root = Path(path).parents[wanted[0].count("/")]
            for each in wanted[1:]:
                hub.hf_hub_download(name, each, revision=root.name)
            return root

    return Repository(label, names, fetch), part


@contextmanager
def _asking(label: str) -> Iterator[None]:
    """Without telemetry or warnings, and with progress bars only on a terminal."""
    from huggingface_hub import constants, utils

    logger = logging.getLogger("huggingface_hub")
    hides = not sys.stderr.isatty() and not utils.are_progress_bars_disabled()
    with (
        patch.object(constants, "HF_HUB_DISABLE_TELEMETRY", True),
        patch.object(logger, "handlers", [logging.NullHandler()]),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            if hides:
                utils.disable_progress_bars()
            yield
        except Exception as error:
            raise FuserError(f"{label}: {_cause(error)}") from error
        finally:
            if hides:
                utils.enable_progress_bars()


def _is_offline(error: BaseException) -> bool:
    """huggingface_hub has changed its HTTP library twice, so their errors are known by name."""
    kinds = {each.__name__ for each in type(error).__mro__}
    return not kinds.isdisjoint({"TransportError", "ConnectionError", "LocalEntryNotFoundError"})


def _cause(error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "this model is gated; accept its terms on its page of the hub, and run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such revision"
    if isinstance(error, errors.HfHubHTTPError):
        if (status := error.response.status_code) not in (401, 403, 404):
            return f"the hub answered with the status {status}; try again later"
        return "the hub has no such model, or none that you may read; check the name, or run `hf auth login`"
    if _is_offline(error):
        return f"cannot reach the hub, and the model was not downloaded before: {root_cause(error)}"
    return f"cannot download it: {root_cause(error)}"
