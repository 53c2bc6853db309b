"""llama.cpp as a contender, at the setting that is fastest for each step."""

import importlib
import importlib.util
import json
import subprocess
from dataclasses import dataclass
from statistics import mean

import numpy as np

from benchmarks.race.contenders import MissingError
from benchmarks.race.options import Options
from benchmarks.race.steps import TOKEN_IDS, Step
from benchmarks.race.timing import Turn, turn_of, wait_until_idle
from benchmarks.smollm2.exports import FOLDER

NAME = "llama.cpp"
GGUF = FOLDER / "q4_0.gguf"
_GENERATED, _REPEATS = 16, 4
_GGML_TYPES = {"f16": 1, "q8_0": 8, "bf16": 30}  # as GGUF files number them


@dataclass(frozen=True)
class Setting:
    flash: bool
    cache: str = "f16"
    chunk: int = 512  # tokens of a prompt that are computed together

    def __str__(self) -> str:
        return f"flash attention {'on' if self.flash else 'off'}, {self.cache} cache, ubatch {self.chunk}"


# A quantized cache of values needs flash attention.
_FOR_DECODE = [Setting(flash, cache) for flash in (False, True) for cache in ("f16", "bf16")]
_FOR_DECODE.append(Setting(True, "q8_0"))
_FOR_PROMPTS = [
    *_FOR_DECODE,
    Setting(False, chunk=128),
    Setting(True, chunk=128),
    Setting(False, "bf16", 128),
]


class Llama:
    def __init__(self, options: Options) -> None:
        if options.llama_bench is None and importlib.util.find_spec("llama_cpp") is None:
            raise MissingError("llama-cpp-python is not installed, and no --llama-bench was given")
        if not options.gguf.exists():
            raise MissingError(
                "it needs --gguf, from its convert_hf_to_gguf.py and `llama-quantize --pure IN OUT Q4_0`"
            )
        self._options = options
        self._turn = self._in_llama_bench if options.llama_bench else self._in_package
        self.chosen: dict[Step, Setting] = {}

    def turn(self, step: Step) -> Turn:
        """Every setting gets one trial. The best is then timed afresh, so its luck does not count."""
        settings = _FOR_DECODE if step.new == 1 else _FOR_PROMPTS
        runner = self._options.llama_bench or "llama-cpp-python"
        record = self._options.folder / "llama-trials.json"
        trials = json.loads(record.read_text()) if record.exists() else {}
        keys = {each: f"{runner}, {self._options.threads} threads, {step}, {each}" for each in settings}
        for setting, key in keys.items():
            if key not in trials:
                wait_until_idle()
                trials[key] = step.tokens / self._turn(step, setting)()
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(trials, indent=1))
        self.chosen[step] = max(settings, key=lambda setting: trials[keys[setting]])
        return self._turn(step, self.chosen[step])

    def _in_llama_bench(self, step: Step, setting: Setting) -> Turn:
        options, decodes = self._options, step.new == 1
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
                done = subprocess.run(command, capture_output=True, text=True, check=True)
                samples = json.loads(done.stdout)[0]["samples_ns"]
            except (OSError, ValueError, subprocess.CalledProcessError) as error:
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
        tokens = np.random.default_rng(0).integers(0, TOKEN_IDS, step.past + step.new).tolist()
        model.eval(tokens[: step.past])

        def call() -> None:
            model.n_tokens = step.past  # eval drops whatever the cache holds beyond this
            model.eval(tokens[step.past :])

        return turn_of(call)
