"""Whether one buffer can be a model's past and its present, and the buffers for that."""

from dataclasses import dataclass

import numpy as np

from fuser.formats import LAST_SHOWN, SHARED_CACHE
from fuser.run.engine import Arrays, Shared
from fuser.run.inputs.feeds import Feed
from fuser.run.inputs.specs import InputSpec, Role
from fuser.run.measured import MeasuredModel


@dataclass(frozen=True)
class Buffer:
    past: str
    present: str
    axis: int  # of the tokens
    grows: bool = True  # if not, the past is a buffer already


def is_marked(measured: MeasuredModel, key: str) -> bool:
    return measured.model.metadata_props.get(key) in ("1", LAST_SHOWN)


def buffers_of(specs: list[InputSpec]) -> list[Buffer]:
    return [
        Buffer(spec.name, spec.present, spec.cache.axis, spec.cache.grows)
        if spec.cache
        else Buffer(spec.name, spec.present, len(spec.dims or ()) - 2)
        for spec in specs
        if spec.role is Role.CACHE and spec.present
    ]


def can_share(measured: MeasuredModel, specs: list[InputSpec]) -> bool:
    """It is marked so, or only GroupQueryAttention touches its cache, and so no length comes from there."""
    if is_marked(measured, SHARED_CACHE):
        return True
    graph = measured.model.graph
    values = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    caches = [spec for spec in specs if spec.role is Role.CACHE]
    return bool(caches) and all(
        spec.cache
        and spec.cache.writer.op_type == "GroupQueryAttention"
        and list(values[spec.name].consumers()) == [spec.cache.writer]
        and values[spec.present].producer() is spec.cache.writer
        and not values[spec.present].uses()
        for spec in caches
    )


def in_buffers(feed: Feed, buffers: list[Buffer], capacity: int, filler: float) -> Arrays:
    """The feed's arrays, with each past at the start of a new buffer, which the model then also writes to."""
    arrays = dict(feed.arrays)
    for buffer in (each for each in buffers if each.grows):
        past = arrays[buffer.past]
        shape = (
            *past.shape[: buffer.axis],
            capacity - past.shape[buffer.axis],
            *past.shape[buffer.axis + 1 :],
        )
        arrays[buffer.past] = np.concatenate([past, np.full(shape, filler, past.dtype)], buffer.axis)
    return arrays


def pairs(buffers: list[Buffer]) -> Shared:
    return {buffer.present: buffer.past for buffer in buffers}
