"""The models of one run: how they feed each other, the files beside them, and their quick copies."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import onnx_ir as ir

from fuser import io
from fuser.errors import FuserError
from fuser.fusing.genai.checkpoint import CONFIG, GENERATION, JsonFile
from fuser.fusing.options import Options
from fuser.fusing.sampling.runner import Runner
from fuser.fusing.sampling.writing import Decoder, Style, decoding
from fuser.kernels import library
from fuser.pipeline import run
from fuser.run.measured import MeasuredModel
from fuser.run.verify.comparing import coarsest_type
from matchers.interface.pairs import Outline, Pair, pair_of, pairs_among

T = TypeVar("T")

_SWITCHES = ("shared_cache", "last_logits", "skip_padding", "genai", "whisper", "check")


class Models:
    """By their names, which lead from `root`."""

    def __init__(
        self, given: Mapping[str, tuple[io.Loadable, Options]], root: Path | None, scratch: Path
    ) -> None:
        self._given, self._root, self._scratch = given, root, scratch
        self._runners = {
            name: Runner(MeasuredModel(model, "the model", scratch / f"{number}.onnx"))
            for number, (name, (model, _)) in enumerate(given.items())
        }
        for name, runner in self._runners.items():
            if embedding := next(filter(runner.takes_vectors_of, self._runners.values()), None):
                self._runners[name] = Runner(runner.measured, embedding)

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __getitem__(self, name: str) -> Runner:
        return self._runners[name]

    def options(self, name: str) -> Options:
        return self._given[name][1]

    @cached_property
    def pairs(self) -> list[Pair]:
        """One for each decoder that has an encoder here. Those with a cache come first."""
        outlines = {name: Outline.of(self[name].interface) for name in self if len(self._given) > 1}
        others = (pair_of(name, outlines) for name in outlines if not outlines[name].is_decoder)
        return [x for x in (*pairs_among(outlines), *filter(None, others)) if self[x.step].words]

    def pair(self, name: str) -> Pair | None:
        """The one in which this is the decoder."""
        return next((pair for pair in self.pairs if pair.step == name), None)

    def beside(self, name: str, file: str) -> Path | None:
        """In the model's folder, or one above it. A hub's repository keeps its models in onnx/."""
        if self._root is None:
            return None
        root = self._root.absolute()
        folders = [root / each for each in Path(name).parents] + [root.parent] * (root.name == "onnx")
        return next((each / file for each in folders if (each / file).is_file()), None)

    def answering(self, name: str) -> Style:
        """For the decoder of a pair. Its answer ends after a few words, unless the end is forbidden."""
        paths = filter(None, (self.beside(name, each) for each in (GENERATION, CONFIG)))
        keys, words = ("decoder_start_token_id", "eos_token_id"), range(self[name].words)
        with suppress(FuserError):
            for config in map(JsonFile.of, paths):
                start, ends = ([x for x in config.wholes(key) if x in words] for key in keys)
                if start:
                    return Style(start[:1], is_prompted=True, banned=ends)
        return Style()

    def decode(self, name: str, work: Callable[[Decoder], T], *, as_it_is: bool = False) -> T:
        """By the model itself if it is small, and else by a temporary fused copy.

        `as_it_is` keeps the copy's inputs and outputs.
        """
        runner, refusals = self[name], []
        changes: list[Mapping[str, Any] | None] = [] if runner.is_large else [None]
        if runner.is_large and not as_it_is and not runner.content:
            if runner.interface.is_decoder:
                changes.append({"shared_cache": True, "cache_type": "float16"})
            elif runner.length(1) == 1:
                changes.append({"last_logits": True})
        for change in (*changes, {}):
            try:
                with TemporaryDirectory(dir=self._scratch) as folder:
                    copy = None if change is None else self._copy(name, change, Path(folder, "copy.onnx"))
                    with decoding(Runner(copy, runner.embedding) if copy else runner) as decoder:
                        return work(decoder)
            except FuserError as error:
                refusals.append(error)
        raise refusals[-1 if runner.is_large else 0]

    def _copy(self, name: str, changes: Mapping[str, Any], path: Path) -> MeasuredModel:
        """Rounding takes longer than it saves, unless the floats would not fit or must be converted."""
        (model, options), runner = self._given[name], self[name]
        options = replace(
            options,
            target="onnxruntime" if library.missing() else "fuser",
            runtime_version=None,
            quantize=None if runner.fits and coarsest_type(runner.measured) == ir.DataType.FLOAT else "int8",
            is_temporary=True,
            accuracy="int8",
            bits=None,
            skip=frozenset({"recover"}),
            progress=None,
            gives_caches=frozenset(),
            implied=frozenset(),
            **{**dict.fromkeys(_SWITCHES, False), "cache_type": None, **changes},
        )
        source = io.load(model)
        run(source.model, options.job(source.path, path), ())
        io.save(source.model, path, source=source, external_data=True)
        return MeasuredModel(path, "", path)
