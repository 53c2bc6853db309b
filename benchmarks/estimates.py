"""The gains that the summary estimates for its options, beside the measured ones.

    python -m benchmarks.estimates [--model DECODER.onnx]

Without a model it makes a small Llama with random int4 weights and a float head.
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks.llama_shaped import Size
from benchmarks.markdown import print_table
from benchmarks.race import shaped_model
from benchmarks.race.steps import Decoder, Step
from benchmarks.race.timing import interleave
from fuser.cli import main as command

SIZE = Size(layers=6, hidden=1024, intermediate=2816, vocabulary=32000)
KEY_HEADS = 4
STARTS = ("", "--target fuser --accuracy int8", "--target fuser --accuracy int8 --shared-cache")
STEPS = {
    "each token": Step(1, 1, 64),
    "each token after 2,048": Step(1, 1, 2048),
    "a prompt of 512": Step(1, 512),
}


def write_model(path: Path) -> Path:
    shaped_model.write(SIZE, KEY_HEADS, path.with_name("int4.onnx"))
    model = onnx.load(path.with_name("int4.onnx"))
    head = np.random.default_rng(0).standard_normal((SIZE.hidden, SIZE.vocabulary), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(head / np.float32(SIZE.hidden**0.5), "head"))
    next(node for node in model.graph.node if "logits" in node.output).input[1] = "head"
    onnx.save(model, path, save_as_external_data=True)
    return path


def fuse(model: Path, output: Path, options: str) -> list[dict[str, str]]:
    """Gives the suggestions."""
    report = output.with_suffix(".json")
    with contextlib.redirect_stdout(io.StringIO()):
        if command(["fuse", str(model), str(output), "--report", str(report), *options.split()]):
            raise SystemExit(f"fuse {options} failed")
    return list(json.loads(report.read_text())["suggestions"])


def rows(model: Path, folder: Path, threads: int, rounds: int) -> Iterator[tuple[str, ...]]:
    seen: set[tuple[str, bool]] = set()
    for start in STARTS:
        offered = fuse(model, folder / "start.onnx", start)
        before = Decoder(folder / "start.onnx", threads, "--shared-cache" in start)
        for each in offered:
            if (key := (each["options"], "fuser" in start)) in seen:
                continue
            seen.add(key)
            options, step = f"{start} {each['options']}", STEPS[each["workload"]]
            fuse(model, folder / "faster.onnx", options)
            after = Decoder(folder / "faster.onnx", threads, "--shared-cache" in options)
            seconds = interleave({"before": before.turn(step), "after": after.turn(step)}, rounds)
            ratio = statistics.median(old / new for old, new in zip(*seconds.values(), strict=True))
            given = f"`{start}`" if start else "nothing"
            yield given, f"`{each['options']}`", each["workload"], f"{each['speedup']:.2f}x", f"{ratio:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path, help="a decoder with a cache, named as transformers names them")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="onnx-fuser-") as scratch:
        model = arguments.model or write_model(Path(scratch, "model.onnx"))
        found = rows(model, Path(scratch), arguments.threads, arguments.rounds)
        print_table(("Given", "Added", "For", "Estimated", "Measured"), found)


if __name__ == "__main__":
    main()
