"""TiledLayerMatMul, on a weight that is already dequantized."""

from collections.abc import Sequence

import numpy as np

from fuser.kernels.layers import rowwise
from fuser.kernels.layers.rowwise import Array


@np.errstate(all="ignore")
def layer_matmul(
    a: Array,
    members: Sequence[Array],
    bias: Array | None = None,
    gain: Array | None = None,
    shift: Array | None = None,
    residual: Array | None = None,
    *,
    norm: str = "none",
    epsilon: float = 0.0,
    offset: float = 0.0,
    floor: float = 0.0,
    function: str = "none",
    alpha: float = 1.0,
    gated: int = 0,
) -> list[Array]:
    """Give the outputs, from each member's weights [n, k]. Only they are rounded to the type of `a`."""
    x = a.astype(np.float32)
    if norm != "none":
        x, _ = rowwise.norm(
            x, gain, shift, centred=norm == "layer", epsilon=epsilon, offset=offset, floor=floor
        )
    product = x @ np.concatenate(members).T + (0 if bias is None else bias)
    parts = np.split(product, np.cumsum([len(member) for member in members])[:-1], axis=-1)
    up = parts.pop() if gated else 1
    if function != "none":
        parts = [rowwise.activation(part, function=function, alpha=alpha) for part in parts]
    return [(part * up + (0 if residual is None else residual)).astype(a.dtype) for part in parts]
