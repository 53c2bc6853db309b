"""MatMulNBits on tensors as the model has them: an existing node's own, or graph inputs.

Inputs go through a Reshape where their bytes already fit, and are else repacked in the graph.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
import onnx_ir as ir

from fuser.contracts.backend import Backend
from fuser.formats import pack_bits
from fuser.graph.arranging import sum_last, take_last
from fuser.graph.editing import Patch, data_type
from fuser.kernels.tiled import holds
from fuser.operators.lowbit.matmul_nbits import emit
from fuser.operators.lowbit.packed import Packed, with_blocks
from fuser.targets import Form, Profile
from fuser.weights.fitting.recipes import block_choices, round_up
from matchers.graph.constants import fixed_array
from matchers.graph.refusals import Refusal
from matchers.lazy.expr import Array
from matchers.weights.inputs import FedWeight, Feed

_INT32, _UINT8 = ir.DataType.INT32, ir.DataType.UINT8


def fit_wired(
    weight: FedWeight | Packed, wanted: Form, target: Backend, obstacle: str | None
) -> tuple[Form, Backend]:
    """The first form that is allowed, and by which backend. Tiling needs values, so it falls back."""
    if isinstance(weight, Packed) and weight.tiled:
        if not target.weights.owns(weight):
            raise Refusal("target", None, f"only the fuser target runs it, and {obstacle}")
        return weight.form, target
    backend = target.fallback or target
    profile = backend.profile
    forms = _node_forms(weight, wanted) if isinstance(weight, Packed) else _fed_forms(weight, wanted, profile)
    for form in forms:
        if profile.rejects(form) is None:
            return form, backend
    raise Refusal("target", None, f"{profile.rejects(forms[-1])}, and {obstacle}")


def ranks_fit(packed: Packed, profile: Profile) -> bool:
    if packed.repair:
        return False
    return packed.form.op == "gather" or (
        packed.scales_rank in (None, *profile.scales_ranks)
        and packed.zero_point_rank in (None, *profile.zero_point_ranks)
    )


def _node_forms(packed: Packed, wanted: Form) -> list[Form]:
    """The weight's bytes stay as they are, but the level and the place of the bias can change."""
    form = packed.form
    if not packed.editable:
        return [form]
    options = product((wanted.accuracy, "exact"), (form.bias, False))
    return [replace(form, accuracy=accuracy, bias=bias) for accuracy, bias in options]


def _fed_forms(weight: FedWeight, wanted: Form, profile: Profile) -> list[Form]:
    """Those nearest to the inputs' own come first, since any other is repacked on every run."""
    parts = {"b": weight.codes, "scales": weight.scale, "zero_points": weight.zero}
    variable = frozenset(name for name, part in parts.items() if isinstance(part, Feed))
    base = replace(wanted, bits=weight.bits, variable=variable)
    forms = [
        replace(with_blocks(base, weight.k, block), zero_point=zero, dtype=dtype, bias=bias, accuracy=mode)
        for mode in dict.fromkeys((wanted.accuracy, "exact"))
        for block in _blocks(weight, profile)
        for zero in _zero_points(weight)
        for dtype in _types(weight, wanted.dtype, zero)
        for bias in dict.fromkeys((wanted.bias, False))
    ]
    if not forms:
        raise Refusal("input-layout", None, f"groups of {weight.group} in a graph input fit no block size")
    return forms


def _blocks(weight: FedWeight, profile: Profile) -> list[int]:
    stored = weight.codes.columns if isinstance(weight.codes, Feed) else weight.k
    choices = block_choices(profile, weight.group, weight.k)
    usable = [choice for choice in choices if weight.group >= weight.k or weight.group % choice[0] == 0]
    ranked = sorted(
        usable, key=lambda c: (weight.group >= weight.k and round_up(weight.k, c[0]) != stored, c[1])
    )
    return [size for size, _ in ranked]


