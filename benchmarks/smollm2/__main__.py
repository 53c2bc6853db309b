"""Export SmolLM2-135M-Instruct in int4 both ways, fuse it, and compare the results with the originals."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.smollm2 import parts
from benchmarks.smollm2.exports import FOLDER
from benchmarks.smollm2.forms import Forms

MODEL_PARTS = {"fusion": parts.fusion, "greedy": parts.greedy, "memory": parts.memory}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.smollm2", description=__doc__)
    every_part, producers = [*MODEL_PARTS, "kernels"], list(parts.WEIGHTS)
    parser.add_argument("--parts", nargs="+", choices=every_part, default=every_part)
    parser.add_argument("--models", nargs="+", choices=producers, default=producers)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9, help="of the kernels' timing")
    parser.add_argument("--depth", type=int, default=64, help="tokens in the cache when memory is measured")
    parser.add_argument("--tokens", type=int, default=24, help="greedy tokens to compare")
    options = parser.parse_args()

    goals = []
    chosen = [part for name, part in MODEL_PARTS.items() if name in options.parts]
    for producer in options.models if chosen else ():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:  # a gigabyte, and /tmp may be in memory
            forms = Forms(producer, Path(folder))
            for part in chosen:
                goals += [replace(goal, text=f"{producer}, {goal.text}") for goal in part(forms, options)]
    if "kernels" in options.parts:
        goals += parts.kernels(options)
    rows = [[goal.text, goal.measured, "yes" if goal.met else "NO"] for goal in goals]
    parts.print_section("Goals", ["goal", "measured", "met"], rows)


if __name__ == "__main__":
    main()
