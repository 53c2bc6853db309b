"""The inputs that `verify` runs: each case is there for a kind of fault that the others would miss."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fuser.run.inputs.feeds import PADDINGS, Feed, Feeder, Variation
from fuser.run.inputs.sizing import StepSizes
from matchers.interface.inputs import InputKind

LONG = 70  # past the first tile of a kernel, and past a short window
_FEWEST_TOKENS = 4
_MOST_SWITCHES_COMBINED = 4
# For a model that merges patches, or cuts its input into equal parts, and so runs none of the cases.
ROUND_SIZES = (StepSizes(1, 64), StepSizes(16, 2), StepSizes(36, 3))


def make_cases(feeder: Feeder, *, past_on_left: bool, most_tokens: int) -> list[Feed]:
    decoder, long = feeder.interface.is_decoder, min(LONG, most_tokens - 1)
    # Kernels differ by the number of rows, and a merged decoder by whether it has a past.
    plain = [StepSizes(2, 9), StepSizes(1, 1, 7) if decoder else StepSizes(1, 16)]
    padded = [StepSizes(3, 11)] if feeder.can_pad else []
    if decoder:
        plain.append(StepSizes(1, 5, 9))  # the second chunk of a prompt
        (padded if feeder.can_pad else plain).extend([StepSizes(3, 1, 10), StepSizes(3, 5, 8)])
    if decoder or feeder.can_pad or feeder.interface.of_kind(InputKind.TOKENS):
        plain += [StepSizes(1, long), *[StepSizes(1, 1, long)] * decoder]

    seeds = itertools.count()
    feeds = [feeder.feed(sizes, Variation(next(seeds))) for sizes in plain if sizes.total <= most_tokens]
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
