"""The numpy reference as a backend: it runs anywhere, and is chosen only when nothing else can."""

from typing import Any

from numpy.typing import NDArray

from fuser.kernels import reference
from fuser.kernels.operands import Operands
from fuser.kernels.variants import Choice, Packed, Problem, Variant


def unavailable(variant: Variant) -> None:
    return None


def pick(problem: Problem, variants: list[Variant], split_k: int | None) -> Choice:
    return Choice(variants[0], 1, "the numpy reference")


def pack(operands: Operands) -> Packed:
    b, scales, codebook = operands.b.copy(), operands.scales.copy(), operands.codebook
    zero_points, bias = (None if x is None else x.copy() for x in (operands.zero_points, operands.bias))

    def multiply(a: NDArray[Any], problem: Problem, choice: Choice) -> NDArray[Any]:
        return reference.matmul(
            a,
            b,
            scales,
            zero_points,
            bias,
            bits=problem.bits,
            block_size=problem.block_size,
            codebook=codebook,
        )

    return multiply
