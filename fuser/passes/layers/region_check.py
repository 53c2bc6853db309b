"""Runs a region and its replacement side by side on seeded inputs, at several shapes, before it is replaced.

The replacement runs in its standard form, so the check needs no native library. Samples are sound here
because the matchers let nothing into a region that singles out a few values or lengths, but for sizes of 0
and 1 and values that are not finite, and those are tried.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fuser.layers.kind import Draft, Sampling
from fuser.passes.layers.excerpts import ORDINARY, Case, Excerpt, compare
from matchers.graph.ops import op_of
from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region
from matchers.graph.scopes import read_by
from matchers.layers.analysis import Analysis, Dims
from matchers.layers.open_sizes import Assignment, OpenSizes, number, numbers
from matchers.lazy.expr import Array
from matchers.shapes import sizes

# The sizes that the open axes get in turn, and the values' amplitude: caps need it large, epsilons small.
_TRIALS = (((2, 5, 3, 7, 4, 6), 1.0), ((3, 1, 9, 2, 1, 5), 4.0), ((1, 8, 4, 16, 8, 2), 0.02))
_SMALL, _LARGEST = 1 << 21, 1 << 26
"""Elements of a region's largest tensor. Past the first, it is run once, with all open sizes at 1."""
_LARGEST_CONSTANT = 1 << 16
# Every onnxruntime that can be installed beside this package has the standard operators of this opset.
_NEWEST_OPSET = 23
_POISONED = Case("other-function", "where an input is Inf or NaN")


class _Trial(NamedTuple):
    shapes: Mapping[ir.Value, list[int]]
    items: Mapping[ir.Value, list[int]]
    """Of the inputs that hold sizes."""
    seed: int = 0
    amplitude: float = 1.0
    poisoned: ir.Value | None = None
    """The input that gets a few values that are not finite."""
    case: Case = ORDINARY


