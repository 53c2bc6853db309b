"""Turns a checkpoint into float32 graphs that agree with transformers. Only the child process imports this.

mobius builds them. It has no heads for classifying, and builds many encoders as if they were BERT, so a
model that does not generate goes to torch's exporter if mobius's graph is not right.
"""

import ctypes
import mmap
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mobius
import onnx_ir as ir
import psutil
import safetensors.torch
import torch
from mobius._registry import _detect_fallback_registration
from mobius._weight_loading import _dequantize_fp8_weights

from fuser import io
from fuser.checkpoints import comparing, masks
from fuser.checkpoints.reference import Reference, listed, run, tensors_of
from fuser.errors import CheckError, FuserError, root_cause
from fuser.results.report import Caution
from fuser.run.engine import Arrays, EngineError

Models = Mapping[str, ir.Model]
_SIZES, _THOROUGH_SIZES = [(2, 10)], [(2, 10), (1, 5), (3, 70)]
"""Of the batch, and of each row."""
_EXPORTED_SIZES = (4, 12)
_MOST_MAPPED_BYTES, _POLL_SECONDS = 300e6, 0.05


def recognize(root: Path) -> None:
    with _failing("its config cannot be read"):
        reference = Reference(root)
        reference.case(*_SIZES[0])
    config = reference.config
    is_known = _text_type(config) in mobius.registry or _detect_fallback_registration(config)
    if reference.generates and not is_known:
        raise FuserError(
            f"mobius does not build its architecture {config.model_type!r}; export it to ONNX first"
        )


def build(root: Path, weights: Sequence[Path], folder: Path, thorough: bool) -> list[str]:
    """Writes the models into `folder`, and gives notes. Raises CheckError if they fail or are wrong."""
    reference, expected, notes = Reference(root), [], list[str]()
    cases = [reference.case(*sizes) for sizes in (_THOROUGH_SIZES if thorough else _SIZES)]
    with _failing("its weights cannot be read"):
        for path in weights:
            safetensors.safe_open(path, "pt")
    if getattr(reference.config, "quantization_config", None) and not thorough:
        notes.append(Caution("the graph was run, but not compared with transformers, as it is quantized"))
        unused: list[str] = []
    else:
        with _failing("transformers cannot run it"):
            model, unused = reference.load(weights)
            with _unmapping(weights):
                expected = [run(model, case) for case in cases]
            del model

    def attempt(builder: str, make: Callable[[], Models]) -> None:
        with _failing(f"{builder} cannot build its architecture {reference.config.model_type!r}"):
            models = make()
        with _unmapping(weights):
            paths = {name: _saved(model, name, folder) for name, model in models.items()}
        del models
        try:
            with _failing(f"{builder}'s graph cannot be run"):
                found = [comparing.outputs(paths, case) for case in cases]
            errors = list(map(comparing.largest_error, expected, found, cases))
        except (CheckError, EngineError) as error:
            fault = error if isinstance(error, CheckError) else f"fails: {error}"
            raise CheckError(f"nothing was written, as {builder}'s graph {fault}") from None
        if errors:
            finding = f"{builder}'s graph agrees with transformers' model to {max(errors):.0e} of its outputs"
            notes.append(f"--check found that {finding}" if thorough else finding)
            if "pooler_output" in expected[0].keys() - found[0].keys():
                notes.append("the graph has no pooler, and gives only the states of the tokens")

    try:
        attempt("mobius", lambda: _with_mobius(root, reference, weights, None if expected else unused))
    except FuserError:
        if reference.generates or not expected:
            raise
        attempt("torch", lambda: _with_torch(reference, weights, list(expected[0])))
    if unused:
        notes.append(Caution(f"of the checkpoint, the graph does not use {listed(unused)}"))
    if reference.generates and _is_multimodal(reference.config):
        notes.append(Caution("only the language model was built, so it takes no images or sound"))
    return notes


def _is_multimodal(config: Any) -> bool:
    return not config.is_encoder_decoder and config.get_text_config() is not config


def _text_type(config: Any) -> str:
    return str((config.get_text_config() if _is_multimodal(config) else config).model_type)


