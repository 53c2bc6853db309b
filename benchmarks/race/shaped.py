"""Our operators against the stock ones on a larger model, and on batches."""

from functools import partial
from pathlib import Path

from benchmarks.hub import cached
from benchmarks.llama_shaped import Size
from benchmarks.race import shaped_model
from benchmarks.race.contenders import Source, fused, made
from benchmarks.race.decoder import OURS, STOCK
from benchmarks.race.field import Field
from benchmarks.race.options import Options
from benchmarks.race.sources import TORCHAO
from benchmarks.race.steps import Step
from benchmarks.race.tables import Goal

SIZE = Size(layers=16, hidden=2048, intermediate=8192, vocabulary=128256)
KEY_HEADS = 8
NAMES = (OURS.name, STOCK.name)


def _write(options: Options) -> Path:
    return cached(options.folder / "made" / f"{SIZE.name}.onnx", partial(shaped_model.write, SIZE, KEY_HEADS))


RACES = (
    (
        "Random weights in the shape of a 1B Llama",
        Source("llama-1b", _write),
        (Step(1, 1, 64), Step(1, 1, 2048), Step(1, 128), Step(8, 1, 64), Step(8, 1, 512), Step(8, 16)),
    ),
    ("SmolLM2-135M in batches", TORCHAO, (Step(8, 1, 64), Step(8, 1, 512), Step(8, 64))),
)


def run(options: Options) -> None:
    for title, source, steps in RACES:
        paths = made([fused(source, OURS), fused(source, STOCK)], options)
        if not options.prepare:
            Field(paths, options).race(title, steps, [Goal(OURS.name, STOCK.name, [1] * len(steps))])
