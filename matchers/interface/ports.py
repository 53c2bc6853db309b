"""What an operator's inputs are for, by their places. Each fused operator declares its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

SizeOf = Callable[[ir.Value | None, int], int | None]
"""The length of a value's axis, if that is fixed."""
Rows = Callable[[ir.Node, SizeOf], int | None]


@dataclass(frozen=True)
class CacheLayout:
    """How one node keeps its keys and values. 0 stands for a number that it leaves open."""

    token_axis: int = -2
    is_told_length: bool = False
    """Another input says how long the past is, so the cache may be larger."""
    is_scattered: bool = False
    """Another input says where each new token goes, and every place of the cache is a key."""
    window: int = 0
    """The keys that the cache must have room for, if the node drops the older ones."""
    heads: int = 0
    head_size: int = 0


@dataclass(frozen=True)
class Ports:
    masks: tuple[int, ...] = ()
    pasts: Mapping[int, int] = field(default_factory=dict)
    """The keys and values, each with the output that continues it."""
    layout: Callable[[ir.Node, SizeOf], CacheLayout] = lambda node, size: CacheLayout()
    tails: Mapping[int, int] = field(default_factory=dict)
    """Likewise for the last few positions of a convolution's input."""
    recurrences: Mapping[int, int] = field(default_factory=dict)
    """Likewise for the matrix that a recurrence updates."""
    indices: Mapping[int, Rows] = field(default_factory=dict)
    """Each with the number of rows in the table that it picks from."""
    last_key: int | None = None  # the index of each row's last key
    lengths: int | None = None  # the number of each row's keys
    start: int | None = None  # where each row's new keys are written
    places: int | None = None  # where each new key is written
    total: int | None = None  # the number of keys
    positions: int | None = None
    scales: int | None = None  # of a quantized weight

    @property
    def of_the_past(self) -> list[int]:
        """Those that follow from the number of past tokens."""
        return [slot for slot in (self.last_key, self.start, self.places) if slot is not None]


PortTable = Mapping[tuple[str, str], Ports]
"""By domain and operator."""


def rows_of(table: int, axis_attribute: str = "") -> Rows:
    """For a table that is the node's input `table`."""
    return lambda node, size: size(node.inputs[table], node.attributes.get_int(axis_attribute, 0))


STANDARD: PortTable = {
    ("", "DequantizeLinear"): Ports(scales=1),
    ("", "Gather"): Ports(indices={1: rows_of(0, "axis")}),
    ("", "TensorScatter"): Ports(
        pasts={0: 0},
        layout=lambda node, _: CacheLayout(node.attributes.get_int("axis", -2), is_scattered=True),
        start=2,
    ),
    ("", "ScatterElements"): Ports(places=1),
    ("", "ScatterND"): Ports(places=1),
}
