"""How fusing scales: `python -m benchmarks.scale [PART ...]`.

  layers    time and peak memory for Llama-2-7B's shapes, with 3 and with 32 layers
  nodes     time for 5,000 and for 50,000 nodes, with tiny weights
  run       fuse all 32 layers for each target, then load and run the result
  onnxslim  time and peak memory beside onnxslim, on the torchao export of SmolLM2

The models are built once and cached. With 32 layers the input takes 4 GB of disk, and fusing 8 GB more.
"""

import argparse
import importlib.util
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import scale_jobs as jobs
from benchmarks.measuring import file_bytes, print_table
from benchmarks.models import hub, llama_shaped
from benchmarks.models.hub import CACHE, cached, scratch
from benchmarks.models.llama_shaped import Size

TINY = Size(layers=1, hidden=64, intermediate=128, vocabulary=128)
NARROW = Size(hidden=256, intermediate=704, vocabulary=1024)
ROUNDS = 3
PARTS = ("layers", "nodes", "run", "onnxslim")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--small", action="store_true", help="tiny models, to see that the benchmark works")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part is named {min(unknown)}")
    parts, small = arguments.parts or PARTS, arguments.small
    size = replace(NARROW, layers=4) if small else Size()
    if "layers" in parts:
        compare_sizes([replace(size, layers=3), size], "s per GB")
    if "nodes" in parts:
        compare_sizes([with_nodes(count // (20 if small else 1)) for count in (5_000, 50_000)], "ms per node")
    if "run" in parts:
        load_and_run(size)
    if "onnxslim" in parts:
        if importlib.util.find_spec("onnxslim") is None:
            print("onnxslim is not installed: skipped")
        else:
            beside_onnxslim(model_of(size) if small else hub.smollm2_torchao())


def with_nodes(count: int) -> Size:
    one, two = (len(llama_shaped.build(replace(TINY, layers=layers)).graph) for layers in (1, 2))
    return replace(TINY, layers=1 + round((count - one) / (two - one)))


def model_of(size: Size) -> Path:
    return cached(CACHE / "scale" / f"{size.name}.onnx", partial(llama_shaped.write, size))


def megabytes(count: int) -> str:
    return f"{count / 1e6:,.0f} MB"


def fuse_all(size: Size, output: Path, target: str) -> jobs.Measured:
    measured = jobs.measure(jobs.fuse, model_of(size), output, target)
    if not measured.result["fused"] == measured.result["proved"] == size.weights:
        raise SystemExit(
            f"{size.name}: not all {size.weights} weights were fused and proved: {measured.result}"
        )
    return measured


def compare_sizes(sizes: list[Size], unit: str) -> None:
    rows = []
    for size in sizes:
        with scratch() as folder:
            measured = fuse_all(size, folder / "fused.onnx", "onnxruntime")
        seconds, nodes, stored = (
            measured.result["seconds"],
            measured.result["nodes"],
            file_bytes(model_of(size)),
        )
        rate = seconds / (stored / 1e9) if unit == "s per GB" else 1e3 * seconds / nodes
        busy = measured.cpu_seconds / measured.wall_seconds
        counts = [size.layers, size.weights, f"{nodes:,}", megabytes(stored)]
        rows.append(
            [*counts, f"{seconds:.1f} s", f"{rate:.2f}", f"{busy:.2f}", megabytes(measured.peak_bytes)]
        )
    print_table(["layers", "weights fused", "nodes", "input", "time", unit, "cores busy", "peak RSS"], rows)


def load_and_run(size: Size) -> None:
    rows, logits = [], []
    for target in ("onnxruntime", "fuser"):
        with scratch() as folder:
            model = folder / "fused.onnx"
            fusing = fuse_all(size, model, target)
            running = jobs.measure(jobs.run, model, target, folder / "logits.npy")
            logits.append(np.load(folder / "logits.npy"))
            rows.append(
                [
                    target,
                    f"{fusing.result['seconds']:.1f} s",
                    megabytes(fusing.peak_bytes),
                    megabytes(file_bytes(model)),
                    f"{running.result['load_seconds']:.2f} s",
                    f"{running.result['token_seconds']:.3f} s",
                    megabytes(running.peak_bytes),
                    f"{running.peak_bytes / file_bytes(model):.2f}",
                ]
            )
    headings = ["target", "fuse", "peak RSS, fusing", "file", "load", "one token", "peak RSS, running"]
    print_table([*headings, "RSS / file"], rows)
    error = np.abs(logits[0] - logits[1]).max() / np.abs(logits[0]).max()
    print(f"Logits: deviation {logits[0].std():.2f}; the targets differ by {error:.1e} of the largest.\n")
    if not error < 1e-3:
        raise SystemExit("the two targets disagree")


def beside_onnxslim(model: Path) -> None:
    """The two take turns, and the round with the median ratio is shown."""
    rounds = []
    for _ in range(ROUNDS):
        with scratch() as folder:
            fused, slim = folder / "fused.onnx", folder / "slim.onnx"
            pair = jobs.measure(jobs.fuse, model, fused, "onnxruntime"), jobs.measure(jobs.slim, model, slim)
            rounds.append(pair)
            sizes = file_bytes(fused), file_bytes(slim)
    ours, theirs = sorted(rounds, key=lambda pair: pair[1].wall_seconds / pair[0].wall_seconds)[ROUNDS // 2]
    rows = [
        [tool, f"{measured.wall_seconds:.1f} s", megabytes(measured.peak_bytes), megabytes(size)]
        for tool, measured, size in zip(("onnx-fuser", "onnxslim"), (ours, theirs), sizes, strict=True)
    ]
    print_table(
        [f"{model.name}, {megabytes(file_bytes(model))}", "whole process", "peak RSS", "output"], rows
    )
    print(
        f"onnx-fuser fused {ours.result['fused']} of {ours.result['weights']} weights, at "
        f"{theirs.wall_seconds / ours.wall_seconds:.1f}x the speed and "
        f"{ours.peak_bytes / theirs.peak_bytes:.2f}x the memory.\n"
    )


if __name__ == "__main__":
    main()