def _zero_points(weight: FedWeight) -> Iterator[str]:
    zero = weight.zero
    if isinstance(zero, Feed):
        if zero.bits is not None and 0 <= zero.shift <= 2**weight.bits - 2**zero.bits:
            yield "packed"
    else:
        if (zero == 2 ** (weight.bits - 1)).all():
            yield "none"
        if np.isin(zero, np.arange(2**weight.bits)).all():
            yield "packed"
    yield "float"


def _types(weight: FedWeight, own: str, zero_point: str) -> Iterator[str]:
    floats = [weight.scale, weight.zero] if zero_point == "float" else [weight.scale]
    if all(
        (part.bits is not None or (part.value.dtype == weight.dtype and not part.shift))
        if isinstance(part, Feed)
        else holds(own, part)
        for part in floats
    ):
        yield own
    yield "float32"


def multiply_again(
    patch: Patch, x: ir.Value, packed: Packed, form: Form, profile: Profile, level: int
) -> ir.Value:
    """An existing node anew, on its own tensors."""
    inputs = [x, *packed.node.inputs[1:], None, None, None][:6]
    ranked = (
        (2, packed.scales_rank, profile.scales_ranks),
        (3, packed.zero_point_rank, profile.zero_point_ranks),
    )
    if packed.repair:
        zeros = packed.repair.zero_points
        inputs[3] = patch.constant(
            "zero_points", zeros if profile.zero_point_ranks[0] == 2 else zeros.ravel()
        )
    for index, rank, allowed in ranked[: 1 if packed.repair else 2]:
        if (value := inputs[index]) is not None and rank not in (None, *allowed):
            shape = [packed.n, -1] if allowed[0] == 2 else [-1]
            # Behind a Reshape a constant is one no longer, and `form` would not be what is written.
            array = fixed_array(value)
            inputs[index] = (
                patch.reshape(value, shape) if array is None else patch.constant("rows", array.reshape(shape))
            )
    patch.inherit(node := emit(patch, inputs if form.bias else inputs[:5], form, packed.k, packed.n, level))
    y = node.outputs[0]
    return y if form.bias or inputs[5] is None else patch.op("Add", y, inputs[5])


