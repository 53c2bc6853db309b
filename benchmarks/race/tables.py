"""The timings of one race, and their Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.markdown import print_table
from benchmarks.race.timing import Seconds


@dataclass(frozen=True)
class Heat:
    """All contenders on one workload."""

    title: str
    work: float  # in one run, in the unit of the table
    seconds: Seconds

    def rate(self, name: str) -> str:
        if name not in self.seconds:
            return "-"
        rate = self.work / median(self.seconds[name])
        return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"

    def ratios(self, ours: str, theirs: str) -> list[float]:
        if ours not in self.seconds or theirs not in self.seconds:
            return []
        return [slow / fast for fast, slow in zip(self.seconds[ours], self.seconds[theirs], strict=True)]


@dataclass(frozen=True)
class Goal:
    ours: str
    theirs: str
    least: Sequence[float | None]  # for each heat; None where the ratio is only shown


def print_rates(title: str, heats: Sequence[Heat], sizes: Mapping[str, int]) -> None:
    print(f"### {title}\n")
    rows = [
        [name, f"{size / 1e6:,.0f}", *(heat.rate(name) for heat in heats)] for name, size in sizes.items()
    ]
    print_table(["contender", "MB", *(heat.title for heat in heats)], rows)


def print_goals(heats: Sequence[Heat], goals: Iterable[Goal]) -> None:
    rows = []
    for goal in goals:
        ratios = [heat.ratios(goal.ours, goal.theirs) for heat in heats]
        if any(ratios):
            rows.append([goal.ours, goal.theirs, *map(_verdict, ratios, goal.least)])
    if rows:
        print("Each ratio is the median of the rounds' ratios, followed by their range.\n")
        print_table(["ours", "against", *(heat.title for heat in heats)], rows)


def _verdict(ratios: list[float], least: float | None) -> str:
    if not ratios:
        return "-"
    text = f"**{median(ratios):.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})"
    return text if least is None else f"{text}, {'meets' if median(ratios) >= least else 'MISSES'} {least:g}x"
