"""The inputs and attributes of Recurrence by name, and the sizes that follow from them."""

from dataclasses import asdict, dataclass, fields
from enum import IntEnum
from math import inf

import onnx_ir as ir

from fuser.operators.layer import Unreadable, setting

VERSION = 1


class In(IntEnum):
    QUERY = 0
    KEY = 1
    VALUE = 2
    PAST = 3
    DECAY = 4
    BETA = 5
    GATE = 6
    MASK = 7
    DECAY_BIAS = 8
    DECAY_SCALE = 9
    SKIP = 10
    GAIN = 11


STARTS = {x: f"{x.name.lower()}_start" for x in (In.QUERY, In.KEY, In.VALUE, In.DECAY, In.BETA, In.GATE)}
"""The inputs that have a row for each token, each with the attribute that gives its first column."""


@dataclass(frozen=True)
class Settings:
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    scale: float = 1.0
    delta: int = 0
    """What the state already holds for a key is taken off its value."""
    values_first: int = 0
    """A head's state is [value_size, key_size]."""
    channel_decay: int = 0
    """`decay` has a column for each place of each head's key."""
    softplus: int = 0
    step_min: float = -inf
    step_max: float = inf
    stepped: int = 0
    """The step also multiplies the update, as in Mamba."""
    beta_sigmoid: int = 0
    beta_scale: float = 1.0
    unit_query: int = 0
    unit_key: int = 0
    unit_epsilon: float = 0.0
    unit_floor: float = 0.0
    norm_size: int = 0
    epsilon: float = 0.0
    gate_first: int = 0
    gate_sigmoid: int = 0
    broadcast: int = 0
    """The batch or the tokens of an input, and any axis of the past, may be 1 where the result's is not."""
    query_start: int = 0
    key_start: int = 0
    value_start: int = 0
    decay_start: int = 0
    beta_start: int = 0
    gate_start: int = 0

    @classmethod
    def of(cls, node: ir.Node) -> "Settings":
        if (version := setting(node, "version", VERSION)) != VERSION:
            raise Unreadable(f"its version {version} is unknown to this release")
        found = cls(**{x.name: setting(node, x.name, getattr(cls, x.name, None)) for x in fields(cls)})
        counts = found.heads, found.key_heads, found.key_size, found.value_size
        if not all(isinstance(count, int) and count > 0 for count in counts) or found.heads % found.key_heads:
            raise Unreadable("its heads are no multiple of its key heads")
        return found

    def attributes(self) -> dict[str, float]:
        kinds = {x.name: float if x.type is float else int for x in fields(self)}
        return {
            name: kinds[name](x) for name, x in asdict(self).items() if x != getattr(Settings, name, None)
        }

    def start(self, index: In) -> int:
        return int(getattr(self, STARTS[index]))

    def by_heads(self, index: In) -> tuple[int, int]:
        """The heads that are read from a token's row, and the columns of each."""
        if index in (In.QUERY, In.KEY):
            return self.key_heads, self.key_size
        if index in (In.VALUE, In.GATE):
            return self.heads, self.value_size
        return self.heads, self.key_size if index is In.DECAY and self.channel_decay else 1

    def width(self, index: In) -> int:
        heads, size = self.by_heads(index)
        return heads * size

    @property
    def state(self) -> tuple[int, int, int]:
        """Its shape after the batch."""
        sizes = (self.value_size, self.key_size) if self.values_first else (self.key_size, self.value_size)
        return self.heads, *sizes
