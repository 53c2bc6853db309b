"""The inputs that `verify` runs: each case is there for a kind of fault that the others would miss."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fuser.errors import FuserError
from fuser.run.engine import Arrays
from fuser.run.inputs.feeds import PADDINGS, Feed, Feeder, Variation
from fuser.run.inputs.sizing import StepSizes
from fuser.run.measured import MeasuredModel
from fuser.run.verify.modes import RunMode, load
from matchers.interface.inputs import Input, InputKind

LONG = 70  # past the first tile of a kernel, and past a short window
_FEWEST_TOKENS = 4
_MOST_SWITCHES_COMBINED = 4
# For a model that merges patches, or cuts its input into equal parts, and so runs none of the cases.
ROUND_SIZES = (StepSizes(1, 64), StepSizes(16, 2), StepSizes(36, 3))
_STATES = re.compile(r"(encoder.*|last_)hidden_states?")
_SAMPLE = StepSizes(3, LONG, encoded=LONG)  # no case is larger


def make_cases(feeder: Feeder, *, past_on_left: bool) -> list[Feed]:
    decoder = feeder.interface.is_decoder
    # Kernels differ by the number of rows, and a merged decoder by whether it has a past.
    plain = [StepSizes(2, 9), StepSizes(1, 1, 7) if decoder else StepSizes(1, 16)]
    padded = [StepSizes(3, 11)] if feeder.can_pad else []
    if decoder:
        plain.append(StepSizes(1, 5, 9))  # the second chunk of a prompt
        (padded if feeder.can_pad else plain).extend([StepSizes(3, 1, 10), StepSizes(3, 5, 8)])
    if decoder or feeder.can_pad or feeder.interface.of_kind(InputKind.TOKENS):
        plain += [StepSizes(1, LONG), *[StepSizes(1, 1, LONG)] * decoder]

    seeds = itertools.count()
    feeds = [feeder.feed(sizes, Variation(next(seeds))) for sizes in plain]
    for sizes in padded:
        feeds += _with_each_padding(feeder, sizes, Variation(next(seeds), past_on_left=past_on_left))
    for switched_on in _switchings(feeder.switches):
        feeds += [
            feeder.feed(sizes, Variation(next(seeds), None, switched_on)) for sizes in plain[: 1 + decoder]
        ]
    return [feed for index, feed in enumerate(feeds) if not any(_same(feed, each) for each in feeds[:index])]


def smaller(feed: Feed, feeder: Feeder) -> list[Feed]:
    """What to try in place of a case that the original refuses: its rows alone, or half its tokens."""
    sizes = feed.sizes
    half = replace(sizes, sequence=-(-sizes.sequence // 2), past=sizes.past // 2, capacity=0)
    if rows := one_row_at_a_time(feed, feeder):
        return rows
    if not _FEWEST_TOKENS <= feeder.fit(half).total < sizes.total:
        return []
    shorter = feeder.feed(half, feed.variation)
    return [] if _same(shorter, feed) else [replace(shorter, capacity=feed.capacity)]


def one_row_at_a_time(feed: Feed, feeder: Feeder) -> list[Feed]:
    """What to try in place of a batch that is refused."""
    sizes = replace(feed.sizes, batch=1)
    if feed.sizes.batch == 1 or feeder.fit(sizes).batch > 1:
        return []
    padded = feed.variation.padding is not None
    rows = (
        _with_each_padding(feeder, sizes, feed.variation) if padded else [feeder.feed(sizes, feed.variation)]
    )
    return [replace(row, capacity=feed.capacity) for row in rows]


def _with_each_padding(feeder: Feeder, sizes: StepSizes, variation: Variation) -> list[Feed]:
    """The rows of a batch take turns, so a smaller batch needs more runs."""
    firsts = range(0, len(PADDINGS), max(feeder.fit(sizes).batch, 1))
    return [feeder.feed(sizes, replace(variation, padding=first)) for first in firsts]


def _switchings(names: list[str]) -> Iterator[frozenset[str]]:
    """Every choice but "all off", which the other cases have. Of many switches, one at a time stands out."""
    counts = range(1, len(names) + 1)
    for count in counts if len(names) <= _MOST_SWITCHES_COMBINED else (1, *counts[-2:]):
        yield from map(frozenset, itertools.combinations(names, count))


def _same(a: Feed, b: Feed) -> bool:
    return all(
        array.shape == b.arrays[name].shape and np.array_equal(array, b.arrays[name])
        for name, array in a.arrays.items()
    )


def take_samples(feeder: Feeder, others: Sequence[Path]) -> list[str]:
    """Give `feeder` its encoder's states, and the caches that it cannot start itself. Returns the notes.

    The other models of its folder compute them. A trained decoder is chaotic on encoder states of noise,
    which are also far too large: flan-t5-small's are about 0.15.
    """
    specs = [spec for spec in feeder.interface.inputs if spec.name not in feeder.given.arrays]
    lacks_start = any(x.is_cross for x in specs) and not any(x.kind is InputKind.BRANCH for x in specs)
    states = [spec.name for spec in specs if spec.kind is InputKind.ENCODED or _STATES.fullmatch(spec.name)]
    if not lacks_start and not states:
        return []
    notes, encoded = [], None
    for name, outputs in _runs(others, None):
        encoded = next((x for key, x in outputs.items() if _STATES.fullmatch(key) and np.ndim(x) == 3), None)
        if encoded is not None:
            if samples := _fitting(specs, dict.fromkeys(states, encoded)):
                feeder.samples |= samples
                notes.append(f"the encoder's states are those of {name}")
            break
    for name, outputs in _runs(others, encoded) if lacks_start and encoded is not None else ():
        # A decoder with a past may not return the cross-attention's cache, so only the names pair them.
        by_input = {key.replace("present", "past_key_values"): output for key, output in outputs.items()}
        if samples := _fitting([spec for spec in specs if spec.state], by_input):
            feeder.samples |= samples
            notes.append(f"the caches are those of {name}")
            break
    return notes


def _runs(paths: Sequence[Path], encoded: object) -> Iterator[tuple[str, Arrays]]:
    """The outputs of each encoder; or, given its states, of each decoder that takes them for a prompt."""
    # A rounded variant has a longer name than the model that it was made from.
    for path in sorted(paths, key=lambda path: len(path.name)):
        try:
            measured = MeasuredModel(path, "", path)
            names = [value.name or "" for value in measured.model.graph.inputs]
            gives_states = any(_STATES.fullmatch(value.name or "") for value in measured.model.graph.outputs)
            states = list(filter(_STATES.fullmatch, names))
            if not (gives_states and not states if encoded is None else states):
                continue
            feeder = Feeder(measured)
            feeder.samples |= _fitting(feeder.interface.inputs, dict.fromkeys(states, encoded))
            with load(measured, RunMode(), feeder.limits) as run:
                outputs = run(feeder.feed(_SAMPLE).arrays)
        except FuserError:
            continue  # its own check says why
        yield path.name, outputs


def _fitting(specs: Sequence[Input], arrays: dict[str, object] | Arrays) -> Arrays:
    """Those that have the rank and the width of the input of their name."""
    return {
        spec.name: array
        for spec in specs
        if isinstance(array := arrays.get(spec.name), np.ndarray)
        and array.size
        and spec.dims
        and array.ndim == len(spec.dims)
        and (spec.dims[-1] == array.shape[-1] or not isinstance(spec.dims[-1], int))
    }
