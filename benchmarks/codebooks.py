"""NF4 and float4 weights on our kernel, against stock MatMulBnb4: `python -m benchmarks.codebooks`.

The contenders take turns on one thread, each on several layers. A figure is MatMulBnb4's median time over the
contender's, so more is better. The float32 column is what onnxruntime makes of a lookup chain at load.
"""

import argparse
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import fuser
from benchmarks.measuring import print_table
from fuser.kernels import native
from fuser.kernels.variants import VARIANTS
from fuser.operators.lowbit.matmul_bnb4 import CODEBOOKS
from fuser.probing.model_builder import ModelBuilder

SIZE, BLOCK, NF4 = 2048, 64, 1
STOCK = "MatMulBnb4"


def nf4_model(layers: int) -> onnx.ModelProto:
    """Each layer has an input of its own, so that `fuse` joins none."""
    rng, g = np.random.default_rng(0), ModelBuilder()
    form: dict[str, Any] = {"K": SIZE, "N": SIZE, "block_size": BLOCK, "quant_type": NF4}
    for i in range(layers):
        codes, absmax = rng.integers(0, 256, SIZE**2 // 2, np.uint8), rng.random(SIZE**2 // BLOCK, np.float32)
        a = g.declare(np.float32, ["m", SIZE], f"a{i}")
        g.output(g.node(STOCK, a, codes, absmax, domain="com.microsoft", **form), np.float32, ["m", SIZE])
    return g.model()


def models(layers: int) -> Iterator[tuple[str, onnx.ModelProto]]:
    stock = nf4_model(layers)
    chain = fuser.unfuse(stock, style="unpack").model
    yield STOCK, stock
    yield "float32", chain
    yield "NF4", fuser.fuse(stock, target="fuser", strict=True).model
    float4 = onnx.load_from_string(chain.SerializeToString())
    levels = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    for tensor in float4.graph.initializer:
        if tuple(numpy_helper.to_array(tensor).ravel()[:17]) == CODEBOOKS[NF4]:
            tensor.CopyFrom(numpy_helper.from_array(levels, tensor.name))
    for accuracy in ("exact", "int16", "int8"):
        yield f"float4 {accuracy}", fuser.fuse(float4, target="fuser", accuracy=accuracy, strict=True).model


def speed_ups(files: dict[str, bytes], m: int, rounds: int) -> list[str]:
    sessions, seconds = {}, {name: list[float]() for name in files}
    for name, file in files.items():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        sessions[name] = fuser.session(file, options)
    a = np.random.default_rng(m).standard_normal((m, SIZE), np.float32)
    feeds = {value.name: a for value in sessions[STOCK].get_inputs()}
    for _ in range(rounds):
        for name, session in sessions.items():
            start = time.thread_time()
            session.run(None, feeds)
            seconds[name].append(time.thread_time() - start)
    stock, *others = (statistics.median(times) / len(feeds) for times in seconds.values())
    return [f"{stock * 1e3:.2f} ms", *(f"{stock / other:.1f}" for other in others)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 64], metavar="M")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    files = {name: model.SerializeToString() for name, model in models(args.layers)}
    rows = []
    for isa in dict.fromkeys(
        v.family for v in VARIANTS if v.backend == "native" and not native.unavailable(v)
    ):
        os.environ["ONNX_FUSER_ISA"] = isa
        rows += [[f"`{isa}`", m, *speed_ups(files, m, args.rounds)] for m in args.rows]
    print_table(["Instruction set", "M", *files], rows)


if __name__ == "__main__":
    main()
