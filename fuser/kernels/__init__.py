"""Products with low-bit weights, in MatMulNBits' own layouts. See docs/reference/kernels.md."""

from typing import Any

from fuser.kernels.dispatch import Weight
from fuser.kernels.operands import check_activations, check_operands

__all__ = ["matmul_nbits", "prepare"]


def prepare(
    b: Any,
    scales: Any,
    zero_points: Any = None,
    bias: Any = None,
    *,
    k: int,
    bits: int = 4,
    block_size: int,
    codebook: Any = None,
    backend: str | None = None,
) -> Weight:
    """Pack a weight once; call the result as `weight(a, accuracy="exact", split_k=None)`.

    `b` is uint8 [N, blocks, block_size * bits / 8] and `scales` is [N, blocks]. `zero_points` are uint8,
    packed like `b` with each row padded to a byte, or real like `scales`; without them zero is
    2**(bits - 1). Scales and zero points may be flat. With a `codebook` of 16 levels, a 4-bit code
    stands for its level, and there are no zero points. Raises FuserError on bad operands, and on a
    `backend` that cannot run.
    """
    return Weight(
        check_operands(
            b, scales, zero_points, bias, k=k, bits=bits, block_size=block_size, codebook=codebook
        ),
        backend,
    )


def matmul_nbits(
    a: Any,
    b: Any,
    scales: Any,
    zero_points: Any = None,
    bias: Any = None,
    *,
    bits: int = 4,
    block_size: int,
    codebook: Any = None,
    accuracy: str = "exact",
    backend: str | None = None,
    split_k: int | None = None,
) -> Any:
    """Give `a @ dequantize(b).T + bias` in one shot. It packs `b` on each call: to reuse it, `prepare`."""
    a = check_activations(a)
    weight = prepare(
        b,
        scales,
        zero_points,
        bias,
        k=a.shape[-1],
        bits=bits,
        block_size=block_size,
        codebook=codebook,
        backend=backend,
    )
    return weight(a, accuracy=accuracy, split_k=split_k)
