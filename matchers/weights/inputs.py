"""Weights whose codes, scales or zero points are graph inputs, and so have no values to prove with.

The chain is matched as any other, on seeded stand-ins for the inputs. Each part of the weight must then
be its input read in one of a few fixed ways (a Feed), on every sample. The operators that such a chain
may hold are limited (see dag.py and `_check_structure`), so that a sample cannot miss a special case.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import onnx_ir as ir

from matchers.graph.dag import CODE_TYPES, Dag
from matchers.graph.refusals import Refusal
from matchers.lazy.cone import Cone
from matchers.lazy.elementwise import FLOAT, integer_range
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array, Expr, Layout, Map, Stored, walk
from matchers.weights.affine import Reading
from matchers.weights.chain import Chain
from matchers.weights.consumers.use import Use
from matchers.weights.weight import EPSILON, EPSILONS, Match, per_column

# Small inputs are sampled more often, until this many values were tried or the rounds run out.
_SAMPLED_VALUES = 4096
_ROUNDS = (2, 24)
# Masks and shifts have one element per code of a word.
_LARGEST_MASK = 8


@dataclass(frozen=True)
class Feed:
    """A graph input as a matrix of `rows` (N, or 1 for all alike), with K along the rows.

    Integers are read as unsigned codes of `bits`; with `flipped`, their top bit is inverted, which is how
    a signed code becomes an unsigned one. `shift` is added last.
    """

    value: ir.Value
    rows: int
    width: int
    """Stored elements per row."""
    transposed: bool = False
    bits: int | None = None
    """None for floats. Bytes with 4 bits hold two codes, the low one first unless `high_first`."""
    high_first: bool = False
    flipped: bool = False
    shift: float = 0

    @property
    def is_packed(self) -> bool:
        return self.bits == 4 and self.value.dtype in (ir.DataType.INT8, ir.DataType.UINT8)

    @property
    def columns(self) -> int:
        return self.width * (2 if self.is_packed else 1)

    def read(self, sample: Array) -> Array:
        matrix = sample.reshape(self.width, self.rows).T if self.transposed else sample.reshape(self.rows, -1)
        if self.bits is None:
            return np.asarray(matrix.astype(np.float32) + np.float32(self.shift))
        codes = matrix.view(np.uint8)
        if self.is_packed:
            halves = [codes >> 4, codes] if self.high_first else [codes, codes >> 4]
            codes = np.stack(halves, axis=-1).reshape(self.rows, -1)
        codes = (codes & np.uint8(2**self.bits - 1)) ^ np.uint8(self.flipped << (self.bits - 1))
        return np.asarray(codes + np.float32(self.shift)) if self.shift else codes


@dataclass(frozen=True, eq=False)
class FedWeight:
    """`(codes - zero) * scale`. Each part is a Feed, or an array as in Weight."""

    n: int
    k: int
    bits: int
    group: int
    dtype: ir.DataType
    codes: Feed | Array
    scale: Feed | Array
    zero: Feed | Array


class Samples:
    """Seeded contents for graph inputs: every code, and floats of either sign.

    With an `end` (0 or 1), all codes are the lowest or the highest of their type, where arithmetic wraps.
    """

    def __init__(self, seed: int, end: int | None = None) -> None:
        self._end = end
        self._random = np.random.default_rng(seed)
        self._drawn: dict[ir.Value, Array] = {}

    def __call__(self, value: ir.Value) -> Array:
        assert value.shape is not None and value.dtype is not None
        if value not in self._drawn:
            shape = value.shape.numpy()
            if value.dtype in CODE_TYPES:
                low, high = integer_range(value.dtype)
                if self._end is not None:
                    low = high = (low, high)[self._end]
                storage = np.int8 if value.dtype.is_signed() else np.uint8
                drawn: Array = self._random.integers(low, high + 1, shape, storage)
            else:
                drawn = self._random.choice([-1, 1], shape) * self._random.uniform(0.25, 8, shape)
            self._drawn[value] = np.asarray(drawn).astype(value.dtype.numpy())
        return self._drawn[value]


def match_inputs(dag: Dag, value: ir.Value, use: Use) -> FedWeight:
    samples = Samples(0)
    chain = Chain(Cone(dag, value, samples), use)
    chain.check_batch()
    _check_structure(chain.root)
    smallest = min(leaf.size for leaf in chain.cone.leaves.values() if leaf.fed)
    rounds = int(np.clip(_SAMPLED_VALUES // smallest, *_ROUNDS))
    trials: list[tuple[int, int | None]] = [(seed, None) for seed in range(rounds)]
    if rounds * smallest < _SAMPLED_VALUES // 2:
        trials += [(0, 0), (0, 1)]  # So few values may well miss the ends of their range.
    for reading in chain.readings():
        try:
            match = chain.match(reading)
        except Refusal:
            continue
        for weight in _wirings(reading, match, samples):
            if all(_agrees(weight, dag, value, use, Samples(*trial)) for trial in trials):
                return weight
    message = "its graph inputs are not codes, scales and zero points in a layout that can be wired as it is"
    raise Refusal("input-layout", chain.root.node, message)


def _check_structure(root: Expr) -> None:
    for expr in walk(root):
        if not (expr.fed and isinstance(expr, Map)):
            continue
        floats = any(value.dtype not in CODE_TYPES for value in expr.fed)
        arithmetic = expr.op in ("Cast", "Add", "Sub", "Mul", "Neg")
        varied = any(not x.fed and x.source and x.source.size > _LARGEST_MASK for x in expr.inputs)
        if not arithmetic and (floats or varied):
            raise Refusal("input-layout", expr.node, f"{expr.op} on a graph input is not a step of unpacking")


def _wirings(reading: Reading, match: Match, samples: Samples) -> Iterator[FedWeight]:
    weight = match.weight
    if weight.offset is not None or weight.order is not None:
        return
    for codes, bits in _code_wirings(reading.codes, match):
        # Matching counts codes from the lowest it saw. The zero points move with them.
        fed = codes.read(samples(codes.value))[:, : weight.k] if isinstance(codes, Feed) else codes
        zero = weight.zero + (fed[:, :: weight.group].astype(np.float32) - weight.codes[:, :: weight.group])
        if not np.array_equal(
            fed - per_column(zero - weight.zero, weight.group, weight.k).round(), weight.codes
        ):
            continue
        scales = _parameter_wirings(reading.scale, weight.scale, samples, may_shift=False)
        zeros = _parameter_wirings(reading.zero, zero, samples, may_shift=True)
        for scale, point in product(scales, zeros):
            yield FedWeight(weight.n, weight.k, bits, weight.group, match.dtype, codes, scale, point)


def _code_wirings(expr: Expr, match: Match) -> Iterator[tuple[Feed | Array, int]]:
    if not expr.fed:
        yield match.weight.codes, match.weight.bits
    for feed in _feeds(expr, match.weight.n, match.weight.k):
        if feed.bits is not None and feed.rows == match.weight.n:
            yield feed, feed.bits


def _parameter_wirings(
    expr: Expr | None, wanted: Array, samples: Samples, may_shift: bool
) -> list[Feed | Array]:
    if expr is None or not expr.fed:
        return [wanted]
    # An epsilon on a scale vanishes beside the samples, and not beside real scales.
    if not may_shift and any(isinstance(x, Map) and x.fed and x.op in ("Add", "Sub") for x in walk(expr)):
        return []
    found: list[Feed] = []
    for feed in _feeds(expr, *wanted.shape):
        values = feed.read(samples(feed.value))[:, : wanted.shape[1]].astype(np.float32)
        shift = float(np.round(wanted[0, 0] - values[0, 0])) if may_shift else 0
        if np.allclose(values + shift, wanted, rtol=0, atol=1e-4 * may_shift):
            found.append(replace(feed, shift=shift))
    return [*sorted(found, key=lambda feed: feed.shift != 0)]


def _feeds(expr: Expr, n: int, columns: int) -> Iterator[Feed]:
    """Every way to read the one input behind `expr` as at least [n, columns]."""
    if len(expr.fed) != 1:
        return
    (value,) = expr.fed
    assert value.shape is not None and value.dtype is not None
    size = int(np.prod(value.shape.numpy()))
    widths: list[int | None] = [None]
    if value.dtype in CODE_TYPES:
        widths = [4, 8] if value.dtype.bitwidth == 8 else [4]
    elif not all(_keeps_a_float(step) for step in walk(expr) if step.fed):
        return
    both = (False, True)
    for rows, bits, transposed, high_first, flipped in product(
        dict.fromkeys((n, 1)), widths, both, both, both
    ):
        feed = Feed(value, rows, size // rows, transposed, bits, high_first, flipped)
        pointless = (high_first and not feed.is_packed) or (flipped and bits is None)
        if size % rows == 0 and feed.columns >= columns and not pointless:
            yield feed


def _keeps_a_float(step: Expr) -> bool:
    """Whether it only moves, widens, negates or shifts a float input."""
    is_arithmetic = isinstance(step, Map) and (step.op != "Cast" or step.dtype == FLOAT)
    return is_arithmetic or isinstance(step, Layout | Stored)


def _agrees(weight: FedWeight, dag: Dag, value: ir.Value, use: Use, samples: Samples) -> bool:
    """Whether the wired weight is what the chain's own operators give for these samples."""
    chain = Chain(Cone(dag, value, samples), use)
    n, k, groups = weight.n, weight.k, -(-weight.k // weight.group)

    def part(source: Feed | Array, columns: int) -> Array:
        matrix = source.read(samples(source.value)) if isinstance(source, Feed) else source
        return np.broadcast_to(matrix[:, :columns], (n, columns))

    codes, scale, zero = part(weight.codes, k), part(weight.scale, groups), part(weight.zero, groups)
    tolerance = EPSILONS * EPSILON[chain.precision()]
    for window in slabs(n, k):
        zeros, scales = (per_column(window.of(x), weight.group, k).astype(np.float32) for x in (zero, scale))
        wired, original = (window.of(codes) - zeros) * scales, chain.original(window)
        if not (np.abs(wired - original) <= tolerance * (np.abs(wired) + np.abs(scales))).all():
            return False
    return True
