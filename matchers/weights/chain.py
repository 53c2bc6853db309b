"""From a weight's cone to the weights it may be: the matcher's middle, between consumer and codes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np
import onnx_ir as ir

from matchers.graph.dag import Depends
from matchers.graph.refusals import Refusal
from matchers.lazy.cone import Cone
from matchers.lazy.elementwise import FLOAT, FLOAT_TYPES
from matchers.lazy.evaluate import rows_of, slabs, take
from matchers.lazy.expr import Array, Expr, Reshape, Transpose, Window
from matchers.weights import diagnosis
from matchers.weights.affine import (
    Reading,
    could_be_codes,
    float_arithmetic,
    is_looked_up,
    moved,
    readings,
    without_factor,
)
from matchers.weights.consumers.use import Use
from matchers.weights.levels import find_blocks, find_codebook, find_levels, is_whole
from matchers.weights.weight import Match, Weight


class Chain:
    """A cone's value seen as its consumer sees it: [n, k]."""

    def __init__(self, cone: Cone, use: Use) -> None:
        self.cone = cone
        self.root = root = cone.lower()
        self._axes = (*use.n_axes, *use.k_axes)
        self._is_stack = len(use.n_axes) > 1
        self.n, self.k = (prod(root.shape[axis] for axis in axes) for axes in (use.n_axes, use.k_axes))
        if root.dtype not in FLOAT_TYPES or not root.size:
            what = root.dtype.name.lower() if root.size else "empty"
            raise Refusal("unsupported-type", root.node, f"the weight is {what}, and not a float matrix")
        self._matrix = self._as_matrix([root])
        self._unrounded = float_arithmetic(root) | float_arithmetic(self._matrix)

    def readings(self) -> list[Reading]:
        return [
            moved([reading], self._as_matrix)
            for reading in readings(self.root, self.cone.evaluator)
            if could_be_codes(reading.codes, self.n * self.k) and not _has_no_codes(reading)
        ]

    def matches(self) -> Iterator[Match]:
        """The readings that have a block structure, likeliest first. Raises a Refusal if there is none."""
        self.check_batch()
        refusals: list[tuple[Reading, Refusal]] = []
        candidates = self.readings()
        for reading in self._narrow_first(candidates):
            try:
                yield self.match(reading)
            except Refusal as refusal:
                refusals.append((reading, refusal.detached()))
        found = len(refusals) < len(candidates)
        # These come last, as unpacking can look like either: `byte & mask[k]` has few levels, and a factor.
        for place, (reading, earlier) in enumerate(refusals):
            try:
                yield self._unusual(reading, earlier)
                found = True
            except Refusal as refusal:
                refusals[place] = reading, refusal.detached()
        if not found:
            raise refusals[0][1] if refusals else diagnosis.no_codes(self.root)

    def _unusual(self, reading: Reading, refusal: Refusal) -> Match:
        """The reading with a codebook, or with a factor for each input channel, or with both."""
        stored = diagnosis.stored_codes(reading.codes) is not None
        if stored and refusal.code in ("codebook", "float-codes", "non-linear", "too-wide"):
            try:
                return self.match(reading, any_levels=True)
            except Refusal as later:
                # Levels that do make a codebook are not what is at fault.
                rows = partial(self.cone.evaluator.window, reading.codes)
                refusal = later.detached() if find_codebook(rows, self.n, self.k) else refusal
        if refusal.code in ("irregular-scales", "scales-along-n"):
            with suppress(Refusal):
                if split := without_factor(reading, self.cone.evaluator):
                    return replace(self.match(split[0], any_levels=stored), factor=split[1])
        raise refusal.detached()

    def _narrow_first(self, candidates: list[Reading]) -> list[Reading]:
        """`(byte & 0xF0) / 16` also reads as 8-bit codes under a scale, which would double the weight."""
        if len(candidates) < 2 or self._fits_nibbles(candidates[0]) is not False:
            return candidates
        return sorted(candidates, key=lambda reading: not self._fits_nibbles(reading))

    def _fits_nibbles(self, reading: Reading) -> bool | None:
        """By the first row. None if its codes are not whole."""
        row = self.cone.evaluator.window(reading.codes, Window(0, 0, 1))
        return float(row.max()) - float(row.min()) < 16 if is_whole(row) else None

    def match(self, reading: Reading, *, any_levels: bool = False) -> Match:
        """With `any_levels`, codes that are no whole numbers may be the levels of a codebook."""
        n, k, evaluator = self.n, self.k, self.cone.evaluator
        if not (any_levels or is_whole(evaluator.window(reading.codes, Window(0, 0, min(n, 32))))):
            raise diagnosis.bad_codes(reading.codes, self.root, evaluator, n)
        given = {name: expr for name in ("scale", "zero", "offset") if (expr := getattr(reading, name))}
        blocks = find_blocks([partial(evaluator.window, expr) for expr in given.values()], n, k)
        if blocks is None:
            raise diagnosis.no_blocks(reading, self.root, evaluator, n, k)
        found = dict(zip(given, blocks.parameters, strict=True))
        if not all(np.isfinite(values).all() for values in found.values()):
            raise Refusal(
                "not-finite", diagnosis.scaling_node(self.root), "a scale or zero point is NaN or Inf"
            )

        def codes(window: Window) -> Array:
            rows = evaluator.window(reading.codes, window)
            return rows if blocks.order is None else rows[:, blocks.order]

        source = reading.codes.source
        least_bits = 4 if source is not None and source.dtype.bitwidth == 4 else 2
        levels = find_levels(codes, n, k, blocks.group, least_bits)
        # A table of a few whole numbers is half as large as the 8-bit codes that it gives.
        tabled = any_levels if levels is None else levels.bits > 4 and is_looked_up(reading.codes)
        book = find_codebook(codes, n, k) if tabled else None
        ones = np.ones((n, -(-k // blocks.group)), np.float32)
        zero, offset = found.get("zero", np.float32(0)) * ones, found.get("offset")
        grouped = partial(
            Weight,
            group=blocks.group,
            scale=np.ascontiguousarray(found.get("scale", ones)),
            offset=offset if offset is not None and offset.any() else None,
            order=blocks.order,
        )
        if book is not None:
            common = zero[0, 0] if (zero == np.rint(zero[0, 0])).all() else np.float32(0)
            weight = grouped(book.codes, 4, zero=zero - common, table=book.table - common)
        elif levels is not None:
            weight = grouped(levels.codes, levels.bits, zero=np.ascontiguousarray(zero - levels.base))
        else:
            raise diagnosis.bad_codes(reading.codes, self.root, evaluator, n)
        table_at = None if book is None else diagnosis.levels_node(reading.codes)
        return Match(weight, self.root.dtype, self.precision(), self.original, table_at=table_at)

    def check_batch(self) -> None:
        if not self.repeats():
            raise Refusal("batched", self.root.node, "it is a batch of different matrices")

    def repeats(self) -> bool:
        """Whether the axes that are neither N nor K only repeat the matrix."""
        for index in range(1, self.root.size // (self.n * self.k)):
            other = self._as_matrix([self.root], index)
            for window in slabs(self.n, self.k):
                ours, theirs = (self.cone.evaluator.window(expr, window) for expr in (self._matrix, other))
                if not np.array_equal(ours, theirs):
                    return False
        return True

    def original(self, window: Window) -> Array:
        return self.cone.evaluator.window(self._matrix, window, self._unrounded)

    def precision(self) -> ir.DataType:
        # float16 arithmetic under float32 activations counts. bfloat16 would allow errors of 3%.
        half = ir.DataType.FLOAT16
        if self.root.dtype == FLOAT and any(expr.dtype == half for expr in self._unrounded):
            return half
        return self.root.dtype

    def _as_matrix(self, exprs: Sequence[Expr], batch_index: int = 0) -> Expr:
        (expr,) = exprs
        batch = [axis for axis in range(len(expr.shape)) if axis not in self._axes]
        ordered, count = Transpose(expr, [*batch, *self._axes]), expr.size // (self.n * self.k)
        if self._is_stack and count == 1:
            return rows_of(Reshape(ordered, ordered.shape[len(batch) :]) if batch else ordered, self.k)
        stacked = Reshape(ordered, (count, self.n, self.k))
        return Reshape(take(stacked, 0, range(batch_index, batch_index + 1)), (self.n, self.k))


def simplest_use(cone: Cone, use: Use) -> Use:
    single = use.if_repeated
    return single if single is not None and Chain(cone, single).repeats() else use


def check_constant(cone: Cone) -> None:
    for leaf in cone.leaves:
        if Depends.OVERRIDABLE in cone.dag.depends(leaf):
            message = f"{leaf.name!r} is also a graph input, so a caller may override it"
            raise Refusal("overridable", leaf, f"{message}; --freeze-initializers makes it a constant")


def _has_no_codes(reading: Reading) -> bool:
    return reading.is_plain and diagnosis.stored_codes(reading.codes) is None
