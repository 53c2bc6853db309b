"""The contenders that other tools make or run."""

import importlib
import importlib.util
import json
import logging
import re
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
import onnx

from benchmarks.measuring import Turn, turn_of, wait_until_idle
from benchmarks.models.hub import MissingError, cached
from benchmarks.race.contenders import Fusion, Onnx, Options, Source
from benchmarks.race.running import OnnxModel, Step, Workload
from fuser.kernels import native

OPTIMIZER = "optimizer-int8"
_GENERATED, _REPEATS, _CONTINUED = 16, 4, 32
_GGML_TYPES = {"f16": 1, "q8_0": 8, "bf16": 30}  # as GGUF files number them


def optimized(float_model: Callable[[], Path], family: str, heads: int, hidden: int) -> Onnx:
    """Through onnxruntime's transformer optimizer, which names the family, and its dynamic int8."""

    def optimize(output: Path) -> None:
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        logging.getLogger().setLevel(logging.ERROR)
        quantize_dynamic(
            optimize_model(str(float_model()), family, heads, hidden).model,
            output,
            op_types_to_quantize=["MatMul", "Attention"],  # an integer convolution is slower than a float one
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )

    def find(options: Options) -> Path:
        return cached(options.folder / "made" / f"{float_model().stem}-{OPTIMIZER}.onnx", optimize)

    return Onnx(OPTIMIZER, Source(OPTIMIZER, find))


@dataclass(frozen=True)
class Earlier:
    """A model as the onnx-fuser of `--earlier` fuses it, on that one's kernels."""

    source: Source
    fusion: Fusion
    name = "earlier"

    def path(self, options: Options) -> Path:
        def fuse(folder: Path) -> None:
            folder.mkdir()
            paths = str(self.source.find(options)), str(folder / "model.onnx")
            self._evaluate(f"fuser.fuse(*{paths!r}, **{self.fusion.keywords!r}) and ''", options)

        if options.earlier is None:
            raise MissingError("no --earlier was given")
        return cached(options.folder / "made" / f"{self.source.name}-{self.name}", fuse) / "model.onnx"

    def load(self, options: Options) -> OnnxModel:
        library = self._evaluate("fuser.ops_library_path()", options)
        return OnnxModel(self.path(options), options.threads, library=library)

    def _evaluate(self, expression: str, options: Options) -> str:
        command = [str(options.earlier), "-I", "-c", f"import fuser; print({expression})"]
        return _output(command).stdout.strip()


def _output(command: Sequence[object]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", str(error)).strip().rpartition("\n")[2]
        raise MissingError(f"{command[0]} failed: {reason}") from error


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
    gguf: Path | None = None  # default: --gguf
    saved_past: int | None = None  # a past that is computed once and kept, as it takes far longer than a turn
    name = "llama.cpp"

    def path(self, options: Options) -> Path:
        if options.llama_bench is None and importlib.util.find_spec("llama_cpp") is None:
            raise MissingError("llama-cpp-python is not installed, and no --llama-bench was given")
        if not (gguf := self.gguf or options.gguf).exists():
            raise MissingError(
                f"it needs {gguf}, from its convert_hf_to_gguf.py and `llama-quantize --pure IN OUT Q4_0`"
            )
        if self.saved_past and options.llama_bench:
            for setting in _FOR_DECODE:
                _saved_past(replace(options, gguf=gguf), self.saved_past, setting)
        return gguf

    def load(self, options: Options) -> "_LlamaRunner":
        return _LlamaRunner(replace(options, gguf=self.path(options)), self.saved_past)


def _saved_past(options: Options, past: int, setting: Setting) -> list[object]:
    """The command that continues a text of `past` tokens, from a cache that is filled on first use."""
    assert options.llama_bench
    command: list[object] = [options.llama_bench.with_name("llama-completion"), "-m", options.gguf]
    command += ["-t", options.threads, "-ngl", 0, "-c", past + 2 * _CONTINUED, "-fit", "off"]
    command += ["-fa", int(setting.flash), "-ctk", setting.cache, "-ctv", setting.cache]
    command += ["-p", " the" * past, "-no-cnv", "--ignore-eos", "--temp", 0, "--perf"]
    name = f"{options.gguf.parent.name}-{options.gguf.stem}-{past}-{int(setting.flash)}-{setting.cache}.past"
    command.append("--prompt-cache")
    saved = cached(options.folder / "made" / name, lambda output: _output([*command, output, "-n", 1]))
    return [*command, saved, "--prompt-cache-ro"]


def _continued(command: Sequence[object]) -> float:
    """The seconds of a token by llama.cpp's own clock, which leaves out loading and sampling."""
    log = _output([*command, "-n", _CONTINUED]).stderr
    if (found := re.search(r"runs +\( *([\d.]+) ms per token", log.rpartition(" eval time =")[2])) is None:
        raise MissingError("llama-completion gave no timing")
    return float(found[1]) / 1e3


class _LlamaRunner:
    """llama.cpp at the setting that is fastest for each step."""

    def __init__(self, options: Options, saved_past: int | None) -> None:
        self._options, self.size = options, options.gguf.stat().st_size
        self._turn = self._in_llama_bench if options.llama_bench else self._in_package
        self._saved_past = saved_past
        self._chosen: dict[Step, Setting] = {}

    def bytes_read(self, step: Step) -> None:
        return None

    def notes(self) -> str:
        settings = "".join(f"- {step}: {setting}\n" for step, setting in self._chosen.items())
        return f"llama.cpp computes the last position's logits only. Its best settings were:\n\n{settings}\n"

    def turn(self, workload: Workload) -> Turn:
        """Every setting gets one trial. The best is then timed afresh, so its luck does not count."""
        assert isinstance(workload, Step)
        step = workload
        settings = _FOR_DECODE if step.new == 1 else _FOR_PROMPTS
        runner = self._options.llama_bench or "llama-cpp-python"
        record = self._options.folder / "llama-trials.json"
        trials = json.loads(record.read_text()) if record.exists() else {}
        keys = {
            each: f"{runner}, {self._options.gguf}, {self._options.threads} threads, {step}, {each}"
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
            return partial(_continued, _saved_past(options, step.past, setting))
        flags = {
            "-m": options.gguf,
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
                samples = json.loads(_output(command).stdout)[0]["samples_ns"]
            except ValueError as error:
                raise MissingError(f"llama-bench gave no timing: {error}") from error
            # It warms up on a whole prompt, but on only one token of decoding.
            return float(mean(samples[1:]) / _GENERATED if decodes else samples[0]) / 1e9

        return turn

    def _in_package(self, step: Step, setting: Setting) -> Turn:
        package = importlib.import_module("llama_cpp")
        try:
            model = package.Llama(
                str(self._options.gguf),
                n_ctx=step.past + step.new,
                n_ubatch=setting.chunk,
                n_threads=self._options.threads,
                n_threads_batch=self._options.threads,
                flash_attn=setting.flash,
                type_k=_GGML_TYPES[setting.cache],
                type_v=_GGML_TYPES[setting.cache],
                verbose=False,
            )
        except ValueError as error:
            raise MissingError(f"llama-cpp-python cannot load it: {error}") from error
        tokens = np.random.default_rng(0).integers(0, model.n_vocab(), step.past + step.new).tolist()
        model.eval(tokens[: step.past])

        def call() -> None:
            model.n_tokens = step.past  # eval drops whatever the cache holds beyond this
            model.eval(tokens[step.past :])

        return turn_of(call)
