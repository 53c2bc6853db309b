"""What one input is for, as far as the operators that read it tell. Its name only breaks ties."""

import math
import re
from collections import deque
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import prod

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import COMPARISONS, NUMPY, ORDERINGS, SCATTERS
from matchers.interface.flow import CARRIERS, PICKERS, Flow, Use, multiplies, scalar
from matchers.interface.states import Dims, State, StateKind, written_state

BEAMS = "cache_indirection"
"""The name under which onnxruntime-genai feeds that input, as [batch, beams, max_length]."""
_STILL_INDICES = CARRIERS | PICKERS | {"Clip", "Concat", "Min", "Where"}
Pair = tuple[float, float]  # what an input of 0 and an input of 1 have become


@dataclass(frozen=True)
class Masking:
    shown: float = 1.0
    hidden: float = 0.0  # minus infinity stands for the lowest number of the type
    attends: bool = True  # it masks the scores of an attention, so its last axes are queries and keys


BIAS = Masking(0.0, -math.inf)
_HIDING = 50  # a score lowered by this much has no weight left
_SOFTMAXES = frozenset({"Softmax", "LogSoftmax", "Exp"})
_KEEPERS = CARRIERS | PICKERS | {"Clip", "Concat", "Max", "Min", "Pad", "ReduceSum", "Trilu"}
# The number that leaves the other operand as it is. That stands in for an operand that is not known.
_NEUTRAL = {"Add": 0.0, "Sub": 0.0, "Mul": 1.0, "Div": 1.0, "And": 1.0, "Or": 0.0}


class InputKind(Enum):
    TOKENS = auto()
    EMBEDDED = auto()  # a decoder's new tokens, given as vectors
    MASK = auto()
    POSITIONS = auto()
    LENGTHS = auto()  # how many tokens each row has
    LAST_KEYS = auto()  # one less
    TOTAL = auto()  # the number of past and new tokens
    PAST = auto()  # the number of past tokens, after which the new ones are written into a buffer
    BEAMS = auto()  # genai's order of the beams, of which only the shape is read
    STATE = auto()
    ENCODED = auto()  # the encoder's output, given to a decoder
    BRANCH = auto()  # tells a merged decoder whether to read its cache
    SWITCH = auto()  # any other lone bool
    SCALES = auto()
    CODES = auto()  # packed or small integers, where any bits will do
    OTHER = auto()


_LASTING = (InputKind.ENCODED, InputKind.SWITCH, InputKind.SCALES, InputKind.CODES, InputKind.OTHER)


@dataclass(frozen=True)
class Input:
    value: ir.Value
    kind: InputKind
    dtype: ir.DataType | None  # None: not a tensor
    dims: Dims | None  # None: the rank is unknown
    state: State | None = None
    rows: int | None = None  # the size of the smallest table it indexes
    masking: Masking = Masking()
    masks_encoder: bool = False  # a decoder's mask over the output of its encoder
    masks_buffer: bool = False  # a mask over all the places of a cache that does not grow
    pad: int | None = None  # the token that a model without a mask input takes for padding
    is_signal: bool = False  # one channel that is convolved along its last axis, as sound is

    @property
    def name(self) -> str:
        return self.value.name or ""

    @property
    def rank(self) -> int:
        return len(self.dims or ())

    @property
    def optional(self) -> bool:
        """An initializer gives its default."""
        return self.value.is_initializer()

    @property
    def is_cross(self) -> bool:
        return self.state is not None and self.state.kind is StateKind.CROSS

    @property
    def per_step(self) -> bool:
        """Whether a decoder gets this anew at each step."""
        return self.kind not in _LASTING and not self.masks_encoder and not self.is_cross


def classify(value: ir.Value, flow: Flow) -> Input:
    dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
    found = Input(value, InputKind.OTHER, dtype, _dims(value, flow))
    if dtype is None or found.dims is None or dtype.is_string():
        return found
    if dtype == ir.DataType.BOOL and all(dim == 1 for dim in found.dims):
        return replace(found, kind=InputKind.SWITCH)
    if value.name == BEAMS and found.rank == 3:
        return replace(found, kind=InputKind.BEAMS)
    if state := written_state(value, found.dims, flow):
        return replace(found, kind=InputKind.STATE, state=state)
    readers = flow.readers(value)
    return _floats(found, readers, flow) if dtype.is_floating_point() else _integers(found, readers, flow)