class RegionCheck:
    def __init__(self, analysis: Analysis, open_sizes: OpenSizes) -> None:
        self._analysis, self._open_sizes = analysis, open_sizes
        self._verdicts: dict[bytes, Refusal | None] = {}

    def require(self, draft: Draft, anchor: ir.Node) -> None:
        """Raises a Refusal unless the replacement runs wherever the region does, and agrees with it.

        The layers of a model are mostly alike, and are run once.
        """
        nodes = self._analysis.dag.ordered({*draft.region.nodes, *draft.context})
        region = Region(nodes, draft.region.outputs)
        original = _excerpt(self._analysis, nodes, region.outputs)
        replacement = _excerpt(self._analysis, [*nodes, *draft.patch.nodes], draft.results)
        fed = {**original.fed, **replacement.fed}
        how = {value: draft.sampling.get(value, Sampling()) for value in fed}
        trials = self._trials(region, how, anchor)
        digest = hashlib.sha256(original.serialized() + replacement.serialized())
        for trial in trials:
            described = [*trial.shapes.values(), *trial.items.values(), [x is trial.poisoned for x in fed]]
            digest.update(repr(described).encode())
        for array in self._feed(trials[0], how).values():
            digest.update(array.tobytes())
        if (key := digest.digest()) not in self._verdicts:
            feeds = ((trial.case, self._feed(trial, how)) for trial in trials)
            self._verdicts[key] = compare(original, replacement, feeds)
        if (verdict := self._verdicts[key]) is not None:
            raise Refusal(verdict.code, anchor, verdict.message)

    def _trials(self, region: Region, how: Mapping[ir.Value, Sampling], anchor: ir.Node) -> list[_Trial]:
        analysis = self._analysis
        shapes = {value: how[value].dims or analysis.known_dims(value, anchor) for value in how}
        items = {
            value: found for value in shapes if (found := analysis.ordinary.fact(value).items) is not None
        }
        if any(item is None for found in items.values() for item in found):
            raise Refusal(
                "unknown-shape", anchor, "a shape inside it is computed in a way that cannot be followed"
            )
        every_size = [size for dims in (*shapes.values(), *items.values()) for size in dims]
        symbols = sorted({x for size in every_size for x in sizes.symbols_of(size)}, key=str)
        ordinary = []
        for seed, (chosen, amplitude) in enumerate(_TRIALS):
            given: Assignment = {symbol: chosen[place % len(chosen)] for place, symbol in enumerate(symbols)}
            given = self._open_sizes.ordinary(given, every_size)
            if once := _largest(analysis, region, given) > _SMALL:
                given = self._open_sizes.ordinary(dict.fromkeys(symbols, 1), every_size)
                if _largest(analysis, region, given) > _LARGEST:
                    raise Refusal("too-large", anchor, "its fixed sizes are too large to check it on")
            lengths = ({x: numbers(dims, given) for x, dims in each.items()} for each in (shapes, items))
            ordinary.append(_Trial(next(lengths), next(lengths), seed, amplitude))
            if once:
                break
        # Arithmetic passes Inf and NaN on, in a fused node too. Only a selection gets rid of them.
        selects = any(op_of(node) == "Where" for node in region.nodes)
        free = [x for x in how if analysis.is_activation(x) and not how[x].finite and how[x].adjust is None]
        poisoned = [ordinary[0]._replace(poisoned=value, case=_POISONED) for value in free if selects]
        return [*ordinary, *poisoned, *self._unusual(region, shapes, items)]

    def _unusual(
        self, region: Region, shapes: Mapping[ir.Value, Dims], items: Mapping[ir.Value, Sequence[Any]]
    ) -> Iterator[_Trial]:
        fact, seen = self._analysis.exact.fact, set()
        # onnxruntime's Einsum and Scan may divide by an empty size, which ends the process.
        least = int(any(op_of(node) in ("Einsum", "Scan") for node in region.nodes))

        def filled(exact: Sequence[Any] | None, ordinary: Sequence[Any], given: Assignment) -> list[Any]:
            """An item that is not followed exactly cannot be told from other sizes, unless it is fixed."""
            pairs = zip(
                exact if exact and len(exact) == len(ordinary) else repeat(None), ordinary, strict=False
            )
            return [x if size is None and isinstance(x, int) else number(size, given) for size, x in pairs]

        for given in self._open_sizes.of([*region.inputs, *region.values])[1:]:
            lengths = {x: filled(fact(x).dims, dims, given) for x, dims in shapes.items()}
            held = {x: filled(fact(x).items, own, given) for x, own in items.items()}
            flat = tuple(size for each in (lengths, held) for own in each.values() for size in own)
            inside = [prod(number(x, given) or 0 for x in fact(value).dims or ()) for value in region.values]
            if None in flat or flat in seen or max(inside) > _SMALL:
                continue
            seen.add(flat)
            if all(size >= least for dims in lengths.values() for size in dims) and min(inside) >= least:
                shown = ", ".join(str(dims) for x, dims in lengths.items() if x not in items)
                yield _Trial(lengths, held, case=Case("unknown-shape", f"on inputs of the shapes {shown}"))

    def _feed(self, trial: _Trial, how: Mapping[ir.Value, Sampling]) -> dict[ir.Value, Array]:
        random, feed = np.random.default_rng(trial.seed), {}
        for value, shape in trial.shapes.items():
            dtype = (self._analysis.dtype(value) or ir.DataType.FLOAT).numpy()
            if value in trial.items:
                feed[value] = np.array(trial.items[value], dtype).reshape(shape)
            else:
                feed[value] = _noise(random, shape, dtype, how[value], trial)
            if value is trial.poisoned and feed[value].size:
                feed[value].flat[random.integers(feed[value].size, size=3)] = np.inf, -np.inf, np.nan
        return feed


def _largest(analysis: Analysis, region: Region, given: Assignment) -> int:
    return max(prod(numbers(analysis.dims(value) or (), given)) for value in region.values)


