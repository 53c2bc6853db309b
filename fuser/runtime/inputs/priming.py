"""A KV cache that the model itself wrote.

A trained decoder is chaotic on a cache of noise: there, int8 rounding alone moved SmolLM2's logits by
their whole size. Noise serves for timing, and for models whose cache cannot be made this way.
"""

import re
from dataclasses import replace

from fuser.errors import FuserError
from fuser.runtime.engine import Engine
from fuser.runtime.inputs.feeds import Feed, make_feed
from fuser.runtime.inputs.given import Given
from fuser.runtime.inputs.roles import InputSpec, Role


def primed(feed: Feed, engine: Engine, specs: list[InputSpec], given: Given) -> Feed:
    """`feed`, with its made-up cache replaced by what the model returns for a prompt of that length."""
    caches = [
        spec.name
        for spec in specs
        if spec.role in (Role.CACHE, Role.ENCODER_CACHE) and spec.name in feed.arrays.keys() - given.arrays
    ]
    if not caches or not feed.sizes.past:
        return feed
    try:
        prompt = make_feed(specs, replace(feed.sizes, sequence=feed.sizes.past, past=0), given.lasting(specs))
        outputs = {_slot(name): output for name, output in engine.run(prompt.arrays).items()}
    except FuserError:
        return feed  # such as a decoder that takes one token at a time
    arrays = dict(feed.arrays)
    for name in caches:
        output = outputs.get(_slot(name))
        if output is not None and getattr(output, "shape", None) == arrays[name].shape:
            arrays[name] = output.astype(arrays[name].dtype)
    return replace(feed, arrays=arrays)


def _slot(name: str) -> str:
    """The same for `past_key_values.0.key` and `present.0.key`."""
    return re.sub("(past|present)(_key_values?)?", "cache", name)
