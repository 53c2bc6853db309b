"""Contenders timed in turns on each workload: their rates, their ratios, and the goals for those."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Protocol

from benchmarks.measuring import Seconds, interleave, print_table, read_bandwidth, wait_until_idle
from benchmarks.race.contenders import Contender, Measurement, Options, excused, verdict
from benchmarks.race.running import Runner, Step, Workload

_BANDWIDTH_MEGABYTES = 512


@dataclass(frozen=True)
class Goal:
    ours: str
    theirs: str
    least: Sequence[float | None]  # for each workload; None where the ratio is only shown


class Quality(Protocol):
    """A column beside the rates."""

    @property
    def heading(self) -> str: ...

    def prepare(self, options: Options) -> object: ...

    def of(self, model: Any, options: Options) -> str: ...


@dataclass(frozen=True)
class Speed(Measurement[Contender[Runner]]):
    title: str
    workloads: Sequence[Workload]
    goals: Sequence[Goal]
    qualities: Sequence[Quality] = ()

    def prepare(self, chosen: Sequence[Contender[Runner]], options: Options) -> None:
        for quality in self.qualities:
            quality.prepare(options)

    def run(self, chosen: Sequence[Contender[Runner]], options: Options) -> None:
        runners = loaded(chosen, options)
        if not runners:
            return
        timings, bandwidth = {}, 0.0
        for workload in self.workloads:
            timings[workload] = timed(runners, workload, options.rounds)
            if isinstance(workload, Step):
                wait_until_idle()
                # The best of several readings counts: one taken in a busy moment would flatter every share.
                bandwidth = max(bandwidth, read_bandwidth(options.threads, _BANDWIDTH_MEGABYTES))
        print(f"### {self.title}\n")
        scores = {x.heading: {name: x.of(runners[name], options) for name in runners} for x in self.qualities}
        print_rates(runners, timings, scores)
        print_goals(self.goals, timings)
        _print_shares(runners, timings, bandwidth)
        for runner in runners.values():
            print(runner.notes(), end="")


def loaded(chosen: Sequence[Contender[Runner]], options: Options) -> dict[str, Runner]:
    runners = {}
    for contender in chosen:
        with excused(contender.name):
            runners[contender.name] = contender.load(options)
    return runners


def timed(runners: Mapping[str, Runner], workload: Workload, rounds: int) -> Seconds:
    turns = {}
    for name, runner in runners.items():
        with excused(f"{name}, {workload}"):
            wait_until_idle()
            turns[name] = runner.turn(workload)
    return interleave(turns, rounds)


def print_rates(
    runners: Mapping[str, Runner],
    timings: Mapping[Workload, Seconds],
    scores: Mapping[str, Mapping[str, str]],
) -> None:
    def rate(name: str, workload: Workload) -> str:
        if name not in timings[workload]:
            return "-"
        rate = workload.work / median(timings[workload][name])
        return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"

    rows = [
        [
            name,
            f"{runner.size / 1e6:,.0f}",
            *(rate(name, workload) for workload in timings),
            *(x[name] for x in scores.values()),
        ]
        for name, runner in runners.items()
    ]
    print_table(["contender", "MB", *map(str, timings), *scores], rows)


def print_goals(goals: Sequence[Goal], timings: Mapping[Any, Seconds]) -> None:
    def cell(goal: Goal, seconds: Seconds, least: float | None) -> str:
        if goal.ours not in seconds or goal.theirs not in seconds:
            return "-"
        ratios = [slow / fast for fast, slow in zip(seconds[goal.ours], seconds[goal.theirs], strict=True)]
        text = f"**{median(ratios):.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})"
        return text if least is None else f"{text}, {verdict(median(ratios) >= least, f'{least:g}x')}"

    rows = []
    for goal in goals:
        cells = [cell(goal, *each) for each in zip(timings.values(), goal.least, strict=True)]
        if set(cells) != {"-"}:
            rows.append([goal.ours, goal.theirs, *cells])
    if rows:
        print("Each ratio is the median of the rounds' ratios, followed by their range.\n")
        print_table(["ours", "against", *map(str, timings)], rows)


def _print_shares(
    runners: Mapping[str, Runner], timings: Mapping[Workload, Seconds], bandwidth: float
) -> None:
    def share(name: str, step: Step) -> str:
        if name not in timings[step] or (read := runners[name].bytes_read(step)) is None:
            return "-"
        return f"{read / median(timings[step][name]) / bandwidth:.0%} ({read / 1e6:,.0f} MB)"

    steps = [step for step in timings if isinstance(step, Step) and step.new == 1]
    rows = [[name, *(share(name, step) for step in steps)] for name in runners]
    if known := [row for row in rows if set(row[1:]) - {"-"}]:
        print(f"Memory is read at {bandwidth / 1e9:.1f} GB/s. Decoding reads at this share of that:\n")
        print_table(["contender", *map(str, steps)], known)
