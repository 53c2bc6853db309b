"""Fused models against llama.cpp, onnxruntime-genai's builder and onnxruntime's optimizer."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

import onnxruntime

from benchmarks.hub import CACHE
from benchmarks.race import decoder, encoders, llama, quality, quantizing, shaped
from benchmarks.race.options import Options
from fuser.kernels import crossovers, native

PARTS = {
    "decoder": decoder,
    "shaped": shaped,
    "encoders": encoders,
    "quality": quality,
    "quantizing": quantizing,
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).absolute()


def parse() -> argparse.Namespace:
    names = sorted({name for part in PARTS.values() for name in part.NAMES})
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    add("--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--rounds", type=positive, default=5, help="in each round, every contender runs for one turn")
    add("--threads", type=positive, default=2)
    add("--tokens", type=positive, default=3072, help="of text in the quality part")
    add("--folder", type=Path, help="keeps models between runs; empty its fused/ when the fuser changes")
    add("--prepare", action="store_true", help="make the models, and measure nothing")
    add("--builder", type=existing, help="the model that onnxruntime-genai's builder wrote, or its folder")
    add("--llama-bench", type=existing, help="default: the llama-cpp-python package")
    add("--gguf", type=existing, default=llama.GGUF, help="SmolLM2 in pure Q4_0 (default: %(default)s)")
    return parser.parse_args()


def main() -> None:
    given = vars(parse())
    parts = given.pop("parts")
    print(
        f"{crossovers.processor()}, {native.default_isa()}; onnxruntime {onnxruntime.__version__}; "
        f"{given['threads']} unpinned threads; {given['rounds']} rounds\n"
    )
    with ExitStack() as stack:
        if given["folder"] is None:
            CACHE.mkdir(parents=True, exist_ok=True)  # the models take gigabytes, and /tmp may be in memory
            given["folder"] = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=CACHE)))
        for part in parts:
            PARTS[part].run(Options(**given))


if __name__ == "__main__":
    main()
