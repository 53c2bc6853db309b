"""llama.cpp as a contender, at the settings that are fastest for each step."""

import importlib
import importlib.util
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.measuring import Turn, turn_of, wait_until_idle
from benchmarks.models.hub import MissingError, cached
from benchmarks.race.contenders import Options
from benchmarks.race.ggufs import SMALL, Gguf, program
from benchmarks.race.peers import output_of
from benchmarks.race.running import Step, Workload
from fuser.kernels import native

_GENERATED, _REPEATS, _CONTINUED = 16, 4, 32
_GGML_TYPES = {"f16": 1, "q8_0": 8, "bf16": 30}  # as GGUF files number them


@dataclass(frozen=True)
class Setting:
    flash: bool
    cache: str = "f16"
    chunk: int = 512  # tokens of a prompt that are computed together

    def __str__(self) -> str:
        return f"flash attention {'on' if self.flash else 'off'}, {self.cache} cache, ubatch {self.chunk}"


# With AVX2, float16 is converted in hardware. bfloat16 can gain only with later instructions.
_HALVES = ["f16"] if native.default_isa() == "avx2" else ["f16", "bf16"]
# A quantized cache of values needs flash attention.
_FOR_DECODE = [Setting(flash, cache) for flash in (False, True) for cache in _HALVES]
_FOR_DECODE.append(Setting(True, "q8_0"))
_FOR_PROMPTS = [
    *_FOR_DECODE,
    Setting(True, chunk=128),
    *(Setting(False, cache, 128) for cache in _HALVES),
]


@dataclass(frozen=True)
class LlamaCpp:
    gguf: Gguf | None = None  # default: --gguf, or else SmolLM2-135M in pure Q4_0
    saved_past: int | None = None  # a past that is computed once and kept, as it takes far longer than a turn
    name = "llama.cpp"

    def path(self, options: Options) -> Path:
        if options.llama_bench is None and importlib.util.find_spec("llama_cpp") is None:
            raise MissingError("llama-cpp-python is not installed, and no --llama-bench was given")
        gguf = self.gguf.path(options) if self.gguf else options.gguf or Gguf(SMALL, "Q4_0").path(options)
        if self.saved_past and options.llama_bench:
            for setting in _FOR_DECODE:
                _saved_past(gguf, options, self.saved_past, setting)
        return gguf

    def load(self, options: Options) -> "_LlamaRunner":
        return _LlamaRunner(self.path(options), options, self.saved_past)


def _saved_past(gguf: Path, options: Options, past: int, setting: Setting) -> list[object]:
    """The command that continues a text of `past` tokens, from a cache that is filled on first use."""
    command: list[object] = [program("completion", options), "-m", gguf]
    command += ["-t", options.threads, "-ngl", 0, "-c", past + 2 * _CONTINUED, "-fit", "off"]
    command += ["-fa", int(setting.flash), "-ctk", setting.cache, "-ctv", setting.cache]
    command += ["-p", " the" * past, "-no-cnv", "--ignore-eos", "--temp", 0, "--perf"]
    name = f"{gguf.parent.name}-{gguf.stem}-{past}-{int(setting.flash)}-{setting.cache}.past"
    command.append("--prompt-cache")
    saved = cached(options.folder / "made" / name, lambda output: output_of([*command, output, "-n", 1]))
    return [*command, saved, "--prompt-cache-ro"]


def _continued(command: Sequence[object]) -> float:
    """The seconds of a token by llama.cpp's own clock, which leaves out loading and sampling."""
    log = output_of([*command, "-n", _CONTINUED]).stderr
    if (found := re.search(r"runs +\( *([\d.]+) ms per token", log.rpartition(" eval time =")[2])) is None:
        raise MissingError("llama-completion gave no timing")
    return float(found[1]) / 1e3


