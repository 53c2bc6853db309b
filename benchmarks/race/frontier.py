"""Speed against quality: a decoder quantized in several ways, by us and by llama.cpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.measuring import Seconds, print_table
from benchmarks.race.contenders import Fusion, Measurement, Onnx, Options, Source, excused, fused
from benchmarks.race.ggufs import Gguf
from benchmarks.race.llama import LlamaCpp, LlamaReader
from benchmarks.race.passages import TOKENS, Loss, Passages
from benchmarks.race.plotting import LLAMA_CPP, Point, plot
from benchmarks.race.running import Runner, Workload
from benchmarks.race.speed import Goal, loaded, print_goals, print_rates, timed


@dataclass(frozen=True)
class Ours:
    """It is quantized once, which can take minutes. Its other forms are that file fused again."""

    name: str
    source: Source
    fusion: Fusion

    @property
    def family(self) -> str:
        return f"--target {self.fusion.target}"

    def path(self, options: Options) -> Path:
        return self._timed().path(options)

    def load(self, options: Options) -> Runner:
        return self._timed().load(options)

    def losses(self, passages: Passages, options: Options) -> list[Loss]:
        """As it is run, and with float activations."""
        forms = fused(self.source, self.fusion), self._again(replace(self.fusion, accuracy="exact"))
        return [passages.loss(each.path(options), partial(each.load, options), options) for each in forms]

    def _timed(self) -> Onnx:
        """llama.cpp computes only the last logits too."""
        return self._again(replace(self.fusion, last_logits=True))

    def _again(self, fusion: Fusion) -> Onnx:
        quantized = Source(f"{self.source.name}-{self.name}", fused(self.source, self.fusion).path)
        return fused(quantized, replace(fusion, quantize=None, bits=None, calibrate=None))


@dataclass(frozen=True)
class Theirs:
    gguf: Gguf
    family = LLAMA_CPP

    @property
    def name(self) -> str:
        return self.gguf.type

    def path(self, options: Options) -> Path:
        return LlamaCpp(self.gguf).path(options)

    def load(self, options: Options) -> Runner:
        return LlamaCpp(self.gguf).load(options)

    def losses(self, passages: Passages, options: Options) -> list[Loss]:
        """It always rounds its activations."""
        path = self.path(options)
        return [passages.loss(path, partial(LlamaReader, path, options, TOKENS), options)]


@dataclass(frozen=True)
class Frontier(Measurement[Ours | Theirs]):
    title: str
    passages: Passages
    steps: Sequence[Workload]

    def prepare(self, chosen: Sequence[Ours | Theirs], options: Options) -> None:
        self.passages.prepare(options)
        self._losses(chosen, options)

    def run(self, chosen: Sequence[Ours | Theirs], options: Options) -> None:
        losses = self._losses(chosen, options)
        runners = loaded([each for each in chosen if each.name in losses], options)
        timings = {step: timed(runners, step, options.rounds) for step in self.steps}
        chosen = [each for each in chosen if all(each.name in seconds for seconds in timings.values())]
        if not chosen:
            return
        kls = {name: each[0].kl for name, each in losses.items()}
        print(f"### {self.title}: tokens a second, and the distance from the float model\n")
        print_rates(runners, timings, _columns(losses))
        rows = [[name, *map(_figure, each[0].by_kind.values())] for name, each in losses.items()]
        print_table(["KL by kind of text", *self.passages.kinds], rows)
        _print_at_equal_quality(chosen, kls, runners, timings)
        for runner in runners.values():
            print(runner.notes(), end="")
        if options.plots and any(isinstance(each, Theirs) for each in chosen):
            panels = {
                str(step): [
                    Point(x.family, x.name, kls[x.name], step.work / median(seconds[x.name])) for x in chosen
                ]
                for step, seconds in timings.items()
            }
            plot(self.title, panels, options.plots / f"frontier-{self.source.name}.svg")

    def _losses(self, chosen: Sequence[Ours | Theirs], options: Options) -> dict[str, list[Loss]]:
        losses = {}
        for contender in chosen:
            with excused(contender.name):
                losses[contender.name] = contender.losses(self.passages, options)
        return losses


def _figure(kl: float) -> str:
    return f"{kl:#.3g}"


def _columns(losses: Mapping[str, list[Loss]]) -> dict[str, dict[str, str]]:
    return {
        "KL": {name: _figure(each[0].kl) for name, each in losses.items()},
        "KL with float activations": {
            name: _figure(each[1].kl) if each[1:] else "-" for name, each in losses.items()
        },
        "same likeliest token": {name: f"{each[0].agreement:.1%}" for name, each in losses.items()},
    }


def _print_at_equal_quality(
    chosen: Sequence[Ours | Theirs],
    kls: Mapping[str, float],
    runners: Mapping[str, Runner],
    timings: Mapping[Workload, Seconds],
) -> None:
    """Ours is chosen by size, because the fastest of several would also be the luckiest."""
    ours = [each.name for each in chosen if isinstance(each, Ours) and each.fusion.target == "fuser"]
    goals = []
    for theirs in (each.name for each in chosen if isinstance(each, Theirs)):
        if as_good := [name for name in ours if kls[name] <= kls[theirs]]:
            smallest = min(as_good, key=lambda name: (round(runners[name].size / 1e6), kls[name]))
            goals.append(Goal(smallest, theirs, [None] * len(timings)))
        else:
            print(f"None of ours has as low a KL as {theirs}.\n")
    if goals:
        print("Against each of llama.cpp's stands our smallest whose KL is no higher.", end=" ")
        print_goals(goals, timings)
