"""Whether one buffer can be a model's past and its present, and the buffers for that."""

from dataclasses import dataclass

import numpy as np

from fuser.formats import LAST_SHOWN, SHARED_CACHE
from fuser.run.engine import Arrays, Shared
from fuser.run.inputs.feeds import Feed
from fuser.run.measured import MeasuredModel
from matchers.interface.description import Interface
from matchers.interface.states import StateKind


@dataclass(frozen=True)
class Buffer:
    past: str
    present: str
    axis: int  # of the tokens
    grows: bool = True  # if not, the past is a buffer already


def is_marked(measured: MeasuredModel, key: str) -> bool:
    return measured.model.metadata_props.get(key) in ("1", LAST_SHOWN)


def buffers_of(interface: Interface) -> list[Buffer]:
    return [
        Buffer(state.past.name or "", state.present.name or "", state.axis, state.kind is StateKind.GROWING)
        for state in interface.states
        if state.is_cache and state.present is not None and state.axis is not None
    ]


def can_share(measured: MeasuredModel) -> bool:
    caches = [state for state in measured.interface.states if state.is_cache]
    return is_marked(measured, SHARED_CACHE) or (bool(caches) and all(x.is_in_place for x in caches))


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
