"""Our CPU kernels against onnxruntime's MatMulNBits and OpenVINO: `python -m benchmarks.gemm`.

Ours run as the operator inside onnxruntime. Contenders take turns, round after round, on stacks of
layers that together outgrow the cache. A case's speed-up is the median over its rounds; a table's is the
geometric mean over its cases. OpenVINO takes part if it is installed.
"""

import argparse
import itertools
import math
import sys
import time
from collections.abc import Iterator, Sequence

import numpy as np
import onnxruntime

from benchmarks import gemm_tables as tables
from benchmarks.gemm_contenders import OPENVINO, Contender, Form, Stack, contender, openvino, unpin
from benchmarks.gemm_tables import BASELINES, Case
from benchmarks.measuring import print_table, read_bandwidth
from fuser.formats import ALL_BITS
from fuser.kernels import crossovers, native

SHAPES = ["4096x4096", "4096x11008", "11008x4096", "576x1536", "1536x576"]  # K x N
LEAST_ROUNDS, MOST_ROUNDS = 3, 60
# A run takes only as many layers as make this many products, so that many rows stay affordable.
PRODUCTS_PER_RUN = 2**30
CHECKED_ROWS, CHECKED_COLUMNS = 16, 256


def race(
    runners: dict[str, Contender], stacks: Sequence[Stack], m: int, threads: int, seconds: float
) -> Case:
    """Each runner has a stack, and all those have one shape."""
    form, count = stacks[0].form, len(stacks[0].layers)
    a = np.random.default_rng(m).standard_normal((m, form.k), np.float32)
    working = min(count, math.ceil(PRODUCTS_PER_RUN / (m * form.k * form.n)))
    case = Case(form, m, threads, {name: [] for name in runners}, {})

    for (name, runner), stack in zip(runners.items(), stacks, strict=True):
        dtype = "float16" if name.endswith("float16") else "float32"
        checked = a[:CHECKED_ROWS].astype(dtype)
        expected = stack.expected(checked, CHECKED_COLUMNS, dtype)
        actual = runner.run(checked.astype(np.float32), [0])[1][:, :CHECKED_COLUMNS]
        case.errors[name] = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))

    deadline = time.perf_counter() + seconds
    for turn in range(MOST_ROUNDS):
        if turn >= LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        layers = {(turn * working + i) % count for i in range(working)}
        # The order stays the same: then all the others' weights pass between two runs of one contender.
        for name, runner in runners.items():
            case.seconds[name].append(runner.run(a, layers)[0] / working)
    for times in case.seconds.values():
        if len(times) > LEAST_ROUNDS:
            del times[0]  # the round that allocated
    return case


def measure(
    form: Form, names: Sequence[str], rows: Sequence[int], args: argparse.Namespace
) -> Iterator[Case]:
    print(f"{form}, {form.bits} bits: {', '.join(names)}", file=sys.stderr)
    stack = Stack(form, math.ceil((args.megabytes << 20) / len(names) / form.layout().nbytes(form.n)))
    for threads in args.threads:
        runners = {name: contender(name, stack, threads) for name in names}
        for m in rows:
            yield race(runners, [stack] * len(names), m, threads, args.seconds)


def main_part(args: argparse.Namespace) -> None:
    peers = sorted({BASELINES[mode] for mode in args.modes}) + [OPENVINO] * args.openvino
    cases = [
        case
        for (k, n), block_size, zero_point in itertools.product(args.shapes, args.blocks, args.zero_points)
        for case in measure(Form(k, n, block_size, zero_point), [*args.modes, *peers], args.rows, args)
    ]
    bandwidth = {threads: read_bandwidth(threads, 2 * args.megabytes) for threads in args.threads}
    print("### Speed-up over onnxruntime\n")
    tables.speed_ups(cases, {mode: BASELINES[mode] for mode in args.modes})
    if args.openvino:
        print("### Speed-up over OpenVINO\n")
        tables.speed_ups(cases, dict.fromkeys(args.modes, OPENVINO))
    print("### Relative L2 error\n")
    tables.errors(cases)
    if 1 in args.rows:
        print("### Share of read bandwidth at M=1\n")
        tables.bandwidth_shares(cases, args.modes, bandwidth)
    if args.details:
        print("### Every case: microseconds per layer (speed-up over onnxruntime)\n")
        tables.details(cases)