def _floats(found: Input, readers: list[Use], flow: Flow) -> Input:
    name, rank = found.name.lower(), found.rank
    if any(slot == flow.ports(node).scales for node, slot in readers):
        return replace(found, kind=InputKind.SCALES)
    if rank > 1 and not found.optional and (masking := _find_masking(found.value, flow)):
        return replace(found, kind=InputKind.MASK, masking=masking)
    if re.search("mask$", name) and rank > 1 and not any("MatMul" in node.op_type for node, _ in readers):
        additive = rank == 4 and all(node.op_type in ("Add", "Where") for node, _ in readers)
        return replace(found, kind=InputKind.MASK, masking=BIAS if additive else Masking(attends=False))
    if "scale" in name and rank:
        return replace(found, kind=InputKind.SCALES)
    convolved = any(node.op_type in ("Conv", "STFT") and slot == 0 for node, slot in readers)
    return replace(found, is_signal=convolved and (rank <= 2 or (found.dims or ())[1:-1] == (1,)))


def _integers(found: Input, readers: list[Use], flow: Flow) -> Input:
    name, value = found.name.lower(), found.value
    found = replace(found, rows=_table_rows(value, flow))
    for node, slot in readers:
        ports = flow.ports(node)
        counts = {
            ports.total: InputKind.TOTAL,
            ports.last_key: InputKind.LAST_KEYS,
            ports.lengths: InputKind.LENGTHS,
            ports.start: InputKind.PAST,
        }
        if slot in counts:
            return replace(found, kind=counts[slot])
    if not found.rank:
        return found
    if _turns_into_angles(value, flow):
        return replace(found, kind=InputKind.POSITIONS)
    # One number may be a length from which a mask is made.
    if not found.rows and found.dims != (1,) and (masking := _find_masking(value, flow)):
        return replace(found, kind=InputKind.MASK, masking=masking)
    # A table of positions is indexed just as a table of words is.
    if "position" in name:
        return replace(found, kind=InputKind.POSITIONS)
    if found.rows or name.endswith("input_ids"):
        return replace(found, kind=InputKind.TOKENS)
    if found.rank == 1 and not found.optional and any(node.op_type in ORDERINGS for node, _ in readers):
        return replace(found, kind=InputKind.LENGTHS)
    is_counted = found.rank == 2 and any(node.op_type in ("ReduceSum", "CumSum") for node, _ in readers)
    if is_counted or "mask" in name:  # the ones of a padding mask add up to lengths or to positions
        return replace(found, kind=InputKind.MASK)
    assert found.dtype is not None
    packed = found.dtype.bitwidth <= 8 or any(node.op_type.startswith("Bit") for node, _ in readers)
    return replace(found, kind=InputKind.CODES) if packed and found.dtype.is_integer() else found


def _turns_into_angles(value: ir.Value, flow: Flow) -> bool:
    for node, slot in flow.readers(value, CARRIERS | PICKERS):
        if slot == flow.ports(node).positions:
            return True
        if node.op_type in ("MatMul", "Mul", "Einsum", "Div"):
            after = flow.readers(node.outputs[0], CARRIERS | PICKERS | {"Concat"})
            if any(reader.op_type in ("Sin", "Cos") for reader, _ in after):
                return True
    return False


def _table_rows(value: ir.Value, flow: Flow, offsets: int = 2) -> int | None:
    """How many different indices every table that this value indexes can take."""
    found = []
    for node, slot in flow.readers(value, _STILL_INDICES):
        if count := flow.ports(node).indices.get(slot):
            found.append(count(node, flow.size))
        elif node.op_type == "Add" and offsets and (offset := scalar(node.inputs[1 - slot])) is not None:
            rows = _table_rows(node.outputs[0], flow, offsets - 1)
            found.append(rows and max(rows - int(offset), 1))
    return min(filter(None, found), default=None)


def _dims(value: ir.Value, flow: Flow) -> Dims | None:
    """The declared shape, with the sizes that a node reading the input directly leaves no choice in."""
    if value.shape is None:
        return None
    dims = [(None if dim < 0 else dim) if isinstance(dim, int) else dim.value for dim in value.shape]
    for node, slot in value.uses():
        ports, forced = flow.ports(node), {}
        if slot == 0 and multiplies(node):
            forced = {
                1 if node.op_type == "Conv" or "channels_first" in node.attributes else len(dims) - 1: _depth(
                    node, flow
                )
            }
        elif slot in ports.pasts and len(dims) == 4:
            layout = ports.layout(node, flow.size)
            forced = {1: layout.heads, 3: layout.head_size}
        for axis, size in forced.items():
            if size and 0 <= axis < len(dims) and not isinstance(dims[axis], int):
                dims[axis] = size
    return tuple(dims)


