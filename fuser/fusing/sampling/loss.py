"""How far a quantized result is from the float model."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuser.errors import FuserError
from fuser.formats import LAST_LOGITS
from fuser.fusing.sampling.runner import Runner
from fuser.fusing.sampling.sampler import Drawn
from fuser.fusing.sampling.writing import decoding
from fuser.results.report import Loss
from fuser.run.engine import Arrays
from fuser.run.inputs.feeds import Feed
from fuser.run.verify.comparing import distance
from fuser.run.verify.convention import CallingConvention
from fuser.run.verify.modes import DEPLOYED, load

_ELEMENTS_AT_ONCE = 1 << 20


def loss_of(original: Runner, result: Runner, drawn: Drawn) -> Loss:
    feeds, names = drawn.held_out, original.floats
    runs = list(_runs(original, result, feeds, original.run(feeds, names))) if names else []
    distances, counts = [], []
    for name in names:
        pairs = [
            (_real(want[name], feed, original), _real(got[name], feed, original))
            for feed, (want, got) in zip(feeds, runs, strict=True)
            if name in got and got[name].shape == want[name].shape and want[name].size
        ]
        rows = sum(len(want) for want, _ in pairs)
        if is_lone := bool(pairs) and pairs[0][0].shape[1] == 1:  # the scores of all samples are one row
            pairs = [(np.concatenate([x for x, _ in pairs]).T, np.concatenate([y for _, y in pairs]).T)]
        pieces = [
            (want[start : start + step], got[start : start + step])
            for want, got in pairs
            for step in [max(_ELEMENTS_AT_ONCE // want.shape[1], 1)]
            for start in range(0, len(want), step)
        ]
        if found := pieces and distance(
            name, pieces, is_logits=name in original.interface.scores and not is_lone
        ):
            distances.append(found)
            counts.append(rows)
    if not distances:
        raise FuserError("the model gives no finite float output")
    return Loss(drawn.source, max(counts), tuple(distances))


def _runs(
    original: Runner, result: Runner, feeds: Sequence[Feed], expected: Sequence[Arrays]
) -> Iterator[tuple[Arrays, Arrays]]:
    """The outputs of both. A decoder that gives only the last logits reads each text a token at a time."""
    if result.measured.is_marked(LAST_LOGITS) and _can_follow(original, result, feeds):
        yield from zip(expected, _followed(original, result, feeds), strict=True)
        return
    convention = CallingConvention(original.measured, result.measured, original.interface)
    with load(result.measured, DEPLOYED, original.feeder.limits) as run:
        for feed, want in zip(feeds, expected, strict=True):
            got = run(convention.fed(feed).arrays, [name for name in want if name in result.floats])
            yield convention.comparable(want, feed, cut=True), convention.comparable(got, feed, cut=False)


def _can_follow(original: Runner, result: Runner, feeds: Sequence[Feed]) -> bool:
    """Whether they are prompts without padding, and the original has logits for all their tokens."""
    if not (result.words and result.interface.is_decoder) or original.measured.is_marked(LAST_LOGITS):
        return False
    return not result.embedding and all(not x.sizes.past and _shown(x, original).all() for x in feeds)


def _followed(original: Runner, result: Runner, feeds: Sequence[Feed]) -> Iterator[Arrays]:
    assert original.tokens is not None
    names = {x.name for x in result.interface.inputs if not x.per_step} - result.zeros
    with decoding(result) as decoder:
        for feed in feeds:
            texts = feed.arrays[original.tokens.name]
            step = decoder.steps({x: feed.arrays[x] for x in names & feed.arrays.keys()}, texts.shape[1])
            logits = [step(texts[:, : past + 1]) for past in range(texts.shape[1])]
            yield {original.logits: np.stack(logits, 1)}


def _shown(feed: Feed, original: Runner) -> NDArray[np.bool_]:
    """[batch, tokens]: those that are no padding."""
    mask, sizes = original.interface.mask, feed.sizes
    if mask is None or mask.rank != 2 or mask.name not in feed.arrays or mask.masking.hidden == -np.inf:
        return np.ones((sizes.batch, sizes.sequence), bool)
    return np.asarray(feed.arrays[mask.name][:, sizes.past : sizes.total] == mask.masking.shown)


def _real(output: NDArray[Any], feed: Feed, original: Runner) -> NDArray[Any]:
    """Its rows, without those of padded positions."""
    shown = _shown(feed, original)
    if output.ndim > 2 and output.shape[:2] == shown.shape and not shown.all():
        output = output[shown]
    return output.reshape(-1, output.shape[-1] if output.ndim else 1)
