"""The low-bit forms that the probe tries, as tiny models with the results that the specification gives."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fuser.formats import BITS, ZERO_POINTS, pack_bits
from fuser.operators.lowbit import gather_block_quantized, matmul_nbits
from fuser.probing.model_builder import ModelBuilder
from fuser.targets.schema import DTYPES, PARTS, Form

BLOCK_SIZES = tuple(2**power for power in range(4, 13))
BASE_BLOCK_SIZE = 32
_SUBSETS = [frozenset(parts) for count in range(4) for parts in combinations(PARTS, count)]
_SHAPES = {False: ((5, 2), (32, 4)), True: ((5, 3), (32, 5), (16, 1))}
"""(N, blocks), by whether the blocks are odd. Kernels also branch on ragged N, and on a single block."""
_ROWS = (1, 5)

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


class Sample(ModelBuilder):
    """A model under construction. It is run once for each count of rows."""

    def __init__(self) -> None:
        super().__init__()
        self.feeds: list[dict[str, NDArray[Any]]] = [{} for _ in _ROWS]
        self.expected: list[list[NDArray[np.float64]]] = [[] for _ in _ROWS]

    def store(self, name: str, array: NDArray[Any] | None, variable: bool = False) -> str | None:
        if array is None:
            return None
        if not variable:
            return self.constant(array, name)
        for feed in self.feeds:
            feed[name] = array
        return self.declare(array.dtype, array.shape, name)

    def flow(self, name: str, given: list[NDArray[Any]], dtype: Any, wanted: list[NDArray[Any]]) -> None:
        """Declare the input and the output of one node, with their values in each run."""
        self.declare(given[0].dtype, ("rows", *given[0].shape[1:]), f"x{name}")
        self.output(f"y{name}", dtype, ("rows", wanted[0].shape[1]))
        for feed, expected, x, y in zip(self.feeds, self.expected, given, wanted, strict=True):
            feed[f"x{name}"] = x
            expected.append(y)


def sample(trial: Trial, shapes: tuple[tuple[int, int], ...] = ()) -> Sample:
    """One node per shape. The values do not depend on the accuracy, so the two levels can be compared."""
    built, rng = Sample(), np.random.default_rng(0)
    for place, (n, blocks) in enumerate(shapes or _SHAPES[trial.form.odd_blocks]):
        _add_node(built, trial, str(place), n, blocks, rng)
    return built


def _add_node(built: Sample, trial: Trial, name: str, n: int, blocks: int, rng: np.random.Generator) -> None:
    form, matmul = trial.form, trial.form.op == "matmul"
    dtype = np.dtype(ml_dtypes.bfloat16 if form.dtype == "bfloat16" else form.dtype)
    levels, padded = 2**form.bits, blocks * form.block_size
    # A gathered row is as long as its bytes say, so it can only lack whole bytes.
    k = padded - form.partial_block * (5 if matmul else 4)
    codes = rng.integers(levels, size=(n, padded), dtype=np.uint8)
    scales = (rng.uniform(0.5, 2, (n, blocks)) * rng.choice([-1, 1], (n, blocks)) / levels).astype(dtype)
    zeros: NDArray[Any] = np.full((n, blocks), levels // 2)
    stored_zeros = None
    if form.zero_point == "packed":
        zeros = rng.integers(levels, size=(n, blocks), dtype=np.uint8)
        stored_zeros = pack_bits(zeros, form.bits)
    elif form.zero_point == "float":
        zeros = stored_zeros = rng.uniform(0, levels - 1, (n, blocks)).astype(dtype)
    groups = np.arange(k, dtype=np.int32) // form.block_size
    groups = rng.permutation(groups) if form.g_idx else groups
    weight = (codes[:, :k] - zeros.astype(np.float64)[:, groups]) * scales.astype(np.float64)[:, groups]

    def store(part: str, array: NDArray[Any] | None, rank: int = 0) -> str | None:
        array = array.reshape(-1) if array is not None and rank == 1 else array
        return built.store(f"{part}{name}", array, part in form.variable)

    rest = [
        store("scales", scales, trial.scales_rank),
        store("zero_points", stored_zeros, trial.zero_point_rank),
    ]
    attributes: dict[str, Any] = {"bits": form.bits, "block_size": form.block_size}
    given: list[NDArray[Any]]
    if matmul:
        bias = (rng.normal(size=n) * k**0.5).astype(dtype) if form.bias else None
        given = [rng.normal(size=(rows, k)).astype(dtype) for rows in _ROWS]
        shift = 0.0 if bias is None else bias.astype(np.float64)
        # einsum stays off BLAS, whose threads take longer to wake than these products do.
        wanted = [np.einsum("mk,nk->mn", x.astype(np.float64), weight) + shift for x in given]
        inputs = [f"x{name}", store("b", pack_bits(codes, form.bits).reshape(n, blocks, -1)), *rest]
        inputs += [store("g_idx", groups if form.g_idx else None), store("bias", bias)]
        attributes |= {"K": k, "N": n} | ({"accuracy_level": 4} if form.accuracy == "int8" else {})
    else:
        given = [rng.integers(-n, n, rows) for rows in _ROWS]
        wanted = [weight[indices] for indices in given]
        inputs = [store("b", pack_bits(codes[:, :k], form.bits)), f"x{name}", *rest]
        attributes |= {"gather_axis": 0, "quantize_axis": 1}
    op = (matmul_nbits if matmul else gather_block_quantized).OPERATOR
    built.node(op.name, *inputs, outputs=[f"y{name}"], name=f"node{name}", domain=op.domain, **attributes)
    built.flow(name, given, dtype, wanted)


def plain_chain() -> Sample:
    """Blocked DequantizeLinear into MatMul, which a runtime may fuse by itself."""
    built, rng = Sample(), np.random.default_rng(0)
    codes = rng.integers(-8, 8, (128, 32), dtype=np.int8)
    scales = rng.uniform(0.5, 2, (4, 32)).astype(np.float32)
    weights = built.node("DequantizeLinear", codes.astype(ml_dtypes.int4), scales, axis=0, block_size=32)
    built.node("MatMul", "x", weights, outputs=["y"])
    given = [rng.normal(size=(rows, 128)).astype(np.float32) for rows in _ROWS]
    weight = codes * scales.astype(np.float64).repeat(32, axis=0)
    built.flow("", given, np.dtype(np.float32), [x @ weight for x in given])
    return built
