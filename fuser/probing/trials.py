"""What the probe tries, and what it can find."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Literal

from fuser.formats import BITS, ZERO_POINTS
from fuser.targets.forms import DTYPES, PARTS, Form

BLOCK_SIZES = tuple(2**power for power in range(4, 13))
BASE_BLOCK_SIZE = 32
_SUBSETS = [frozenset(parts) for count in range(4) for parts in combinations(PARTS, count)]

Verdict = Literal["ok", "wrong", "refused", "ignored", "crashed", "unwritten"]
"""With "ignored" the result is right, but accuracy level 4 made no difference.

An "unwritten" layer is one for which `fuse` never writes the operator, so it is not run.
"""


@dataclass(frozen=True)
class Trial:
    form: Form
    scales_rank: int = 2
    zero_point_rank: int = 2


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    detail: str = ""


def base_forms() -> list[Form]:
    """Every mix of width, type, zero point and accuracy, with nothing else unusual."""
    return [
        Form(op, bits, BASE_BLOCK_SIZE, dtype, zero_point, accuracy)
        for op, accuracy in (("matmul", "exact"), ("matmul", "int8"), ("gather", "exact"))
        for bits, dtype, zero_point in product(BITS, DTYPES, ZERO_POINTS)
    ]


def variations(base: Form) -> Iterator[Form]:
    """The base with one thing changed."""
    yield from (replace(base, block_size=size) for size in BLOCK_SIZES)
    yield from (replace(base, variable=parts) for parts in _subsets(base))
    yield replace(base, partial_block=True)
    yield replace(base, odd_blocks=True)
    if base.op == "matmul":
        yield replace(base, bias=True)
        yield replace(base, g_idx=True)


def mixtures(bases: Sequence[Form], count: int) -> Iterator[Form]:
    """A fixed sample of bases with several things changed, for faults that need more than one."""
    rng = random.Random(0)
    for _ in range(count):
        base = rng.choice(bases)
        yield replace(
            base,
            block_size=rng.choice(BLOCK_SIZES[:6]),
            partial_block=rng.random() < 0.5,
            odd_blocks=rng.random() < 0.5,
            bias=base.op == "matmul" and rng.random() < 0.5,
            g_idx=base.op == "matmul" and rng.random() < 0.15,
            variable=rng.choice(_subsets(base)) if rng.random() < 0.4 else frozenset(),
        )


def _subsets(base: Form) -> list[frozenset[str]]:
    return [parts for parts in _SUBSETS if base.zero_point != "none" or "zero_points" not in parts]
