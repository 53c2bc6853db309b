"""Just enough of protobuf's wire format to step over a model's weights, and to write around them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
_LONGEST_HEADER = 20


class Malformed(Exception):
    pass


class Overrun(Malformed):
    """A field runs past the end of the message that holds it."""


class Field(NamedTuple):
    number: int
    kind: int
    start: int
    body: int
    end: int


def fields(read: Callable[[int, int], bytes], start: int, end: int) -> Iterator[Field]:
    """The fields of the message between two offsets. `read` takes an offset and a size."""
    while start < end:
        head = read(start, min(_LONGEST_HEADER, end - start))
        tag, used = _read_varint(head, 0)
        number, kind = tag >> 3, tag & 7
        if number == 0 or kind not in (VARINT, FIXED64, DELIMITED, FIXED32):
            raise Malformed
        if kind == DELIMITED:
            size, used = _read_varint(head, used)
        elif kind == VARINT:
            size = _read_varint(head, used)[1] - used
        else:
            size = 8 if kind == FIXED64 else 4
        if start + used + size > end:
            raise Overrun
        yield Field(number, kind, start, start + used, start + used + size)
        start += used + size


def header(number: int, size: int) -> bytes:
    """What precedes a message or a byte string of `size` bytes."""
    return _varint(number << 3 | DELIMITED) + _varint(size)


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if position == len(data):
            raise Overrun
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise Malformed


def _varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)