def _depth(node: ir.Node, flow: Flow) -> int | None:
    """The channels that a Conv takes, or the K of a product."""
    if node.op_type == "Conv":
        return (flow.size(node.inputs[1], 1) or 0) * node.attributes.get_int("group", 1)
    if taps := prod(node.attributes.get_ints("kernel_shape", [0])):
        return node.attributes.get_int("K", 0) // taps
    return flow.size(node.inputs[1], -2) if node.op_type == "MatMul" else node.attributes.get_int("K")


def _find_masking(value: ir.Value, flow: Flow) -> Masking | None:
    """Whether the input is a mask, and which of its values hides a position.

    A 0 and a 1 are followed together through the operators that turn a mask into a bias. Where they reach a
    softmax, the larger of the two is the one that is seen.
    """
    is_float = bool(value.dtype and value.dtype.is_floating_point())
    readers = flow.readers(value, CARRIERS | PICKERS) if is_float else ()
    if any(multiplies(node) or "Norm" in node.op_type for node, _ in readers):
        return None

    def is_data(other: ir.Value | None) -> bool:
        """Activations reach a softmax too, but a mask gets there by joining scores from other inputs."""
        return flow.is_live(other) and not (is_float and flow.depends(other, value))

    selecting = None
    pending: deque[tuple[ir.Value, Pair, bool]] = deque([(value, (0.0, 1.0), not is_float)])
    seen = set()
    while pending:
        current, pair, joined = pending.popleft()
        for node, slot in flow.uses(current):
            if slot in flow.ports(node).masks or (node.op_type in _SOFTMAXES and joined):
                dtype = flow.shapes.fact(current).dtype
                if abs(pair[1] - pair[0]) >= _HIDING or (dtype and not dtype.is_floating_point()):
                    return _larger(pair, attends=True)
                if is_float and pair == (0.0, 1.0):
                    return BIAS
                continue
            meets_data = any(is_data(other) for index, other in enumerate(node.inputs) if index != slot)
            if meets_data and not is_float:
                selecting = selecting or _selection(node, slot, pair, flow)
            after = _after(node, slot, pair)
            if after and after[0] != after[1] and (node, slot, after[0] < after[1]) not in seen:
                seen.add((node, slot, after[0] < after[1]))
                pending.append((node.outputs[0], after, joined or (meets_data and node.op_type != "Mul")))
    return selecting


def _larger(pair: Pair, *, attends: bool) -> Masking:
    return Masking(1.0, 0.0, attends) if pair[1] > pair[0] else Masking(0.0, 1.0, attends)


def _selection(node: ir.Node, slot: int, pair: Pair, flow: Flow) -> Masking | None:
    """A mask outside any attention keeps a part of the data, and replaces the rest by a constant."""
    if set(pair) != {0.0, 1.0} or not (node.op_type == "Mul" or (node.op_type, slot) == ("Where", 0)):
        return None
    keeps_ones = node.op_type == "Mul" or flow.is_live(node.inputs[1])
    return _larger(pair if keeps_ones else (pair[1], pair[0]), attends=False)


def _after(node: ir.Node, slot: int, pair: Pair) -> Pair | None:
    op = node.op_type
    if op == "Cast" and node.attributes.get_int("to") == ir.DataType.BOOL:
        return float(pair[0] != 0), float(pair[1] != 0)
    if op == "Where" and slot == 0:
        yes, no = (scalar(branch) or 0.0 for branch in node.inputs[1:])
        return yes if pair[0] else no, yes if pair[1] else no
    if op in ("Not", "Neg", "Log"):
        return _computed(op, pair)
    if op in _NEUTRAL or op in COMPARISONS:
        other = scalar(node.inputs[1 - slot])
        if (other := _NEUTRAL.get(op) if other is None else other) is None:
            return None
        return _computed(op, other, pair) if slot else _computed(op, pair, other)
    any_slot = op in ("Where", "Concat", "Max", "Min") or (op in SCATTERS and slot != 1)
    return pair if any_slot or (slot == 0 and op in _KEEPERS) else None


def _computed(op: str, *operands: Pair | float) -> Pair:
    with np.errstate(all="ignore"):
        low, high = NUMPY[op](*operands)
    return float(low), float(high)
