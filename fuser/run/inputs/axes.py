"""The size that each open axis of an input should have, where the graph leaves the choice."""

import re

from fuser.run.inputs.caches import usual_length_axis
from fuser.run.inputs.specs import InputSpec, Role

_IMAGE_SIDE = 224
_SAMPLES = 16000  # a second of sound; a stack of strided convolutions leaves nothing of a short signal
_WHISPER_FRAMES = 3000
_TAIL = 4  # the positions in a convolution's state


def axis_meanings(spec: InputSpec) -> dict[int, str]:
    """The attribute of Sizes that each understood axis stands for."""
    dims = spec.dims or ()
    last = len(dims) - 1
    match spec.role:
        case Role.TOKENS if len(dims) <= 2:
            return {0: "batch", 1: "sequence"} if last else {0: "sequence"}
        case Role.POSITIONS:
            return {last - 1: "batch", last: "sequence"} if last else {0: "sequence"}
        case Role.EMBEDDED:
            return {0: "batch", 1: "sequence"}
        case Role.ENCODED:
            return {0: "batch", 1: "encoded"}
        case Role.LENGTHS | Role.LAST_KEYS if dims:
            return {0: "batch"}
        case Role.MASK if len(dims) <= 2 or spec.masking.attends:
            found = {last: "encoded" if spec.masks_encoder else "capacity" if spec.masks_buffer else "total"}
            # A fixed 1 on these axes is broadcast, and says nothing about the batch or the sequence.
            if last >= 1 and dims[0] != 1:
                found[0] = "batch"
            if last >= 2 and dims[-2] != 1:
                found[last - 1] = "sequence"
            return found
        case Role.CACHE | Role.ENCODER_CACHE:
            length = spec.cache.axis if spec.cache else usual_length_axis(dims)
            found = {length: "past" if spec.role is Role.CACHE else "encoded"}
            if spec.cache and not spec.cache.grows:
                found = {} if spec.cache.window else {length: "capacity"}
            batch = int(len(dims) == 5 or length == 0)  # [2, batch, ...] holds both keys and values
            return found if len(dims) == 3 and isinstance(dims[batch], int) else {batch: "batch", **found}
    return {}


def hinted(declared: int | str | None, named: dict[str, int]) -> int | None:
    """What a name says: it is another axis's too, or a number such as "2", or a sum of those."""
    if not isinstance(declared, str):
        return None
    terms = [declared] if declared in named else re.split(r"\s*\+\s*", declared)
    values = [int(term) if term.isdecimal() else named.get(term) for term in terms]
    return None if None in values else sum(value or 0 for value in values)


def guess(spec: InputSpec, axis: int, batch: int, sequence: int) -> int:
    """A size for an axis that nothing determines."""
    dims = spec.dims or ()
    if axis == 0 and len(dims) > 1:
        return batch
    if spec.role is Role.STATE:
        return _TAIL
    if axis == len(dims) - 1 and spec.name == "input_features":
        return _WHISPER_FRAMES
    if axis == len(dims) - 1 and (spec.is_signal or spec.name == "input_values"):
        return _SAMPLES
    if len(dims) != 4:
        return sequence
    if spec.role is Role.MASK and axis == 1:
        return 1  # it is broadcast over the heads
    if dims[3] in (1, 3):  # an image with its channels last
        return _IMAGE_SIDE
    if isinstance(dims[3], int):  # a stack of feature vectors, or an image of fixed width
        return 3
    return 3 if axis == 1 else _IMAGE_SIDE
