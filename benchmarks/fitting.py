"""What fitting gains on stock onnxruntime, and the profiles' costs: `python -m benchmarks.fitting`.

Each weight runs as a plain MatMulNBits, as `fuse` fits it for both CPU targets, and as a chain that
onnxruntime folds to a float32 MatMul. Times are given over the last, which is the profiles' unit of cost.
"""

import argparse
import math
import statistics

import onnx

import fuser
from benchmarks.gemm import race
from benchmarks.gemm_contenders import Contender, Form, OnnxRuntime, Stack
from benchmarks.measuring import print_table

SIZE = 2048
WEIGHTS = {
    "4 bits": Form(SIZE, SIZE, 32, "none"),
    "4 bits, float zero points": Form(SIZE, SIZE, 32, "float"),
    "2 bits": Form(SIZE, SIZE, 32, "packed", 2),
    "8 bits": Form(SIZE, SIZE, 32, "packed", 8),
}
FITTED = {
    "fitted": ("onnxruntime", "exact"),
    "fitted, int8": ("onnxruntime", "int8"),
    **{f"fuser {accuracy}": ("fuser", accuracy) for accuracy in ("exact", "int16", "int8")},
}
FLOAT = "float32"


def contenders(stack: Stack, threads: int) -> dict[str, Contender]:
    plain = onnx.load_from_string(stack.stock_model(0))
    models = {FLOAT: fuser.unfuse(plain, style="unpack").model, "plain": plain}
    for name, (target, accuracy) in FITTED.items():
        models[name] = fuser.fuse(plain, target=target, accuracy=accuracy, strict=True).model
    return {
        name: OnnxRuntime(stack, model.SerializeToString(), threads, "float32")
        for name, model in models.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 64], metavar="M")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--megabytes", type=int, default=16, help="of packed weights for each contender")
    parser.add_argument("--seconds", type=float, default=2, help="per row of the table")
    args = parser.parse_args()
    names, rows = ["plain", *FITTED], []
    for label, form in WEIGHTS.items():
        stack = Stack(form, math.ceil((args.megabytes << 20) / form.layout().nbytes(form.n)))
        runners = contenders(stack, args.threads)
        for m in args.rows:
            case = race(runners, [stack] * len(runners), m, args.threads, args.seconds)
            unit = f"{statistics.median(case.seconds[FLOAT]) * 1e3:.2f} ms"
            rows.append([label, m, unit, *(f"{1 / case.speed_up(name, FLOAT):.2f}" for name in names)])
    print_table(["weight", "M", FLOAT, *names], rows)


if __name__ == "__main__":
    main()