def forms_part(args: argparse.Namespace) -> None:
    slow = {"2 bits": ("packed", 2), "8 bits": ("packed", 8), "float zero points": ("float", 4)}
    groups = {}
    for label, (zero_point, bits) in slow.items():
        forms = [Form(k, n, 32, zero_point, bits) for k, n in args.shapes]
        cases = [case for form in forms for case in measure(form, ["exact", "level 0"], [1], args)]
        groups[label] = cases, {"exact": "level 0"}
    pairs = {f"{mode} float16": mode for mode in args.modes}
    rows = [m for m in args.rows if m in (1, 128)] or args.rows[:1]
    forms = [Form(k, n, 32, "packed") for k, n in args.shapes]
    groups["float16"] = [c for form in forms for c in measure(form, [*pairs, *args.modes], rows, args)], pairs
    for label, (cases, baselines) in groups.items():
        print(f"### Speed-up with {label}\n")
        tables.speed_ups(cases, baselines)


def widths_part(args: argparse.Namespace) -> None:
    rows = []
    for (k, n), block_size, zero_point in itertools.product(args.shapes, args.blocks, args.zero_points):
        forms = [Form(k, n, block_size, zero_point, bits, "float16") for bits in ALL_BITS]
        sizes = {str(form.bits): form.layout().nbytes(n) for form in forms}
        stacks = [Stack(form, math.ceil((args.megabytes << 20) / sum(sizes.values()))) for form in forms]
        for mode, threads in itertools.product(args.modes, args.threads):
            runners = {str(stack.form.bits): contender(mode, stack, threads) for stack in stacks}
            for m in args.rows:
                case = race(runners, stacks, m, threads, args.seconds)
                rows.append([str(forms[0]), mode, str(threads), str(m), *tables.by_width(case, sizes)])
    print("### Time over that of 4 bits (at M=1, also over what the bytes predict from 4 and 8 bits)\n")
    print_table(["weight", "mode", "threads", "M", *(f"{bits} bits" for bits in ALL_BITS)], rows)


def shape(text: str) -> tuple[int, int]:
    k, n = text.split("x")
    return int(k), int(n)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--parts", nargs="+", choices=["main", "forms", "widths"], default=["main", "forms"])
    add("--shapes", nargs="+", type=shape, default=[shape(text) for text in SHAPES], metavar="KxN")
    add("--rows", nargs="+", type=int, default=[1, 4, 16, 128, 512], metavar="M")
    add("--modes", nargs="+", choices=list(BASELINES), default=list(BASELINES))
    add("--threads", nargs="+", type=int, default=[1, 2])
    add("--blocks", nargs="+", type=int, default=[32, 128])
    add("--zero-points", nargs="+", choices=["none", "packed"], default=["none", "packed"])
    add("--megabytes", type=int, default=128, help="of weights in rotation, over all contenders")
    add("--seconds", type=float, default=0.3, help=f"per case, which gets {LEAST_ROUNDS} rounds at least")
    add("--no-openvino", dest="openvino", action="store_false")
    add("--unpinned", action="store_true", help="let the system place the threads")
    add("--details", action="store_true", help="also list every case")
    args = parser.parse_args()
    if args.unpinned:
        unpin()

    peer = openvino() if args.openvino else None
    args.openvino = peer is not None
    isa = native.default_isa()
    print(
        f"{crossovers.processor()}, {isa}, {'measured' if crossovers.apply(isa) else 'shipped'} crossovers; "
        f"onnxruntime {onnxruntime.__version__}; "
        + (f"OpenVINO {peer.__version__.partition('-')[0]}" if peer else "without OpenVINO"),
        end="\n\n",
    )
    if "main" in args.parts:
        main_part(args)
    if "forms" in args.parts:
        forms_part(args)
    if "widths" in args.parts:
        widths_part(args)


if __name__ == "__main__":
    main()
