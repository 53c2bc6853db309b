"""Two builds of the native library, timed in turns on the same models in one process.

    python -m benchmarks.compilers FIRST.so SECOND.so

A cell is the second's time over the first's: the median over the rounds, and the quartiles.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import fuser
from benchmarks.gemm_contenders import Array, Form, Stack
from benchmarks.measuring import print_row
from benchmarks.models import llama_shaped
from benchmarks.models.llama_shaped import HEAD_SIZE, Size
from fuser.formats import DOMAIN
from fuser.kernels import library
from fuser.probing.model_builder import ModelBuilder

ACCURACIES = ("exact", "int16", "int8")
FORMS = (Form(2048, 1024, 32, "none"), Form(2048, 1024, 128, "packed", bits=8))
ROWS = (1, 4, 128)
DECODER = Size(layers=4, hidden=576, intermediate=1536, vocabulary=8192)
HEADS, KEY_HEADS = DECODER.hidden // HEAD_SIZE, 3
STEPS = ((1, 1024), (128, 0))
"""New tokens, and tokens in the cache."""
BURST_SECONDS = 0.004


@dataclass(frozen=True)
class Case:
    name: str
    model: bytes
    feed: dict[str, Array]


def _normal(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def products() -> Iterator[Case]:
    for form in FORMS:
        for accuracy in ACCURACIES:
            model = Stack(form, 1).tiled_model(accuracy, "float32")
            for rows in ROWS:
                name = f"{form.bits}-bit product, {accuracy}, M = {rows}"
                yield Case(name, model, {"a0": _normal(rows, form.k)})


def attentions() -> Iterator[Case]:
    g = ModelBuilder()
    settings: dict[str, Any] = {"heads": HEADS, "kv_heads": KEY_HEADS, "scale": HEAD_SIZE**-0.5}
    inputs = [g.declare(np.float32, None, name) for name in "qkv"]
    g.output(g.node("TiledAttention", *inputs, domain=DOMAIN, causal=1, **settings), np.float32)
    model = g.model().SerializeToString()
    for queries, keys in ((1, 1024), (4, 1024), (256, 256)):
        feed = {name: _normal(1, KEY_HEADS, keys, HEAD_SIZE) for name in "kv"}
        feed["q"] = _normal(1, HEADS, queries, HEAD_SIZE)
        yield Case(f"attention, {queries} by {keys}", model, feed)


def decoders() -> Iterator[Case]:
    with tempfile.TemporaryDirectory() as folder:
        llama_shaped.write(DECODER, path := Path(folder, "decoder.onnx"), KEY_HEADS)
        models = {a: fuser.fuse(path, target="fuser", accuracy=a).model for a in ("exact", "int8")}
    for accuracy, model in models.items():
        for new, past in STEPS:
            caches = [value.name for value in model.graph.input if value.name.startswith("past")]
            feed = {name: _normal(1, KEY_HEADS, past, HEAD_SIZE) for name in caches}
            feed["inputs_embeds"] = _normal(1, new, DECODER.hidden)
            feed["attention_mask"] = np.ones((1, past + new), np.int64)
            feed["position_ids"] = np.arange(past, past + new, dtype=np.int64)[None]
            yield Case(f"decoder, {accuracy}, {new} after {past}", model.SerializeToString(), feed)


def _runner(case: Case, operators: Path, threads: int) -> Callable[[], Array]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.register_custom_ops_library(str(operators.resolve()))
    session = onnxruntime.InferenceSession(case.model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, case.feed)[0]


def ratios(case: Case, libraries: list[Path], threads: int, seconds: float) -> list[float]:
    """Where a session's buffers happen to lie changes its speed, so each library gets several."""
    clock = time.thread_time if threads == 1 else time.perf_counter

    def burst(run: Callable[[], Array]) -> float:
        run()
        start, runs = clock(), 0
        while not runs or clock() - start < BURST_SECONDS:
            run()
            runs += 1
        return (clock() - start) / runs

    found: list[float] = []
    for turn in range(4):
        order = slice(None, None, -1 if turn % 2 else 1)
        first, second = [_runner(case, path, threads) for path in libraries[order]][order]
        if not np.allclose(first(), second(), rtol=1e-3, atol=1e-3):
            raise SystemExit(f"the libraries disagree on {case.name}")
        until = clock() + seconds / 4
        while clock() < until:
            times = burst(first), burst(second), burst(second), burst(first)
            found.append((times[1] + times[2]) / (times[0] + times[3]))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("libraries", nargs=2, type=Path)
    parser.add_argument("--isa", nargs="+", help="default: all that this processor runs, but portable")
    parser.add_argument("--threads", type=int, default=1, help="one is timed in CPU time")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each cell")
    parser.add_argument("--only", default="", help="the cases with this in their name")
    given = parser.parse_args()
    runs = library.load().fuser_check_isa
    isas = given.isa or [isa for isa in ("avx512vnni", "avxvnni", "avx2", "neon") if not runs(isa.encode())]

    print_row(["", *isas])
    print_row(["---"] * (1 + len(isas)))
    medians = []
    for case in (case for kind in (products, attentions, decoders) for case in kind()):
        if given.only not in case.name:
            continue
        cells = []
        for isa in isas:
            os.environ["ONNX_FUSER_ISA"] = isa
            found = ratios(case, given.libraries, given.threads, given.seconds)
            low, median, high = np.percentile(found, [25, 50, 75])
            medians.append(median)
            cells.append(f"{median:.2f} ({low:.2f} to {high:.2f})")
        print_row([case.name, *cells])
    print(f"\nGeometric mean {np.exp(np.mean(np.log(medians))):.3f}, worst {max(medians):.3f}")


if __name__ == "__main__":
    main()