def _opened(gguf: Path, options: Options, tokens: int, setting: Setting, all_logits: bool = False) -> Any:
    if importlib.util.find_spec("llama_cpp") is None:
        raise MissingError("it needs llama-cpp-python: pip install '.[llama]'")
    try:
        return importlib.import_module("llama_cpp").Llama(
            str(gguf),
            n_ctx=tokens,
            n_ubatch=setting.chunk,
            n_threads=options.threads,
            n_threads_batch=options.threads,
            flash_attn=setting.flash,
            type_k=_GGML_TYPES[setting.cache],
            type_v=_GGML_TYPES[setting.cache],
            logits_all=all_logits,
            verbose=False,
        )
    except ValueError as error:
        raise MissingError(f"llama-cpp-python cannot load it: {error}") from error


class LlamaReader:
    """llama-cpp-python, as none of llama.cpp's programs gives every logit for given tokens."""

    def __init__(self, gguf: Path, options: Options, most_tokens: int) -> None:
        self._model = _opened(gguf, options, most_tokens, Setting(flash=False), all_logits=True)

    def logits(self, tokens: NDArray[np.int64]) -> NDArray[np.float32]:
        self._model.reset()
        self._model.eval(tokens.tolist())
        return np.asarray(self._model.scores[: len(tokens)])


class _LlamaRunner:
    """llama.cpp at the setting that is fastest for each step."""

    def __init__(self, gguf: Path, options: Options, saved_past: int | None) -> None:
        self._gguf, self._options, self.size = gguf, options, gguf.stat().st_size
        self._turn = self._in_llama_bench if options.llama_bench else self._in_package
        self._saved_past = saved_past
        self._chosen: dict[Step, Setting] = {}

    def bytes_read(self, step: Step) -> None:
        return None

    def notes(self) -> str:
        settings = "".join(f"- {step}: {setting}\n" for step, setting in self._chosen.items())
        return f"llama.cpp's best settings for {self._gguf.name}, with the last logits only:\n\n{settings}\n"

    def turn(self, workload: Workload) -> Turn:
        """Every setting gets one trial. The best is then timed afresh, so its luck does not count."""
        assert isinstance(workload, Step)
        step = workload
        settings = _FOR_DECODE if step.new == 1 else _FOR_PROMPTS
        runner = self._options.llama_bench or "llama-cpp-python"
        record = self._options.folder / "llama-trials.json"
        trials = json.loads(record.read_text()) if record.exists() else {}
        keys = {
            each: f"{runner}, {self._gguf}, {self._options.threads} threads, {step}, {each}"
            for each in settings
        }
        for setting, key in keys.items():
            if key not in trials:
                wait_until_idle()
                trials[key] = step.work / self._turn(step, setting)()
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(trials, indent=1))
        self._chosen[step] = max(settings, key=lambda setting: trials[keys[setting]])
        return self._turn(step, self._chosen[step])

    def _in_llama_bench(self, step: Step, setting: Setting) -> Turn:
        options, decodes = self._options, step.new == 1
        if decodes and step.past == self._saved_past:
            return partial(_continued, _saved_past(self._gguf, options, step.past, setting))
        flags = {
            "-m": self._gguf,
            "-t": options.threads,
            "-ngl": 0,
            "-d": step.past,
            "-p": 0 if decodes else step.new,
            "-n": _GENERATED if decodes else 0,
            "-r": _REPEATS if decodes else 1,
            "-fa": int(setting.flash),
            "-ctk": setting.cache,
            "-ctv": setting.cache,
            "-ub": setting.chunk,
            "-o": "json",
        }
        command = [str(options.llama_bench), *(str(word) for flag in flags.items() for word in flag)]

        def turn() -> float:
            try:
                samples = json.loads(output_of(command).stdout)[0]["samples_ns"]
            except ValueError as error:
                raise MissingError(f"llama-bench gave no timing: {error}") from error
            # It warms up on a whole prompt, but on only one token of decoding.
            return float(mean(samples[1:]) / _GENERATED if decodes else samples[0]) / 1e9

        return turn

    def _in_package(self, step: Step, setting: Setting) -> Turn:
        model = _opened(self._gguf, self._options, step.past + step.new, setting)
        tokens = np.random.default_rng(0).integers(0, model.n_vocab(), step.past + step.new).tolist()
        model.eval(tokens[: step.past])

        def call() -> None:
            model.n_tokens = step.past  # eval drops whatever the cache holds beyond this
            model.eval(tokens[step.past :])

        return turn_of(call)
