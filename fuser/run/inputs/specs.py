"""What is known about one input of a model."""

from dataclasses import dataclass
from enum import Enum, auto

import onnx_ir as ir

from fuser.run.inputs.caches import Cache
from fuser.run.inputs.masks import Masking


class Role(Enum):
    TOKENS = auto()
    EMBEDDED = auto()  # a decoder's new tokens, given as vectors
    MASK = auto()
    POSITIONS = auto()
    LENGTHS = auto()  # how many tokens each row has
    LAST_KEYS = auto()  # one less
    TOTAL = auto()  # the number of past and new tokens
    PAST = auto()  # the number of past tokens, after which the new ones are written into a buffer
    CACHE = auto()
    STATE = auto()  # of a recurrence or a convolution, and so as large after any number of tokens
    ENCODER_CACHE = auto()  # cross-attention keys and values, as long as the encoder's output
    ENCODED = auto()  # the encoder's output, given to a decoder
    BRANCH = auto()  # tells a merged decoder whether to read its cache
    SWITCH = auto()  # any other lone bool
    SCALES = auto()
    CODES = auto()  # packed or small integers, where any bits will do
    OTHER = auto()


PADDED_ROLES = frozenset({Role.MASK, Role.POSITIONS, Role.LENGTHS, Role.LAST_KEYS})
PAST_ROLES = frozenset({Role.CACHE, Role.STATE})
_STEP_ROLES = PADDED_ROLES | PAST_ROLES | {Role.TOKENS, Role.EMBEDDED, Role.TOTAL, Role.PAST, Role.BRANCH}


@dataclass(frozen=True)
class InputSpec:
    name: str
    role: Role
    dtype: ir.DataType | None  # None: not a tensor
    dims: tuple[int | str | None, ...] | None  # None: the rank is unknown
    optional: bool  # an initializer gives its default
    rows: int | None = None  # the size of the smallest table it indexes
    masking: Masking = Masking()  # noqa: RUF009 (it is frozen)
    masks_encoder: bool = False  # a decoder's mask over the output of its encoder
    masks_buffer: bool = False  # a mask over all the places of a cache that does not grow
    cache: Cache | None = None
    present: str | None = None  # the output that holds this input's value for the next step
    pad: int | None = None  # the token that a model without a mask input takes for padding
    named_sizes: tuple[tuple[str, int], ...] = ()  # declared names whose size a reader of this input fixes
    is_signal: bool = False  # one channel that is convolved along its last axis, as sound is

    @property
    def per_step(self) -> bool:
        """Whether a decoder gets this anew at each step."""
        return self.role in _STEP_ROLES and not self.masks_encoder

    @property
    def is_cache(self) -> bool:
        return self.role in PAST_ROLES or self.role is Role.ENCODER_CACHE


def is_decoder(specs: list[InputSpec]) -> bool:
    return any(spec.role in PAST_ROLES for spec in specs)
