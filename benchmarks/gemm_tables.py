"""The measurements of benchmarks/gemm.py, and their Markdown tables."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median, quantiles

from benchmarks.gemm_contenders import Form
from benchmarks.measuring import print_table

BASELINES = {"int8": "level 4", "int16": "level 4", "exact": "level 0"}
ROW_CLASSES = (range(1, 2), range(2, 17), range(17, 128), range(128, 2**31))


@dataclass(frozen=True)
class Case:
    form: Form
    m: int
    threads: int
    seconds: dict[str, list[float]]  # per contender: for one layer, in each round
    errors: dict[str, float]

    def ratios(self, ours: str, theirs: str) -> list[float]:
        return [slow / fast for fast, slow in zip(self.seconds[ours], self.seconds[theirs], strict=True)]

    def speed_up(self, ours: str, theirs: str) -> float:
        return median(self.ratios(ours, theirs))


def speed_ups(cases: Sequence[Case], baselines: Mapping[str, str]) -> None:
    """The spread is the geometric mean of the cases' lower and of their upper quartiles over rounds."""
    rows = []
    thread_counts = sorted({case.threads for case in cases})
    for (ours, theirs), heights, threads in itertools.product(baselines.items(), ROW_CLASSES, thread_counts):
        if not (group := [c for c in cases if c.m in heights and c.threads == threads]):
            continue
        quartiles = [quantiles(case.ratios(ours, theirs), n=4, method="inclusive") for case in group]
        low, middle, high = map(geometric_mean, zip(*quartiles, strict=True))
        medians = [case.speed_up(ours, theirs) for case in group]
        worst = group[medians.index(min(medians))]
        rows.append(
            [
                ours,
                theirs,
                ", ".join(map(str, sorted({case.m for case in group}))),
                str(threads),
                f"**{middle:.2f}x**",
                f"{low:.2f} to {high:.2f}",
                f"{min(medians):.2f}x ({worst.form}, M={worst.m})",
            ]
        )
    print_table(["mode", "against", "M", "threads", "speed-up", "spread", "worst case"], rows)


def by_width(case: Case, sizes: Mapping[str, int]) -> list[str]:
    """The contenders are named by their bits. The bytes predict a line through the times of 4 and 8."""
    times = {name: case.speed_up("4", name) for name in sizes}
    slope = (times["8"] - 1) / (sizes["8"] - sizes["4"])
    return [
        f"{time:.2f}" + f" ({time / (1 + slope * (sizes[name] - sizes['4'])):.2f})" * (case.m == 1)
        for name, time in times.items()
    ]


def errors(cases: Sequence[Case]) -> None:
    by_name = {name: [case.errors[name] for case in cases] for name in cases[0].errors}
    rows = [[name, f"{median(values):.1e}", f"{max(values):.1e}"] for name, values in by_name.items()]
    print_table(["contender", "median", "worst"], rows)


def bandwidth_shares(cases: Sequence[Case], modes: Sequence[str], bandwidth: Mapping[int, float]) -> None:
    """The bytes of the tiled weight per second, over what a plain read of memory reaches."""
    rows = []
    for threads, peak in bandwidth.items():
        group = [case for case in cases if case.m == 1 and case.threads == threads]
        row = [str(threads), f"{peak / 1e9:.1f} GB/s"]
        for mode in modes:
            shares = [c.form.layout().nbytes(c.form.n) / median(c.seconds[mode]) / peak for c in group]
            row.append(f"{geometric_mean(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})")
        rows.append(row)
    print_table(["threads", "read bandwidth", *modes], rows)


def details(cases: Sequence[Case]) -> None:
    def cell(case: Case, name: str) -> str:
        gain = f" ({case.speed_up(name, BASELINES[name]):.2f}x)" if name in BASELINES else ""
        return f"{median(case.seconds[name]) * 1e6:.1f}{gain}"

    names = list(cases[0].seconds)
    rows = [[str(c.form), str(c.m), str(c.threads), *(cell(c, name) for name in names)] for c in cases]
    print_table(["layer", "M", "threads", *names], rows)