def _with_mobius(
    root: Path, reference: Reference, weights: Sequence[Path], unused: list[str] | None
) -> Models:
    """Its own reader refuses the links of the hub's cache. `unused` gains the weights that it passes over."""
    state = {name: x for path in weights for name, x in safetensors.torch.load_file(path).items()}
    choice, is_pair = {}, reference.config.is_encoder_decoder
    if reference.generates and _is_multimodal(reference.config):
        state = {name.replace("language_model.", ""): x for name, x in state.items()}
        kind = _text_type(reference.config)
        module = mobius.registry.get(kind)
        choice = {"module_class": module, "task": mobius.registry.get_task(kind) or module.default_task}

    def record(offered: Mapping[str, Any], applied: set[str]) -> None:
        taken = {offered[name].data_ptr() for name in applied if name in offered}
        if unused is not None:
            unused.extend(sorted(name for name, x in offered.items() if x.data_ptr() not in taken))

    with (
        patch("mobius._builder._download_weights", lambda _: _dequantize_fp8_weights(state)),
        patch("mobius._model_package._log_weight_mapping", record),
    ):
        models: Models = dict(mobius.build(str(root), dtype="f32", **choice))
    if set(models) != ({"encoder", "decoder"} if reference.generates and is_pair else {"model"}):
        raise ValueError(f"it comes in the parts {', '.join(models)}, which cannot be checked")
    for model in models.values():
        if empty := [name for name, x in model.graph.initializers.items() if x.const_value is None]:
            raise ValueError(f"its graph needs {listed(empty)}, which it did not find")
    if "encoder" in models or not reference.generates:
        masks.mask_encoder(encoder := models.get("encoder") or models["model"])
        if "decoder" in models and any(value.name == masks.MASK for value in encoder.graph.inputs):
            masks.mask_decoder(models["decoder"])
    return models


def _with_torch(reference: Reference, weights: Sequence[Path], outputs: list[str]) -> Models:
    class Flat(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = reference.load(weights, whole=True)[0]

        def forward(self, inputs: dict[str, Any]) -> tuple[Any, ...]:
            return tuple(tensors_of(self.model, inputs).values())

    case: Arrays = reference.case(*_EXPORTED_SIZES)
    axes = {name: dict.fromkeys(range(array.ndim), torch.export.Dim.AUTO) for name, array in case.items()}
    program = torch.onnx.export(
        Flat().eval(),
        kwargs={"inputs": {name: torch.from_numpy(array) for name, array in case.items()}},
        input_names=list(case),
        output_names=outputs,
        dynamic_shapes={"inputs": axes},
        opset_version=21,
    )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they quote the paths of source files
    return {"model": program.model}


def _saved(model: ir.Model, name: str, folder: Path) -> Path:
    path = folder / "model.onnx" if name == "model" else folder / name / "model.onnx"
    path.parent.mkdir(exist_ok=True)
    model.graph.name = name  # mobius names it after the checkpoint's path
    io.save(model, path, source=io.Source(model))
    return path


@contextmanager
def _failing(what: str) -> Iterator[None]:
    """The libraries raise errors of every kind."""
    try:
        yield
    except FuserError:
        raise
    except Exception as error:
        raise FuserError(f"{what}: {root_cause(error)}") from None


@contextmanager
def _unmapping(files: Sequence[Path]) -> Iterator[None]:
    """Linux counts each page of a mapped file that was read as memory in use, until it is told otherwise.

    Nothing may write to those pages meanwhile.
    """
    process, done, paths = psutil.Process(), threading.Event(), {str(path.resolve()) for path in files}

    def watch() -> None:
        if sys.platform == "linux":
            advise, least = ctypes.CDLL(None).madvise, process.memory_info().shared
            while not done.wait(_POLL_SECONDS):
                if process.memory_info().shared > least + _MOST_MAPPED_BYTES:
                    for each in process.memory_maps(grouped=False):
                        if each.path in paths and not each.anonymous and not each.swap:
                            start = ctypes.c_void_p(int(each.addr.partition("-")[0], 16))
                            advise(start, ctypes.c_size_t(each.size), mmap.MADV_DONTNEED)
                    least = process.memory_info().shared

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
