"""A race between decoders: loading them, timing each step, and the tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

from benchmarks.gemm import read_bandwidth
from benchmarks.markdown import print_table
from benchmarks.race.contenders import Contender, excused
from benchmarks.race.options import Options
from benchmarks.race.sizes import stored_bytes, weight_bytes
from benchmarks.race.steps import Decoder, Step
from benchmarks.race.tables import Goal, Heat, print_goals, print_rates
from benchmarks.race.timing import Turn, interleave, wait_until_idle

_BANDWIDTH_MEGABYTES = 512


class Field:
    def __init__(self, paths: Mapping[Contender, Path], options: Options) -> None:
        self._options = options
        self._bandwidth = 0.0
        self._entries: dict[str, Callable[[Step], Turn]] = {}
        self._sizes: dict[str, int] = {}
        self._readers: dict[str, tuple[Decoder, int]] = {}
        for contender, path in paths.items():
            with excused(contender.name):
                decoder = Decoder(path, options.threads, contender.shared)
                self.enter(contender.name, decoder.turn, stored_bytes(path))
                # A growing cache is also copied, and onnxruntime rewrites the weights of a plain export.
                if contender.shared:
                    self._readers[contender.name] = decoder, weight_bytes(path)

    def enter(self, name: str, turn: Callable[[Step], Turn], size: int) -> None:
        self._entries[name], self._sizes[name] = turn, size

    def race(self, title: str, steps: Sequence[Step], goals: Iterable[Goal]) -> None:
        if not self._entries:
            return
        heats = {step: self._heat(step) for step in steps}
        print_rates(f"{title}: tokens a second", list(heats.values()), self._sizes)
        print_goals(list(heats.values()), goals)
        if self._readers:
            self._print_shares({step: heat for step, heat in heats.items() if step.new == 1})

    def _heat(self, step: Step) -> Heat:
        turns = {}
        for name, turn in self._entries.items():
            with excused(f"{name}, {step}"):
                wait_until_idle()
                turns[name] = turn(step)
        seconds = interleave(turns, self._options.rounds)
        wait_until_idle()
        # The best of several readings counts: one taken in a busy moment would flatter every share.
        self._bandwidth = max(self._bandwidth, read_bandwidth(self._options.threads, _BANDWIDTH_MEGABYTES))
        return Heat(str(step), step.tokens, seconds)

    def _print_shares(self, heats: Mapping[Step, Heat]) -> None:
        bandwidth = self._bandwidth

        def share(name: str, step: Step) -> str:
            if name not in heats[step].seconds:
                return "-"
            decoder, weights = self._readers[name]
            read = weights + decoder.cache_bytes(step)
            return f"{read / median(heats[step].seconds[name]) / bandwidth:.0%} ({read / 1e6:,.0f} MB)"

        print(f"Memory is read at {bandwidth / 1e9:.1f} GB/s. Decoding reads at this share of that:\n")
        rows = [[name, *(share(name, step) for step in heats)] for name in self._readers]
        print_table(["contender", *map(str, heats)], rows)
