"""A KV cache that the model itself wrote.

A trained decoder is chaotic on a cache of noise: there, int8 rounding alone moved SmolLM2's logits by
their whole size. Noise serves for timing, and for models whose cache cannot be made this way.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fuser.run.engine import Arrays, EngineError
from fuser.run.inputs.feeds import Feed, Feeder


def primed(feed: Feed, run: Callable[[Arrays, list[str]], Arrays], feeder: Feeder) -> Feed:
    """`feed`, with its made-up cache replaced by what the model returns for a prompt of that length."""
    made_up = feed.arrays.keys() - feeder.given.arrays
    caches = {spec.name: spec.present for spec in feeder.specs if spec.present and spec.name in made_up}
    if not caches or not feed.sizes.past:
        return feed
    sizes, lasting = replace(feed.sizes, sequence=feed.sizes.past, past=0), feeder.given.lasting(feeder.specs)
    if feeder.fit(sizes, lasting) != sizes:
        return feed  # it takes one token at a time, or a past of one length only
    try:
        prompt = feeder.feed(sizes, replace(feed.variation, to_come=feed.sizes.sequence), lasting)
        outputs = run(prompt.arrays, sorted(set(caches.values())))
    except EngineError:
        return feed
    arrays = dict(feed.arrays)
    for name, present in caches.items():
        noise, written = arrays[name], outputs[present]
        if isinstance(written, np.ndarray) and written.shape == noise.shape:
            arrays[name] = np.where(np.isfinite(written), written.astype(noise.dtype), noise)
    return replace(feed, arrays=arrays)