def _noise(
    random: np.random.Generator, shape: list[int], dtype: np.dtype[Any], how: Sampling, trial: _Trial
) -> Array:
    if dtype.kind in "biu":
        keep = np.asarray(random.random(shape) < 0.6)
        if trial.seed != 1 and keep.ndim and keep.size > keep.shape[-1]:
            keep.reshape(-1, keep.shape[-1])[:2] = [[False], [True]]  # Whichever hides, one row sees no key.
        return keep.astype(dtype)
    amplitude = 1 if how.hides else trial.amplitude
    array = np.asarray(random.standard_normal(shape, np.float32) * amplitude).astype(dtype)
    if how.hides and trial.seed != 1 and array.size:
        hidden = random.random(shape) < 0.4
        if hidden.ndim and hidden.size > hidden.shape[-1]:
            hidden.reshape(-1, hidden.shape[-1])[0] = True  # One row sees no key.
        array[hidden] = np.finfo(dtype).min if trial.seed == 0 and dtype.itemsize > 2 else -np.inf
    return array if how.adjust is None else how.adjust(array)


def _excerpt(analysis: Analysis, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> Excerpt:
    """Its names say nothing of where the nodes were, so equal layers give equal bytes.

    It is fed each value that the nodes read and that is no small constant.
    """
    fed: dict[ir.Value, ir.Value] = {}
    copies: dict[ir.Value, ir.Value] = {}
    made = []
    for node in _needed(nodes, outputs):
        for value in (value for value in read_by(node) if value not in copies):
            name = f"v{len(copies)}"
            copy = copies[value] = ir.Value(name=name)
            # A replacement's constants were stored after the analysis was made.
            new = None if value in analysis.exact.facts else value.const_value
            array = analysis.constant(value, _LARGEST_CONSTANT) if new is None else new.numpy()
            if array is not None:
                copy.const_value = ir.Tensor(np.array(array), name=name)
            else:
                copy.type = ir.TensorType(analysis.dtype(value) or ir.DataType.FLOAT)
                copy.shape = _declared(analysis.known_dims(value, node))
                fed[value] = copy
        for value in node.outputs:
            copies[value] = ir.Value(name=f"v{len(copies)}")
        inputs = [value and copies[value] for value in node.inputs]
        results = [copies[y] for y in node.outputs]
        attributes = [_with_copies(each, copies) for each in node.attributes.values()]
        made.append(ir.Node(node.domain, node.op_type, inputs, attributes, outputs=results))
    excerpt = Excerpt(made, fed, [copies[y] for y in outputs], min(analysis.dag.opset, _NEWEST_OPSET))
    # onnxruntime would refuse each trial of a size that only ordinary use fixes.
    excerpt.loosened = {
        copy: _declared(dims) for x, copy in fed.items() if (dims := analysis.exact.fact(x).dims)
    }
    return excerpt


def _with_copies(attribute: ir.Attr, copies: Mapping[ir.Value, ir.Value]) -> ir.Attr:
    """A body is copied too, under names that no other value of the excerpt has."""
    if attribute.type != ir.AttributeType.GRAPH:
        return attribute
    body = attribute.as_graph().clone(allow_outer_scope_values=True)
    own = [*body.inputs, *body.initializers.values(), *(value for node in body for value in node.outputs)]
    for place, value in enumerate(own):
        value.name = f"v{len(copies)}.{place}"
    for node in body:
        node.name = None
        for index, read in enumerate(node.inputs):
            node.replace_input_with(index, read and copies.get(read, read))
    return ir.AttrGraph(attribute.name, body)


def _declared(dims: Sequence[sizes.Dim]) -> ir.Shape:
    return ir.Shape([size if isinstance(size, int) else None for size in dims])


def _needed(nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> list[ir.Node]:
    """onnxruntime would run the others too."""
    read, found = set(outputs), []
    for node in reversed(nodes):
        if not read.isdisjoint(node.outputs):
            read.update(read_by(node))
            found.append(node)
    return found[::-1]
