"""A KV cache that the model itself wrote.

A trained decoder is chaotic on a cache of noise: there, int8 rounding alone moved SmolLM2's logits by
their whole size. Noise serves for timing, and for models whose cache cannot be made this way.
"""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fuser.errors import FuserError
from fuser.runtime.engine import Arrays
from fuser.runtime.inputs.feeds import Feed, Feeder
from fuser.runtime.inputs.roles import Role
from fuser.runtime.inputs.values import Variation


def primed(feed: Feed, run: Callable[[Arrays], Arrays], feeder: Feeder) -> Feed:
    """`feed`, with its made-up cache replaced by what the model returns for a prompt of that length."""
    made_up = feed.arrays.keys() - feeder.given.arrays
    caches = [
        spec
        for spec in feeder.specs
        if spec.role in (Role.CACHE, Role.ENCODER_CACHE) and spec.name in made_up
    ]
    if not caches or not feed.sizes.past:
        return feed
    try:
        # The prompt has no padding, so a result that reads a hidden key finds a real one there.
        sizes = replace(feed.sizes, sequence=feed.sizes.past, past=0)
        variation = Variation(feed.variation.seed, None, feed.variation.switched_on)
        outputs = run(feeder.feed(sizes, variation, feeder.given.lasting(feeder.specs)).arrays)
    except FuserError:
        return feed  # such as a decoder that takes one token at a time
    by_slot = {_slot(name): output for name, output in outputs.items()}
    arrays = dict(feed.arrays)
    for spec in caches:
        output = outputs[spec.cache.present] if spec.cache else by_slot.get(_slot(spec.name))
        fits = isinstance(output, np.ndarray) and output.shape == arrays[spec.name].shape
        if output is not None and fits and np.isfinite(output.astype(np.float32)).all():
            arrays[spec.name] = output.astype(arrays[spec.name].dtype)
    return replace(feed, arrays=arrays)


def _slot(name: str) -> str:
    """The same for `past_key_values.0.key` and `present.0.key`, and for `input.x` and `output.x`."""
    return re.sub("^(in|out)put|(past|present)(_key_values?)?", "cache", name)
