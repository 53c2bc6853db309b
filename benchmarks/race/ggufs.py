"""llama.cpp's files, made by its own programs as a careful user would make them."""

import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.models import hub
from benchmarks.race.contenders import Options
from benchmarks.race.peers import output_of

_TOKENS = 512
_OPENINGS = 2 * (
    *("The", "In", "It was", "def"),
    *("<|im_start|>user\nHow", "<|im_start|>user\nWrite", "Le", "We show that"),
)


def program(name: str, options: Options) -> Path:
    if options.llama_bench is None:
        raise hub.MissingError(f"it needs llama-{name}, which is looked for beside --llama-bench")
    return options.llama_bench.with_name(f"llama-{name}")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    passages: int  # of text for its importance matrix

    def halves(self, options: Options) -> Path:
        def convert(output: Path) -> None:
            if options.llama_convert is None:
                raise hub.MissingError(f"making {self.folder / output.name} needs --llama-convert")
            script = [sys.executable, options.llama_convert]
            output_of([*script, hub.checkpoint(self.name), "--outtype", "f16", "--outfile", output])

        return hub.cached(self.folder / "f16.gguf", convert)

    def importance(self, options: Options) -> Path:
        def gather(output: Path) -> None:
            command: list[object] = [program("imatrix", options), "-m", self.halves(options), "-o", output]
            command += ["-f", _written(options), "--parse-special", "--chunks", self.passages]
            output_of([*command, "-c", _TOKENS, "-b", _TOKENS, "-t", options.threads, "--no-ppl"])

        return hub.cached(self.folder / "imatrix.gguf", gather)


SMALL = Checkpoint(hub.SMOLLM2, hub.SMOLLM2_FOLDER, len(_OPENINGS))
LARGE = Checkpoint(hub.SMOLLM2_LARGE, hub.SMOLLM2_LARGE_FOLDER, len(_OPENINGS) // 2)


@dataclass(frozen=True)
class Gguf:
    """Q4_0 is pure, which is llama.cpp's fastest. Q8_0 ignores an importance matrix. The others have one."""

    checkpoint: Checkpoint
    type: str

    def path(self, options: Options) -> Path:
        def quantize(output: Path) -> None:
            print(f"making {self.checkpoint.folder / output.name}", file=sys.stderr)
            command: list[object] = [program("quantize", options)]
            if self.type == "Q4_0":
                command.append("--pure")
            elif self.type != "Q8_0":
                command += ["--imatrix", self.checkpoint.importance(options)]
            output_of([*command, self.checkpoint.halves(options), output, self.type, options.threads])

        return hub.cached(self.checkpoint.folder / f"{self.type.lower()}.gguf", quantize)


def _written(options: Options) -> Path:
    """Text that SmolLM2-135M writes from openings of several kinds."""

    def write(output: Path) -> None:
        model = Gguf(SMALL, "Q8_0").path(options)
        command: list[object] = [program("completion", options), "-m", model, "-t", options.threads]
        command += ["-c", 2 * _TOKENS, "-n", _TOKENS, "-fit", "off", "--temp", 1]
        command += ["-no-cnv", "--ignore-eos", "--special"]
        texts = [output_of([*command, "-p", x, "-s", seed]).stdout for seed, x in enumerate(_OPENINGS)]
        output.write_text("".join(texts), encoding="utf-8")

    return hub.cached(SMALL.folder / "written.txt", write)
