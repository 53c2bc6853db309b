"""The samples of an encoder-decoder: its decoder writes about what its encoder reads."""

from collections.abc import Sequence

import numpy as np

from fuser.contracts.passes import Progress
from fuser.fusing.progress import part
from fuser.fusing.sampling.models import Models
from fuser.fusing.sampling.runner import Row, alike, row_at
from fuser.fusing.sampling.writing import PIECE, Texts
from matchers.interface.pairs import Pair

_MOST_ENCODED_BYTES, _FEWEST_ENCODED = 6e8, 8


def answers(
    models: Models, encoder: str, prompts: Sequence[Row], length: int, progress: Progress
) -> list[Texts]:
    """To as many of the encoder's samples as memory allows. The quickest of its decoders writes them."""
    pair = next(each for each in models.pairs if each.encoder == encoder)
    states, style = encoded(models, pair, prompts), models.answering(pair.step)
    length = length if models[pair.step].interface.is_decoder else min(length, PIECE)
    return models.decode(pair.step, lambda decoder: decoder.write(states, length, style, progress))


def echoing(models: Models, encoder: str) -> Pair | None:
    """Where this is an encoder that reads the words which its decoder writes."""
    pairs, runner = (each for each in models.pairs if each.encoder == encoder), models[encoder]
    rows = runner.tokens.rows if runner.tokens and runner.reads_text else None
    return next((each for each in pairs if models[each.step].words == rows), None)


def echoes(models: Models, pair: Pair, count: int, length: int, progress: Progress) -> list[Row]:
    """Texts for such an encoder: what its decoder writes about random tokens, and then about that."""
    encoder, ends = models[pair.encoder], models.answering(pair.step).banned[:1]
    length, shape = encoder.longest(length), (count, encoder.length(4))
    rows = list(map(encoder.row, np.random.default_rng(0).integers(0, models[pair.step].words, shape)))
    for start in (0, 0.5):
        texts = answers(models, pair.encoder, rows, length, part(progress, start, start + 0.5))
        ended = ([*text[1:], *ends] for text in texts)
        rows = [encoder.row(np.resize(text, encoder.length(len(text)))) for text in ended]
    return rows


def encoded(models: Models, pair: Pair, prompts: Sequence[Row]) -> list[Row]:
    """What the decoder of the steps reads, for as many of the encoder's samples as memory allows."""
    [first] = _states(models, pair, prompts[:1])
    most = max(int(_MOST_ENCODED_BYTES / sum(x.nbytes for x in first.values())), _FEWEST_ENCODED)
    return [first, *(_states(models, pair, prompts[1:most]) if prompts[1:] else ())]


def _states(models: Models, pair: Pair, prompts: Sequence[Row]) -> list[Row]:
    encoder, first, step = (models[name] for name in (pair.encoder, pair.first, pair.step))
    batches = [x for group in alike(prompts) for x in encoder.batches(group, 1 if encoder.content else 8)]
    feeds = [encoder.joined(prompts, batch) for batch in batches]
    states = [
        {x: outputs[y] for x, y in pair.encoded.items()} | {x: feed.arrays[y] for x, y in pair.masks.items()}
        for feed, outputs in zip(feeds, encoder.run(feeds, sorted({*pair.encoded.values()})), strict=True)
    ]
    if cross := {x: y for x, y in pair.started.items() if x in step.content}:
        started = first.run(list(map(first.feed, states)), sorted(cross.values()))
        states = [x | {name: y[cross[name]] for name in cross} for x, y in zip(states, started, strict=True)]
    taken = {each.name for each in step.interface.inputs}
    found = {
        number: row_at({name: state[name] for name in state if name in taken}, place)
        for batch, state in zip(batches, states, strict=True)
        for place, number in enumerate(batch)
    }
    return [found[number] for number in range(len(prompts))]
