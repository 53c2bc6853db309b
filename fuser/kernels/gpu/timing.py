"""Time products as a model runs them: replayed from a CUDA graph, on weights that are not in the cache."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import triton.testing

T = TypeVar("T")

# Several times the largest last-level cache, which is the 256 MB of an MI300.
ROTATED_BYTES = 768 * 2**20


def copies_to_rotate(nbytes: int) -> int:
    return max(2, -(-ROTATED_BYTES // nbytes))


def seconds(call: Callable[[T], object], weights: Sequence[T]) -> float:
    """The median time of one call, as `call` goes round the weights on the current GPU."""

    def one_round() -> None:
        for weight in weights:
            call(weight)

    # The rounds run on a stream of their own, which does not wait for the one that made the operands.
    torch.cuda.synchronize()
    milliseconds = triton.testing.do_bench_cudagraph(one_round, rep=2, return_mode="median")
    return float(milliseconds) / 1000 / len(weights)
