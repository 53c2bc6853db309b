"""What each input of a model is for, told from its name and from the operators that read it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import onnx_ir as ir

from fuser.runtime.subjects import Subject
from matchers.graph.dag import Types


class Role(Enum):
    TOKENS = auto()
    MASK = auto()
    POSITIONS = auto()
    CACHE = auto()
    ENCODER_CACHE = auto()  # cross-attention keys and values, as long as the encoder's output
    ENCODED = auto()  # the encoder's output, or its mask, given to a decoder
    BRANCH = auto()  # a lone bool, such as a merged decoder's use_cache_branch
    SCALES = auto()
    CODES = auto()  # packed or small integers, where any bits will do
    OTHER = auto()


@dataclass(frozen=True)
class InputSpec:
    name: str
    role: Role
    dtype: ir.DataType | None  # None: not a tensor
    dims: tuple[int | str | None, ...] | None  # None: the rank is unknown
    rows: int | None  # the size of the smallest table it indexes
    optional: bool  # an initializer gives its default

    @property
    def per_step(self) -> bool:
        """Whether a decoder gets this anew at each step."""
        return self.role in (Role.TOKENS, Role.MASK, Role.POSITIONS, Role.CACHE) or self.name.endswith(
            "embeds"
        )


# Operators that hand on the values of their first input.
_CARRIERS = frozenset(
    {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
_GATHERS = frozenset({"Gather", "GatherBlockQuantized", "TiledGather"})
_SCALE_SLOTS = frozenset({("DequantizeLinear", 1), ("MatMulNBits", 2), ("GatherBlockQuantized", 2)})


def describe_inputs(subject: Subject) -> list[InputSpec]:
    return [_describe(value, subject) for value in subject.model.graph.inputs]


def is_decoder(specs: list[InputSpec]) -> bool:
    return any(spec.role is Role.CACHE for spec in specs)


def _describe(value: ir.Value, subject: Subject) -> InputSpec:
    name = value.name or ""
    dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
    readers = list(_readers(value))
    rows = None
    if dtype and dtype.is_integer():
        tables = [
            _rows(node, subject.types) for node, slot in readers if node.op_type in _GATHERS and slot == 1
        ]
        rows = min(filter(None, tables), default=None)
    dims = _dims(value, subject)
    role = _role(name.lower(), dtype, dims, rows, {(node.op_type, slot) for node, slot in readers})
    if role is Role.TOKENS and rows is None:
        rows = _vocabulary(subject.model.graph)
    return InputSpec(name, role, dtype, dims, rows, value.is_initializer())


def _role(
    name: str,
    dtype: ir.DataType | None,
    dims: tuple[int | str | None, ...] | None,
    rows: int | None,
    slots: set[tuple[str, int]],
) -> Role:
    if dtype is None or dims is None:
        return Role.OTHER
    if dtype == ir.DataType.BOOL and all(dim == 1 for dim in dims) and "mask" not in name:
        return Role.BRANCH
    if name.startswith("encoder_") and len(dims) >= 2:
        return Role.ENCODED
    if "mask" in name and dims:
        return Role.MASK
    if dtype.is_floating_point():
        if re.search("past|cache", name) and len(dims) >= 3:
            return Role.ENCODER_CACHE if re.search("encoder|cross", name) else Role.CACHE
        return Role.SCALES if slots & _SCALE_SLOTS or "scale" in name else Role.OTHER
    if "position" in name and dims:
        return Role.POSITIONS
    if dims and (rows or name.endswith("input_ids")):
        return Role.TOKENS
    if dtype.is_integer() and (dtype.bitwidth <= 8 or any(op.startswith("Bit") for op, _ in slots)):
        return Role.CODES
    return Role.OTHER


def _readers(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """The nodes, in any graph, that read these values, and the slot they read them at."""
    pending = [value]
    while pending:
        for node, slot in pending.pop().uses():
            if node.op_type in _CARRIERS and slot == 0:
                pending.append(node.outputs[0])
            else:
                yield node, slot


def _rows(gather: ir.Node, types: Types) -> int | None:
    if gather.op_type == "TiledGather":
        return next(iter(gather.attributes.get_ints("N", [])), None)
    axis = gather.attributes.get_int("axis" if gather.op_type == "Gather" else "gather_axis", 0)
    return _size(gather.inputs[0], axis, types)


def _vocabulary(graph: ir.Graph) -> int | None:
    for output in graph.outputs:
        if "logits" in (output.name or "") and output.shape and len(output.shape) == 3:
            return size if isinstance(size := output.shape[-1], int) else None
    return None


def _dims(value: ir.Value, subject: Subject) -> tuple[int | str | None, ...] | None:
    """The declared shape, with the sizes that a weight reading the input directly leaves no choice in."""
    if value.shape is None:
        return None
    dims = [dim if isinstance(dim, int) else dim.value for dim in value.shape]
    for node, slot in value.uses():
        axis = 1 if node.op_type == "Conv" else len(dims) - 1
        if slot == 0 and 0 <= axis < len(dims) and not isinstance(dims[axis], int):
            dims[axis] = _depth(node, subject.types) or dims[axis]
    return tuple(dims)


def _depth(node: ir.Node, types: Types) -> int | None:
    """The channels that a Conv takes, or the K of a product."""
    if node.op_type == "Conv":
        return (_size(node.inputs[1], 1, types) or 0) * node.attributes.get_int("group", 1)
    if node.op_type == "MatMul":
        return _size(node.inputs[1], -2, types)
    return node.attributes.get_int("K") if node.op_type.endswith("MatMulNBits") else None


def _size(value: ir.Value | None, axis: int, types: Types) -> int | None:
    shape = None if value is None else types.get(value, (None, None))[1] or value.shape
    if shape is None or not -len(shape) <= axis < len(shape):
        return None
    return size if isinstance(size := shape[axis], int) else None
