"""Real models, fused: their speed beside other tools, their quality, and their size and memory."""

import argparse
from contextlib import nullcontext
from pathlib import Path

import onnxruntime

from benchmarks.models import hub
from benchmarks.race.contenders import Options, excused
from benchmarks.race.parts import PARTS
from fuser.kernels import crossovers, native


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).absolute()


def parse() -> argparse.Namespace:
    measurements = [each for part in PARTS.values() for each in part]
    names = sorted({contender.name for each in measurements for contender in each.contenders})
    models = sorted({each.source.name for each in measurements})
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    add("--models", nargs="+", choices=models, default=models, metavar="MODEL", help=", ".join(models))
    add("--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--rounds", type=positive, default=5, help="in each round, every contender runs for one turn")
    add("--threads", type=positive, default=2)
    add("--tokens", type=positive, default=3072, help="of text in the quality part")
    add("--folder", type=Path, help="keeps models between runs; empty its fused/ when the fuser changes")
    add("--prepare", action="store_true", help="make the models, and measure nothing")
    add("--builder", type=existing, help="the model that onnxruntime-genai's builder wrote, or its folder")
    add("--llama-bench", type=existing, help="default: the llama-cpp-python package")
    add("--llama-convert", type=existing, help="llama.cpp's convert_hf_to_gguf.py, to make its models")
    add("--gguf", type=existing, help="SmolLM2 in pure Q4_0, if it is not to be made")
    add("--plots", type=existing, metavar="FOLDER", help="where the frontier part draws speed against KL")
    add(
        "--earlier", type=existing, metavar="PYTHON", help="of an environment with another onnx-fuser to race"
    )
    return parser.parse_args()


def main() -> None:
    given = vars(parse())
    parts, models, only, prepare, kept = map(given.pop, ("parts", "models", "only", "prepare", "folder"))
    print(
        f"{crossovers.processor()}, {native.default_isa()}; onnxruntime {onnxruntime.__version__}; "
        f"{given['threads']} unpinned threads; {given['rounds']} rounds\n"
    )
    measurements = [each for part in parts for each in PARTS[part] if each.source.name in models]
    with nullcontext(kept) if kept else hub.scratch() as folder:
        options = Options(folder=folder.absolute(), **given)
        for measurement in measurements:
            chosen = []
            for contender in (each for each in measurement.contenders if each.name in only):
                with excused(contender.name):
                    contender.path(options)
                    chosen.append(contender)
            if chosen:
                with excused(measurement.source.name):
                    measurement.prepare(chosen, options)
                    if not prepare:
                        measurement.run(chosen, options)


if __name__ == "__main__":
    main()
