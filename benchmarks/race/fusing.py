"""What fusing a real model comes to: its nodes and size, its memory, and the commands that a user types."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import fuser
from benchmarks.measuring import print_table
from benchmarks.models.hub import scratch
from benchmarks.race.contenders import Measurement, Onnx, Options, verdict
from fuser import cli

DEPTH = 64


@dataclass(frozen=True)
class Counts(Measurement[Onnx]):
    weights: int

    def run(self, chosen: Sequence[Onnx], options: Options) -> None:
        rows = []
        for contender in chosen:
            report = contender.fuse(options)
            fused, found = report.count("fused"), len(report.weights)
            rows.append(
                [
                    contender.name,
                    f"{fused} of {found}, {verdict(fused == found == self.weights, str(self.weights))}",
                    sum(weight.proof == "bit-exact" for weight in report.weights),
                    f"{sum(report.operators_before.values())} to {sum(report.operators_after.values())}",
                    f"{report.bytes_before / 1e6:.0f} to {report.bytes_after / 1e6:.0f} MB",
                ]
            )
        print(f"### Fusing {self.source.name}\n")
        print_table(["contender", "weights fused", "bit-exact", "nodes", "size"], rows)


@dataclass(frozen=True)
class Memory(Measurement[Onnx]):
    most: dict[str, float]
    """Goals: the share of the export's RSS that a contender may take."""

    def run(self, chosen: Sequence[Onnx], options: Options) -> None:
        paths = {"exported": self.source.find(options)} | {each.name: each.path(options) for each in chosen}
        result = fuser.bench(*paths.values(), depth=DEPTH, threads=options.threads, rounds=1)
        timings, rows = result.measurements[-1].timings, []
        for name, load, timing in zip(paths, result.loads, timings, strict=True):
            share, most = timing.rss_bytes / timings[0].rss_bytes, self.most.get(name)
            goal = f", {verdict(share <= most, f'{most:.0%}')}" if most else ""
            rows.append(
                [name, f"{load.seconds:.1f} s", f"{timing.rss_bytes / 1e6:,.0f} MB", f"{share:.1%}{goal}"]
            )
        print(f"### Loading {self.source.name}, and its memory with {DEPTH} tokens in the cache\n")
        print_table(["contender", "load", "RSS", "of the export's"], rows)


class Commands(Measurement[Onnx]):
    """Each contender's model through `explain`, `fuse`, `verify` and `bench`, on both CPU targets."""

    def run(self, chosen: Sequence[Onnx], options: Options) -> None:
        for contender in chosen:
            model = str(contender.path(options))
            commands = [["explain", model]]
            for target in ("onnxruntime", "fuser"):
                commands += [
                    ["fuse", model, f"{target}.onnx", "--target", target],
                    ["verify", model, f"{target}.onnx"],
                    [
                        "fuse",
                        model,
                        f"{target}_int8.onnx",
                        "--target",
                        target,
                        "--accuracy",
                        "int8",
                        "--check",
                    ],
                ]
            written = [command[2] for command in commands if command[0] == "fuse"]
            commands.append(["bench", model, *written, "--rounds", str(options.rounds)])
            with scratch() as folder, contextlib.chdir(folder):
                for command in commands:
                    print("\n$ onnx-fuser", *command, flush=True)
                    if cli.main(command) != 0:
                        raise SystemExit(f"`{command[0]}` failed for {self.source.name}")