def multiply_inputs(
    patch: Patch, x: ir.Value, weight: FedWeight, form: Form, profile: Profile, bias: ir.Value | None
) -> ir.Value:
    n, block = weight.n, form.block_size
    blocks = -(-weight.k // block)
    groups = np.arange(blocks) * block // weight.group
    wiring = _Wiring(patch, n)

    def rows(ranks: tuple[int, ...], width: int) -> list[int]:
        return [n, width] if ranks[0] == 2 else [n * width]

    b = wiring.packed(weight.codes, np.arange(blocks * block), form.bits, [n, blocks, block * form.bits // 8])
    scales = wiring.floats(weight.scale, groups, form.dtype, rows(profile.scales_ranks, blocks))
    zeros = None
    if form.zero_point == "packed":
        shape = rows(profile.zero_point_ranks, -(-blocks * form.bits // 8))
        zeros = wiring.packed(weight.zero, groups, form.bits, shape)
    elif form.zero_point == "float":
        zeros = wiring.floats(weight.zero, groups, form.dtype, rows(profile.zero_point_ranks, blocks))
    patch.inherit(node := emit(patch, [x, b, scales, zeros, None, bias], form, weight.k, n))
    return node.outputs[0]


class _Wiring:
    """`columns` are those of the part that the node wants. Past its end they are padding: any value does."""

    def __init__(self, patch: Patch, n: int) -> None:
        self.patch = patch
        self.n = n

    def floats(self, part: Feed | Array, columns: Array, dtype: str, shape: list[int]) -> ir.Value:
        patch = self.patch
        if not isinstance(part, Feed):
            return patch.constant("values", part[:, columns].astype(dtype).reshape(shape))
        if (
            self._is_as_stored(part, columns, part.width)
            and part.value.dtype == data_type(dtype)
            and not part.shift
        ):
            return self._shaped(part.value, shape)
        values = patch.cast(self._elements(part, columns), ir.DataType.FLOAT)
        if part.shift:
            values = patch.op("Add", values, patch.constant("shift", np.array(part.shift, np.float32)))
        return patch.reshape(patch.retype(values, "float32", dtype), shape)

    def packed(self, part: Feed | Array, columns: Array, bits: int, shape: list[int]) -> ir.Value:
        patch, per_byte = self.patch, 8 // bits
        if not isinstance(part, Feed):
            codes = part[:, np.minimum(columns, part.shape[1] - 1)].astype(np.uint8)
            return patch.constant("codes", pack_bits(codes, bits).reshape(shape))
        width = -(-len(columns) // per_byte)
        same_bytes = part.bits == bits and part.columns == part.width * per_byte and not part.high_first
        can_flip = not part.flipped or patch.opset >= 18
        if same_bytes and can_flip and not part.shift and np.array_equal(columns, np.arange(len(columns))):
            data = part.value if part.value.dtype == _UINT8 else patch.cast(part.value, _UINT8)
            if part.flipped:
                signs = np.array(0x88 if bits == 4 else 0x80, np.uint8)
                data = patch.op("BitwiseXor", data, patch.constant("signs", signs))
            if not self._is_as_stored(part, np.arange(width), part.width):
                data = self._picked(self._matrix(part, data), part.rows, part.width, np.arange(width))
            return self._shaped(data, shape)
        codes_ = self._elements(part, np.resize(columns, width * per_byte))
        if part.shift:
            codes_ = patch.op("Add", codes_, self._number(int(part.shift)))
        if per_byte > 1:
            places = patch.constant("places", 1 << np.arange(0, 8, bits, dtype=np.int32))
            codes_ = sum_last(patch, patch.op("Mul", patch.reshape(codes_, [-1, per_byte]), places))
        return patch.reshape(patch.cast(codes_, _UINT8), shape)

    def _elements(self, feed: Feed, columns: Array) -> ir.Value:
        """[n, columns] as Feed.read gives them, less the shift. Codes are int32, for any opset."""
        patch = self.patch
        if feed.bits is None:
            return self._picked(self._matrix(feed, feed.value), feed.rows, feed.columns, columns)
        codes = self._matrix(feed, patch.cast(feed.value, _INT32))
        if feed.is_packed:
            bytes_ = patch.reshape(patch.op("Mod", codes, self._number(256)), [feed.rows, feed.width, 1])
            divisors = np.array([16, 1] if feed.high_first else [1, 16], np.int32)
            codes = patch.reshape(
                patch.op("Div", bytes_, patch.constant("places", divisors)), [feed.rows, -1]
            )
        if feed.flipped:
            codes = patch.op("Add", codes, self._number(2 ** (feed.bits - 1)))
        codes = patch.op("Mod", codes, self._number(2**feed.bits))
        return self._picked(codes, feed.rows, feed.columns, columns)

    def _is_as_stored(self, feed: Feed, columns: Array, width: int) -> bool:
        return feed.rows == self.n and not feed.transposed and np.array_equal(columns, np.arange(width))

    def _matrix(self, feed: Feed, value: ir.Value) -> ir.Value:
        if feed.transposed:
            return self.patch.op("Transpose", self.patch.reshape(value, [feed.width, feed.rows]))
        return self.patch.reshape(value, [feed.rows, feed.width])

    def _picked(self, matrix: ir.Value, rows: int, width: int, columns: Array) -> ir.Value:
        picked = take_last(self.patch, matrix, width, np.minimum(columns, width - 1))
        return picked if rows == self.n else self.patch.op("Expand", picked, self.patch.ints([self.n, 1]))

    def _shaped(self, value: ir.Value, shape: list[int]) -> ir.Value:
        return value if value.shape == ir.Shape(shape) else self.patch.reshape(value, shape)

    def _number(self, number: int) -> ir.Value:
        return self.patch.constant("number", np.array(number, np.int32))
