"""Checks on one node. Each failure is one line: node, input or attribute, expected, actual."""

import math
from collections.abc import Collection, Sequence
from typing import NoReturn

import onnx_ir as ir

from fuser.errors import FuserError
from fuser.formats import BITS, is_block_size
from fuser.operators.lowbit.packed import DTYPE_NAMES
from matchers.graph.constants import constant_tensor, origin
from matchers.graph.dag import Types
from matchers.graph.ops import describe, operand

Dims = tuple[int | None, ...]


def listed(words: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _spelled(dims: Sequence[int | None]) -> str:
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in dims) + "]"


def type_name(dtype: ir.DataType) -> str:
    return DTYPE_NAMES.get(dtype, dtype.name.lower())


class NodeValidator:
    """What is not known of a value, such as a symbolic size, passes."""

    def __init__(self, node: ir.Node, types: Types) -> None:
        self.node = node
        self._types = types

    def fail(self, subject: str, expected: object, actual: object) -> NoReturn:
        raise FuserError(f"{describe(self.node)}: {subject}: expected {expected}, found {actual}")

    def fail_input(self, role: str, value: ir.Value, expected: object, actual: object) -> NoReturn:
        self.fail(f"input {role} ({value.name!r})", expected, actual)

    def arity(self, most_inputs: int, outputs: int = 1) -> None:
        if len(self.node.inputs) > most_inputs:
            self.fail("inputs", f"at most {most_inputs}", len(self.node.inputs))
        if len(self.node.outputs) != outputs:
            self.fail("outputs", outputs, len(self.node.outputs))

    def optional(self, index: int) -> ir.Value | None:
        return operand(self.node, index)

    def required(self, index: int, role: str) -> ir.Value:
        value = self.optional(index)
        if value is None:
            self.fail(f"input {role}", "a tensor", "none")
        return value

    def integer(self, name: str, default: int | None = None, *, within: range | None = None) -> int:
        attr = self.node.attributes.get(name)
        if attr is None:
            if default is None:
                self.fail(f"attribute {name}", "an integer", "none")
            return default
        if attr.type != ir.AttributeType.INT or attr.is_ref():
            self.fail(f"attribute {name}", "an integer", "a reference" if attr.is_ref() else attr.type.name)
        if within is not None and attr.as_int() not in within:
            self.fail(f"attribute {name}", f"{within.start} to {within.stop - 1}", attr.as_int())
        return attr.as_int()

    def size(self, name: str) -> int:
        if (size := self.integer(name)) < 1:
            self.fail(f"attribute {name}", "1 or more", size)
        return size

    def bits(self) -> int:
        if (bits := self.integer("bits", 4)) not in BITS:
            self.fail("attribute bits", listed([str(each) for each in BITS]), bits)
        return bits

    def block_size(self, default: int | None = None) -> int:
        if not is_block_size(size := self.integer("block_size", default)):
            self.fail("attribute block_size", "a power of 2 from 16", size)
        return size

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        if (tensor := constant_tensor(value)) is not None:
            return tensor.dtype
        return self._types.get(value, (None, None))[0] or value.dtype

    def dims(self, value: ir.Value | None) -> Dims | None:
        if value is None:
            return None
        tensor = constant_tensor(value)
        shape = self._types.get(value, (None, None))[1] if tensor is None else tensor.shape
        shape = value.shape if shape is None else shape
        return None if shape is None else tuple(dim if isinstance(dim, int) else None for dim in shape)

    def rank(self, value: ir.Value | None) -> int | None:
        dims = self.dims(value)
        return None if dims is None else len(dims)

    def has_rank_above(self, value: ir.Value, rank: int) -> bool:
        """Where the rank is not known, only an Unsqueeze makes that certain."""
        if (known := self.rank(value)) is not None:
            return known > rank
        return (producer := value.producer()) is not None and producer.op_type == "Unsqueeze"

    def typed(self, role: str, value: ir.Value, allowed: Collection[ir.DataType]) -> ir.DataType | None:
        dtype = self.dtype(value)
        if dtype is not None and dtype not in allowed:
            expected = "type " + listed([type_name(each) for each in allowed])
            self.fail_input(role, value, expected, type_name(dtype))
        return dtype

    def shaped(self, role: str, value: ir.Value, *allowed: Sequence[int | None]) -> None:
        dims = self.dims(value)
        if dims is not None and not any(_agree(dims, shape) for shape in allowed):
            expected = "shape " + listed(list(dict.fromkeys(map(_spelled, allowed))))
            self.fail_input(role, value, expected, _spelled(dims))
        # Shape inference does not compare a Reshape's target with what it reshapes.
        stored, wanted = constant_tensor(origin(value)), [dim for dim in allowed[0] if dim is not None]
        if stored is not None and origin(value) is not value and len(wanted) == len(allowed[0]):
            sizes = {math.prod(dim or 0 for dim in shape) for shape in allowed}
            if stored.size not in sizes:
                self.fail_input(role, value, f"{math.prod(wanted)} elements", stored.size)

    def activations(self, value: ir.Value, k: int) -> None:
        dims = self.dims(value)
        if dims is not None and (not dims or dims[-1] not in (None, k)):
            self.fail_input("A", value, f"shape [..., {k}]", _spelled(dims))


def _agree(dims: Dims, shape: Sequence[int | None]) -> bool:
    return len(dims) == len(shape) and all(
        a is None or b is None or a == b for a, b in zip(dims, shape, strict=True)
    )
