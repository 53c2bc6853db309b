"""Some runtimes miscompute a scalar index, or activations that are one bare vector.

x -> Unsqueeze -> the low-bit node -> Squeeze
"""

from dataclasses import replace

from fuser.weights.decision import Context
from matchers.weights.consumers.use import Use, on_axes


def with_rows(use: Use, context: Context) -> Use:
    """The same use, with a first axis of length 1 around the node if the target may need it."""
    is_product = use.kind == "matmul"
    support = context.profile.matmul if is_product else context.profile.gather
    if support is None or not support.needs_row_axis or use.stack or (use.rank or 0) > is_product:
        return use
    return replace(
        use,
        before=(*use.before, *on_axes("Unsqueeze", [0], context.dag)),
        after=(*on_axes("Squeeze", [0], context.dag), *use.after),
        rank=None if use.rank is None else use.rank + 1,
    )
