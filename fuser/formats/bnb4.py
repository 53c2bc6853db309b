"""The two codebooks of bitsandbytes, and its order of codes, as onnxruntime's MatMulBnb4 reads them."""

import numpy as np
from numpy.typing import NDArray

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
