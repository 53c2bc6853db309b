"""Stacked weights, as exported and as fused: `python -m benchmarks.experts`.

Each stack is int4 in blocks of 32, behind a DequantizeLinear. Every run takes the next of several seeded
routings, so that it does not find its experts in the cache. Times are medians of interleaved rounds.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import fuser
from benchmarks.measuring import interleave, print_table, turn_of

ROUTINGS = 16
FUSED = {
    "stock": ("onnxruntime", "exact"),
    "stock, int8": ("onnxruntime", "int8"),
    "fuser": ("fuser", "exact"),
    "fuser, int8": ("fuser", "int8"),
}
PICKED = """(float[tokens, 1, 1, {k}] x, int64[tokens, top] ids) => (float[tokens, top, 1, {n}] y) {{
    w = DequantizeLinear<axis=1, block_size=32>(codes, scales)
    picked = Gather(w, ids)  y = MatMul(x, picked) }}"""
ALL = """(float[{count}, tokens, {k}] x) => (float[{count}, tokens, {n}] y) {{
    w = DequantizeLinear<axis=1, block_size=32>(codes, scales)  y = MatMul(x, w) }}"""


@dataclass(frozen=True)
class Stack:
    count: int
    k: int
    n: int
    top: int | None
    """How many matrices each token picks. None if each matrix has rows of its own."""

    def model(self) -> onnx.ModelProto:
        text = (ALL if self.top is None else PICKED).format(count=self.count, k=self.k, n=self.n)
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> stack {text}')
        rng = np.random.default_rng(0)
        codes = rng.integers(-8, 8, (self.count, self.k, self.n), np.int8).astype(ml_dtypes.int4)
        scales = rng.uniform(0.01, 0.1, (self.count, self.k // 32, self.n)).astype(np.float32)
        model.graph.initializer.extend(
            [numpy_helper.from_array(codes, "codes"), numpy_helper.from_array(scales, "scales")]
        )
        return model

    def run_of(self, model: onnx.ModelProto, tokens: int, threads: int) -> Callable[[], object]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session, rng = fuser.session(model.SerializeToString(), options), np.random.default_rng(1)
        shape = (self.count, tokens, self.k) if self.top is None else (tokens, 1, 1, self.k)
        x = rng.standard_normal(shape, np.float32)
        routings = rng.random((ROUTINGS, tokens, self.count)).argsort(-1)[..., : self.top].copy()
        feeds = itertools.cycle([{"x": x, "ids": ids} if self.top else {"x": x} for ids in routings])
        return lambda: session.run(None, next(feeds))


STACKS = {
    "1 of 8 experts of 2048 x 1024": Stack(8, 2048, 1024, 1),
    "4 of 64 experts of 1024 x 512": Stack(64, 1024, 512, 4),
    "32 heads of 512 x 128": Stack(32, 512, 128, None),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = []
    for label, stack in STACKS.items():
        models = {"as exported": stack.model()}
        for name, (target, accuracy) in FUSED.items():
            models[name] = fuser.fuse(
                models["as exported"], target=target, accuracy=accuracy, strict=True
            ).model
        for tokens in args.tokens:
            turns = {name: turn_of(stack.run_of(x, tokens, args.threads)) for name, x in models.items()}
            seconds = interleave(turns, args.rounds)
            rows.append(
                [label, tokens, *(f"{statistics.median(each) * 1e3:.3g}" for each in seconds.values())]
            )
    print_table(["stack", "tokens", "as exported, ms", *FUSED], rows)


if __name__ == "__main__":
    main()
