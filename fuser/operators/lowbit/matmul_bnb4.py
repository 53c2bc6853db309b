"""com.microsoft MatMulBnb4(A, B, absmax): NF4 or FP4 codes, in blocks that run on from row to row."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.graph.editing import Patch
from fuser.operators.checks import NodeValidator
from fuser.operators.lowbit import chains
from fuser.operators.lowbit.expander import Expander
from fuser.operators.lowbit.matmul_nbits import product_fact
from fuser.operators.lowbit.packed import DTYPE_NAMES, Arrays, Packed, variable_parts
from fuser.operators.operator import MICROSOFT, WeightOperator
from fuser.targets import Form, Profile
from matchers.graph.constants import elements, origin
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact
from matchers.weights.levels import SMALLEST_GROUP

# The two codebooks of bitsandbytes.
_FP4_TWELFTHS = (0, 1 / 16, 8, 12, 4, 6, 2, 3)
# Quantiles of the normal distribution, from the QLoRA paper.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
CODEBOOKS: tuple[tuple[float, ...], ...] = (
    tuple(float(np.float32(sign * level / 12)) for sign in (1, -1) for level in _FP4_TWELFTHS),
    _NF4,
)
"""FP4 and NF4, by the attribute `quant_type`. Every level is a float32."""


def swap_nibbles(packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """To MatMulNBits' order or back: here the first code of a byte is in its highest bits."""
    return packed << np.uint8(4) | packed >> np.uint8(4)


def read(check: NodeValidator) -> tuple[Packed, ...]:
    check.arity(3)
    k, n, block_size = check.size("K"), check.size("N"), check.block_size()
    codebook = CODEBOOKS[check.integer("quant_type", within=range(len(CODEBOOKS)))]
    transposed = check.integer("transB", 1) != 0
    a, b, absmax = check.required(0, "A"), check.required(1, "B"), check.required(2, "absmax")
    check.activations(a, k if transposed else n)
    check.typed("B", b, [ir.DataType.UINT8])
    dtype = check.typed("A", a, DTYPE_NAMES)
    dtype = check.typed("absmax", absmax, [dtype] if dtype else DTYPE_NAMES) or dtype
    _check_size(check, "B", b, -(-n * k // 2))
    _check_size(check, "absmax", absmax, -(-n * k // block_size))

    # Every row has its scales on these groups, wherever in a block it starts.
    group = math.gcd(k, block_size)
    obstacle = None
    if dtype is None:
        obstacle = "the types of its inputs cannot be inferred"
    elif not transposed:
        obstacle = "with transB=0, its scales are grouped along the outputs"
    elif group < SMALLEST_GROUP:
        obstacle = f"its blocks of {block_size} run on over rows of {k}, and so form no equal groups along K"
    variable = variable_parts(b=origin(b), scales=origin(absmax))
    size = block_size if obstacle else group
    form = Form("matmul", 4, size, DTYPE_NAMES[dtype or ir.DataType.FLOAT], "none", variable=variable)
    load = partial(_load, block_size)
    weight = (check.node, check.node.outputs[0], a, form, k, n, b, load)
    return (Packed(*weight, scales=absmax, obstacle=obstacle, codebook=codebook),)


def _check_size(check: NodeValidator, role: str, value: ir.Value, size: int) -> None:
    """The operator reads its tensors flat, whatever their shapes."""
    dims = check.dims(origin(value))
    if dims is not None and None not in dims and (found := math.prod(dim or 0 for dim in dims)) < size:
        check.fail_input(role, value, f"{size} elements", found)


def _load(block_size: int, packed: Packed) -> Arrays:
    n, size = packed.n, packed.n * packed.k
    b = swap_nibbles(elements(packed.b).ravel()[: size // 2])
    scales = np.repeat(elements(packed.scales).ravel(), block_size // packed.form.block_size)
    return Arrays(b.reshape(n, packed.blocks, -1), scales[: n * packed.blocks].reshape(n, -1))


def expand(expander: Expander, patch: Patch, packed: Packed) -> ir.Value:
    """From the node's own inputs, as one flat row."""
    attributes, size = packed.node.attributes, packed.n * packed.k
    block_size = attributes.get_int("block_size", 0)
    blocks, length = -(-size // block_size), -(-size // 2)

    def flat(value: ir.Value, count: int) -> ir.Value:
        return patch.slice(patch.reshape(value, [-1]), 0, 0, count)

    codes = chains.unpack(patch, flat(packed.b, length), [length], 4, high_first=True)
    if spare := blocks * block_size - 2 * length:
        codes = patch.op("Concat", codes, patch.constant("padding", np.zeros(spare, np.uint8)), axis=0)
    assert packed.scales is not None
    scales = patch.retype(flat(packed.scales, blocks), packed.form.dtype, "float32")
    levels = chains.look_up(patch, packed, patch.reshape(codes, [blocks, block_size]))
    weight = patch.op("Mul", levels, patch.reshape(scales, [blocks, 1]))
    weight = patch.reshape(
        weight if blocks * block_size == size else flat(weight, size), [packed.n, packed.k]
    )
    weight = patch.retype(weight, "float32", packed.form.dtype)
    if attributes.get_int("transB", 1):
        weight = patch.op("Transpose", weight, perm=[1, 0])
    return chains.named(patch, packed, patch.op("MatMul", packed.input, weight))


def is_fast(profile: Profile, dtype: str) -> bool:
    """Whether the target's MatMulBnb4 beats a MatMul with the same weight in floats."""
    support = profile.operator(OPERATOR.name, dtype)
    return support is not None and support.cost < 1


def emit(
    patch: Patch,
    inputs: Sequence[ir.Value | None],
    codebook: tuple[float, ...],
    block_size: int,
    k: int,
    n: int,
) -> ir.Node:
    attributes = {"K": k, "N": n, "block_size": block_size, "quant_type": CODEBOOKS.index(codebook)}
    return patch.node(OPERATOR.name, inputs, attributes, domain=MICROSOFT)


def infer(call: Call) -> list[Fact]:
    attrs = call.attrs
    k, n = (attrs.get("K"), attrs.get("N")) if attrs.get("transB", 1) else (None, attrs.get("K"))
    return [product_fact(call, call.input(0).dtype or call.input(2).dtype, k, n)]


OPERATOR = WeightOperator(MICROSOFT, "MatMulBnb4", infer, read, expand)
