"""One matrix of each expert, such as its gate, whichever way a model holds them. Nothing is read early."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import onnx_ir as ir

from fuser.formats import ACCURACIES, ZERO_POINTS, pack_bits, unpack_bits, whole_bits
from fuser.kernels.reference import dequantize
from fuser.operators.layer import Unreadable
from fuser.operators.lowbit.packed import Arrays, Packed
from matchers.graph.constants import constant_tensor, origin
from matchers.lazy.expr import Array


class Coding(NamedTuple):
    """How low-bit matrices are stored and multiplied."""

    bits: int
    block_size: int
    zero_point: str
    accuracy: str = "exact"
    codebook: tuple[float, ...] | None = None


@dataclass(frozen=True, eq=False)
class Matrices:
    """`count` matrices, each of `n` outputs by `k` inputs."""

    count: int
    n: int
    k: int
    coding: Coding | None
    """None for floats."""
    each: Callable[[], Iterator[Any]] = field(repr=False)
    """Reads them in turn, as arrays of floats or as Arrays. It works after the graph has changed too."""
    bias: Array | None = None
    """[count, n]"""
    scale_type: str | None = None
    """A type that is known to hold all scales and zero points, which saves reading them to find one."""

    @classmethod
    def of_floats(
        cls, load: Callable[[], Array], count: int, n: int, k: int, bias: Array | None = None
    ) -> Self:
        """`load` gives [n, k] or [count, n, k]."""
        return cls(count, n, k, None, lambda: iter(load().reshape(count, n, k))).with_bias(bias)

    @classmethod
    def of_codes(
        cls, load: Callable[[], Arrays], count: int, n: int, k: int, coding: Coding, bias: Array | None = None
    ) -> Self:
        """`load` gives the rows of all the matrices, one matrix after another."""

        def each() -> Iterator[Arrays]:
            arrays = load()
            return (_rows(arrays, slice(start, start + n)) for start in range(0, count * n, n))

        return cls(count, n, k, coding, each).with_bias(bias)

    @classmethod
    def of_packed(cls, packed: Packed) -> Self:
        """The weight of a low-bit node, with its bias."""
        form, bias, count = packed.form, packed.bias_array(), packed.stack.count if packed.stack else 1
        if packed.obstacle or form.variable or (packed.bias is not None and bias is None):
            raise Unreadable(packed.obstacle or "the weights of an expert are not constant")
        if packed.g_idx is not None:
            raise Unreadable("an expert reads its input in an order of its own")
        parts: dict[str, Any] = {
            name: _held(getattr(packed, name)) for name in ("b", "scales", "zero_points")
        }
        coding = Coding(form.bits, form.block_size, form.zero_point, form.accuracy, packed.codebook)
        found = cls.of_codes(
            replace(packed, **parts).arrays, count, packed.n // count, packed.k, coding, bias
        )
        return replace(found, scale_type=packed.node.attributes.get_string("scale_type"))

    @classmethod
    def joined(cls, parts: Sequence["Matrices"]) -> Self:
        """One after another."""
        parts, first = alike(parts), parts[0]

        def each() -> Iterator[Any]:
            return (matrix for part in parts for matrix in part.each())

        bias = None
        if any(part.bias is not None for part in parts):
            bias = np.concatenate(
                [np.zeros((x.count, x.n), np.float32) if x.bias is None else x.bias for x in parts]
            )
        types = {part.scale_type for part in parts}
        scale_type = None if None in types else types.pop() if len(types) == 1 else "float32"
        return cls(sum(x.count for x in parts), first.n, first.k, parts[0].coding, each, bias, scale_type)

    def columns(self, some: slice) -> Self:
        """Some outputs of each matrix, such as every other one."""

        def each() -> Iterator[Any]:
            return (_rows(matrix, some) if self.coding else matrix[some] for matrix in self.each())

        bias = None if self.bias is None else self.bias[:, some]
        return replace(self, n=len(range(self.n)[some]), each=each, bias=bias)

    def with_bias(self, bias: Array | None) -> Self:
        """Adds [n] or [count, n] to the bias."""
        if bias is None:
            return self
        added = np.broadcast_to(bias.astype(np.float32).reshape(-1, self.n), (self.count, self.n))
        return replace(self, bias=added if self.bias is None else self.bias + added)

    def in_whole_bits(self) -> Self:
        """In a width that stock operators take."""
        if (coding := self.coding) is None:
            return self
        wide = coding._replace(bits=whole_bits(coding.bits))
        return replace(self, coding=wide, each=lambda: (x.in_whole_bits(coding.bits) for x in self.each()))

    def floats(self) -> Iterator[Array]:
        """Each matrix in float32, [n, k]."""
        for matrix in self.each():
            if self.coding is None:
                yield matrix.astype(np.float32, copy=False)
            else:
                bits, block_size, _, _, codebook = self.coding
                yield dequantize(*matrix[:3], k=self.k, bits=bits, block_size=block_size, codebook=codebook)


def alike(parts: Sequence[Matrices]) -> Sequence[Matrices]:
    """The same matrices, in the narrowest coding that holds them all exactly."""
    if len({(part.n, part.k) for part in parts}) != 1:
        raise Unreadable("its experts differ in size")
    if len({part.coding for part in parts}) == 1:
        return parts
    codings = [part.coding for part in parts if part.coding]
    if len(codings) < len(parts) or len({each.codebook for each in codings}) != 1:
        raise Unreadable("its experts' weights are in formats that no one stack can hold")
    widths, sizes, zero_points, accuracies, codebooks = zip(*codings, strict=True)
    zero_point = max([*zero_points, *["packed"] * (len(set(widths)) > 1)], key=ZERO_POINTS.index)
    bits, block = max(widths), min(sizes)
    bits += bits * block % 32 > 0  # A block fills whole words.
    common = Coding(bits, block, zero_point, min(accuracies, key=ACCURACIES.index), codebooks[0])
    return [_widened(part, own, common) for part, own in zip(parts, codings, strict=True)]


def _widened(part: Matrices, own: Coding, wanted: Coding) -> Matrices:
    blocks, repeats = -(-part.k // wanted.block_size), own.block_size // wanted.block_size

    def per_block(values: Array) -> Array:
        return np.repeat(values, repeats, axis=1)[:, :blocks]

    def widen(arrays: Arrays) -> Arrays:
        b, scales, zeros, _ = arrays
        codes = unpack_bits(b, own.bits).reshape(part.n, -1, wanted.block_size)[:, :blocks]
        if own.zero_point != "float":
            middle = np.full(scales.shape, 2 ** (own.bits - 1), np.uint8)
            zeros = middle if zeros is None else unpack_bits(zeros, own.bits)
        if zeros is None or wanted.zero_point == "none":
            zeros = None
        elif wanted.zero_point == "packed":
            zeros = pack_bits(per_block(zeros), wanted.bits)
        else:
            zeros = per_block(zeros).astype(np.float32)
        return Arrays(pack_bits(codes, wanted.bits), per_block(scales), zeros)

    each = part.each if own[:3] == wanted[:3] else lambda: map(widen, part.each())
    return replace(part, coding=wanted, each=each)


def _rows(arrays: Arrays, some: slice) -> Arrays:
    b, scales, zero_points, _ = arrays
    return Arrays(b[some], scales[some], None if zero_points is None else zero_points[some])


def _held(value: ir.Value | None) -> ir.Value | None:
    """A constant's elements, apart from the graph."""
    return value and ir.Value(const_value=constant_tensor(origin(value)))
