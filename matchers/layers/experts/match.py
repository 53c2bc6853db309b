"""A block of experts gives, for each token, the sum over its ids of a weight times that expert's MLP.

The block is traced on several routings. The first trace finds the values that are such sums. The others have
to confirm one: with every expert in use, with all tokens on the same few, and at unusual sizes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import MEASURES, SAME_ORDER, op_of, operands
from matchers.graph.refusals import Code, Refusal
from matchers.graph.regions import Region
from matchers.layers.analysis import FLOATS, Analysis, behind, escaped
from matchers.layers.experts.limits import farthest_limit
from matchers.layers.experts.mlps import Mlp, read_mlp
from matchers.layers.experts.routers import PRODUCTS, FusedNodes, Router, beginnings
from matchers.layers.experts.tensors import Tensor
from matchers.layers.experts.terms import Function, Step, Sum
from matchers.layers.experts.trace import Block, Trace, Unsized
from matchers.layers.open_sizes import Assignment, OpenSizes, number
from matchers.lazy.evaluate import BAD_OPERANDS
from matchers.lazy.expr import Array
from matchers.shapes import sizes
from matchers.shapes.sizes import Size

_MOST_INPUTS = 3
"""Tensors that are tried as the experts' input."""
_ENOUGH_TOKENS, _MOST_ROWS = 16, 1 << 20


class Weighting(NamedTuple):
    source: ir.Value
    steps: tuple[Step, ...]
    is_dense: bool
    """The source has a weight for every expert, and not for every id."""
    is_first: bool
    """It multiplies the expert's input."""


@dataclass(frozen=True)
class Experts:
    region: Region
    router: Router
    x: ir.Value
    """With the leading axes of the result."""
    weighting: Weighting
    mlps: Sequence[Mlp]
    dtype: ir.DataType
    """That of the products."""
    places: Mapping[int, int | None]
    """For each id that the original runs on, the place of its MLP, or None if it adds nothing.

    Where ids are not bounded, those past the least and the greatest do as these do.
    """
    addend: ir.Value | None
    """What the sum starts from."""


@dataclass
class _Sum:
    """What the traces have shown of one value."""

    router: Router
    forms: list[ir.Value]
    """The reshapings of the experts' input that have its leading axes."""
    functions: dict[int, Function | None] = field(default_factory=dict)
    weightings: set[Weighting] = field(default_factory=set)
    addends: set[tuple[ir.Value, ...]] = field(default_factory=set)

    @property
    def used(self) -> int:
        return sum(function is not None for function in self.functions.values())

    def holds(self, trace: Trace, tensor: Tensor, ids: Array) -> bool:
        self.forms = [x for x in self.forms if trace.shape(x)[:-1] == tensor.shape[:-1]]
        if not self.forms or [axis for axis, _ in tensor.features] != [-1]:
            return False
        pairs = enumerate(zip(tensor.array.flat, ids.tolist(), strict=True))
        is_sum = all(self._holds_for(trace, token, row, own, ids.size) for token, (row, own) in pairs)
        return is_sum and len(self.weightings) < 2 and len(self.addends) < 2

    def _holds_for(self, trace: Trace, token: int, row: Any, ids: list[int], size: int) -> bool:
        found: list[Function | None] = [None] * len(ids)
        addends = []
        for outer, function, own, inner in row.parts if isinstance(row, Sum) else ():
            if function is None or own != token or (outer and inner):
                return False
            if (weight := outer or inner) is None:
                addends.append(function.args[0])
                if function.op != "input" or len(addends) > 1:
                    return False
                continue
            is_dense = trace.known[weight.source].array.size != size
            own, slot = divmod(weight.place, self.router.experts if is_dense else len(ids))
            if is_dense:
                free = (
                    x for x, each in enumerate(ids) if each % self.router.experts == slot and not found[x]
                )
                slot = next(free, -1)
            if own != token or slot < 0 or found[slot] or function.products != 2:
                return False
            found[slot] = function
            self.weightings.add(Weighting(weight.source, weight.steps, is_dense, outer is None))
        self.addends.add(tuple(addends))
        known = self.functions.setdefault
        is_term = isinstance(row, Sum) or row == 0
        return is_term and all(known(each, own) is own for each, own in zip(ids, found, strict=True))


def match_experts(
    analysis: Analysis, open_sizes: OpenSizes, router: Router, fused: FusedNodes
) -> Experts | None:
    """None if the ids choose no experts."""
    refusals: list[Refusal] = []
    for counted, x in islice(beginnings(analysis, router, fused), _MOST_INPUTS):
        search = _Search(Block(analysis, fused, counted, x), open_sizes)
        try:
            if found := search.match():
                return found
        except Refusal as refusal:
            if search.has_found_sums:
                raise
            # Ids that no router gives may be for anything.
            refusals += [refusal] * router.is_bounded
    if refusals:
        raise refusals[0]
    return None


class _Search:
    def __init__(self, block: Block, open_sizes: OpenSizes) -> None:
        self._block, self._open_sizes = block, open_sizes
        self._analysis, self._router = block.analysis, block.router
        self._random = np.random.default_rng(0)
        self._sums: dict[ir.Value, _Sum] = {}
        self._nodes: list[ir.Node] = []

    @property
    def has_found_sums(self) -> bool:
        return bool(self._nodes)

    def match(self) -> Experts | None:
        """None if the ids only pick the matrix of a single product."""
        router = self._router
        few = max(
            min(router.experts, _ENOUGH_TOKENS), ceil(router.experts / router.chosen), router.chosen + 3
        )
        given, tokens = self._sized(few)
        (ids, *others) = self._covering(tokens)
        first = Trace(self._block, self._analysis.ordinary, given)
        try:
            first.start(ids)
        except Unsized:
            raise Refusal("unknown-shape", None, "the shape of its input cannot be inferred") from None
        first.sweep(but=self._of_the_router())
        if not first.obstacles and all(_products_in(first.known[x]) < 2 for x in first.routed):
            return None
        self._find_sums(first, ids)
        for more in others:
            self._require(given, more, "with every expert in use")
        most = max(each.used for each in self._sums.values())
        self._keep({y: each for y, each in self._sums.items() if each.used == most}, first)
        self._try_crowding(farthest_limit(self._analysis, first, self._nodes), ids)
        single, count = self._sized(1)
        self._confirm(single, self._distinct(count), "for one token")
        self._keep(dict(islice(self._sums.items(), 1)), first)
        if router.may_repeat:
            repeated = self._random.integers(2, size=(tokens, router.chosen)) * (router.experts - 1)
            self._confirm(given, repeated, "where a token names an expert twice")
        if not router.is_bounded:
            self._try_strays(given, tokens)
        self._try_unusual_sizes(first)
        return self._result(first)

    @cached_property
    def _dims(self) -> list[Size]:
        return [*self._analysis.known_dims(self._block.x, self._router.anchor), self._router.tokens]

    @cached_property
    def _symbols(self) -> list[Any]:
        return sorted({x for size in self._dims for x in sizes.symbols_of(size)}, key=str)

    def _sized(self, wanted: int, long: Any = None) -> tuple[Assignment, int]:
        """Ordinary sizes with at least so many tokens, if their number is open, and that number.

        The symbol `long` gets at least half as many by itself.
        """
        router = self._router
        given: Assignment = dict.fromkeys(self._symbols, 2 if wanted > 1 else 1)
        if self._symbols:
            axis = self._symbols[-1] if long is None else long
            others = number(router.tokens, {**given, axis: 1}) or 1
            length = ceil(wanted / (others if long is None else min(others, 2)))
            given = {**given, axis: max(length, 3 if wanted > 1 else 1)}
        given = self._open_sizes.ordinary(given, self._dims)
        if not (tokens := number(router.tokens, given)):
            raise Refusal("unknown-shape", None, "the number of its tokens cannot be inferred")
        if tokens * router.experts > _MOST_ROWS:
            raise Refusal("too-large", None, f"it would have to be checked on {tokens:,} tokens")
        return given, tokens

    def _covering(self, tokens: int) -> list[Array]:
        """Routings that use every expert, and each in every place where that takes few tokens."""
        experts, chosen = self._router.experts, self._router.chosen
        stride = min(chosen, ceil(experts / min(_ENOUGH_TOKENS, 8 * tokens)))
        rows = np.arange(ceil(experts / stride / tokens) * tokens)[:, None]
        ids = self._random.permutation(experts)[(rows * stride + np.arange(chosen)) % experts]
        return list(ids.reshape(-1, tokens, chosen))

    def _distinct(self, tokens: int) -> Array:
        return self._random.random((tokens, self._router.experts)).argsort()[:, : self._router.chosen]

    def _of_the_router(self) -> set[ir.Node]:
        """The nodes between the input and the ids. What they give is weights, even if it is made of rows."""
        analysis, start = self._analysis, self._analysis.position(self._block.x)
        found, pending = set[ir.Node](), [self._router.ids]
        while pending:
            node = pending.pop().producer()
            if node is not None and node not in found and analysis.dag.position(node) > start:
                found.add(node)
                pending += operands(node)
        return {node for node in found if behind(node.outputs[0], SAME_ORDER) is not self._block.x}

    def _find_sums(self, trace: Trace, ids: Array) -> None:
        x, position = self._block.x, self._analysis.position
        rows = {value: tensor for value, tensor in trace.known.items() if tensor.features}
        width = trace.known[x].features
        forms = [
            each for each, own in rows.items() if own.features == width and behind(each, SAME_ORDER) is x
        ]
        forms = forms or [x]
        found = {}
        for y in sorted(trace.routed.intersection(rows), key=position):
            each = _Sum(self._router, [form for form in forms if position(form) < position(y)])
            if each.holds(trace, rows[y], ids) and each.used:
                found[y] = each
        if not found:
            unlike = Refusal("other-function", None, "it is no weighted sum of the chosen experts' results")
            raise next(iter(trace.obstacles), unlike)
        most = max(each.used for each in found.values())
        self._keep({y: each for y, each in found.items() if each.used == most}, trace)

    def _keep(self, sums: dict[ir.Value, _Sum], first: Trace) -> None:
        self._sums = sums
        self._nodes = self._cone(first, [*sums, *(x for each in sums.values() for x in each.forms)])

    def _cone(self, trace: Trace, values: Iterable[ir.Value]) -> list[ir.Node]:
        found, pending = set[ir.Node](), list(values)
        while pending:
            if (node := pending.pop().producer()) in trace.reads and node is not None and node not in found:
                found.add(node)
                pending += trace.reads[node]
        return self._analysis.dag.ordered(found)

    def _confirm(self, given: Assignment, ids: Array, where: str, *, exact: bool = False) -> bool:
        """Keeps the sums that hold on these ids too. False if the original fails on them."""
        trace = Trace(self._block, self._analysis.exact if exact else self._analysis.ordinary, given)
        try:
            trace.start(ids)
            trace.replay(self._nodes)
        except (Unsized, *BAD_OPERANDS):
            return False
        self._sums = {y: each for y, each in self._sums.items() if each.holds(trace, trace.known[y], ids)}
        if not self._sums:
            code: Code = "unknown-shape" if exact else "other-function"
            raise Refusal(code, None, f"it is no weighted sum of the chosen experts' results {where}")
        return True

    def _require(self, given: Assignment, ids: Array, where: str) -> None:
        if not self._confirm(given, ids, where):
            raise Refusal("cannot-run", None, f"it fails {where}")

    def _try_crowding(self, limit: int, covering: Array) -> None:
        """With more tokens than any limit along each open axis in turn, as either may be the one that counts.

        Some exports fail with an idle expert. They get a few tokens more, for the other experts.
        """
        where, chosen = "where its tokens choose the same experts", self._distinct(1)
        wanted = max(self._router.chosen + 3, 2 * limit + 1)
        for axis in self._symbols if limit > 1 and self._symbols else [None]:
            given, tokens = self._sized(wanted, axis)
            if not self._confirm(given, np.tile(chosen, (tokens, 1)), where):
                given, tokens = self._sized(wanted + len(covering), axis)
                self._require(given, np.concatenate([covering, np.tile(chosen, (tokens, 1))])[:tokens], where)

    def _try_strays(self, given: Assignment, tokens: int) -> None:
        """An id that is no expert's may be an error, count from the end, be clipped or be passed over."""
        experts, where = self._router.experts, "for an id that is out of range"
        for ids in self._covering(tokens):
            self._confirm(given, ids - experts, where)
        ends = {-experts - 1: -(1 << 20), experts: 1 << 20}
        for stray in (*ends, *ends.values()):
            ids = self._distinct(tokens)
            ids[:, 0] = stray
            self._confirm(given, ids, where)
        for functions in (each.functions for each in self._sums.values()):
            if any(functions.pop(far, x := functions.get(near)) is not x for near, far in ends.items()):
                raise Refusal("other-function", None, f"it follows no one rule {where}")

    def _try_unusual_sizes(self, first: Trace) -> None:
        """They can matter only if something other than the input and the ids has a say in the shapes."""
        exact, router = self._analysis.exact, self._router
        read = {x: None for node in self._nodes for x in first.reads[node] if x.producer() not in first.reads}
        read |= {x: None for each in self._sums.values() for own in each.addends for x in own}
        measured = [operands(node)[0] for node in self._nodes if op_of(node) in MEASURES]
        outside = [*read, *(x for x in measured if x not in first.known)]
        if len({(dims := exact.fact(x).dims) and sizes.product(dims[:-1]) for x in outside}) == 1:
            return
        seen = set()
        for given in self._open_sizes.of(outside)[1:]:
            facts = [exact.fact(x) for x in outside]
            met = tuple(number(size, given) for x in facts for size in (*(x.dims or ()), *(x.items or ())))
            shape = [number(size, given) for size in exact.fact(router.ids).dims or [None]]
            if met not in seen and None not in shape:
                tokens = prod(size or 0 for size in shape) // router.chosen
                if tokens * router.experts <= _MOST_ROWS:
                    self._confirm(given, self._distinct(tokens), f"on ids of the shape {shape}", exact=True)
            seen.add(met)

    def _result(self, first: Trace) -> Experts:
        y, found = next(iter(self._sums.items()))
        (weighting,), (addends,), x = found.weightings, found.addends, found.forms[0]
        functions = {each: None for _, each in sorted(found.functions.items(), key=_in_order) if each}
        if len(functions) < 2:
            unlike = Refusal("other-function", None, "its sum has fewer than two experts that are plain MLPs")
            raise next(iter(first.obstacles), unlike)
        kept = set(self._cone(first, [x]))
        region = Region([node for node in self._cone(first, [y]) if node not in kept], [y])
        dtype = self._type_of_products(region, first)
        mlps = [read_mlp(each, dtype) for each in functions]
        if len({(each.gating, each.up is None) for each in mlps}) > 1:
            raise Refusal("other-function", None, "its experts differ in their activations")
        # What holds no expert's work may stay for other readers.
        cheap = {node for node in region.nodes if not _products_in(first.known[node.outputs[0]])}
        if (value := region.escape(cheap)) is not None:
            raise escaped(value)
        place_of = {function: place for place, function in enumerate(functions)}
        places = {each: None if own is None else place_of[own] for each, own in found.functions.items()}
        return Experts(region, self._router, x, weighting, mlps, dtype, places, next(iter(addends), None))

    def _type_of_products(self, region: Region, first: Trace) -> ir.DataType:
        """The widest, so that no matrix is rounded."""
        products = (x for x in region.nodes if op_of(x) in PRODUCTS or self._block.fused.product(x))
        types = {self._analysis.dtype(x.outputs[0]) for x in products if first.known[x.outputs[0]].features}
        for dtype in types.difference(FLOATS):
            name = dtype.name.lower() if dtype else "an unknown type"
            raise Refusal("unsupported-type", None, f"it computes in {name}")
        return next(dtype for dtype in FLOATS if dtype in types)


def _in_order(item: tuple[int, Any]) -> tuple[bool, int]:
    return item[0] < 0, item[0]


def _products_in(tensor: Tensor) -> int:
    """The most that any of its rows has been through."""
    sums = (row for row in tensor.array.flat if isinstance(row, Sum)) if tensor.features else ()
    return max((x.function.products for row in sums for x in row.parts if x.function), default=0)
