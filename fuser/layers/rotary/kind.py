"""Rotary embeddings as a kind of layer."""

from collections.abc import Iterator
from functools import partial
from math import prod

import onnx_ir as ir

from fuser.graph.arranging import take_last
from fuser.graph.editing import Patch
from fuser.layers.kind import (
    Draft,
    Drafting,
    LayerKind,
    LayerSample,
    ProbeCases,
    Sampling,
    is_odd_size,
    present,
)
from fuser.layers.rotary import operator as rotary
from matchers.layers.analysis import Analysis, Dims
from matchers.layers.rotary.match import Pairs, Table, is_anchor, match_rotary
from matchers.lazy.expr import Array
from matchers.shapes.inference import Shapes
from matchers.shapes.sizes import Dim

_DESCRIPTIONS = {
    Pairs.HALVES: "rotate-half",
    Pairs.NEIGHBOURS: "interleaved pairs",
    Pairs.INTO_HALVES: "interleaved pairs, written as halves",
    Pairs.QUARTERS: "rotate-half in two sections",
}


def sample_head(sample: LayerSample) -> tuple[int, rotary.Pairing]:
    size = 10 if sample.has("odd_size") else 16
    return size, rotary.Pairing(4 if sample.has("partial") else size, sample.has("interleaved"))


def _samples(sample: LayerSample) -> Iterator[ir.Node]:
    size, pairing = sample_head(sample)
    cos, sin = (sample.noise(name, "batch", 1, "tokens", pairing.width // 2) for name in ("cos", "sin"))
    yield rotary.emit(sample.patch, sample.noise("x", "batch", 3, "tokens", size), cos, sin, pairing)


class RotaryKind(LayerKind):
    name, noun = "rotary", "rotary embedding"
    stage = "parts"
    operator = rotary.OPERATOR
    stock = rotary.STOCK
    needs = frozenset({"Slice", "Split", "Gather", "MatMul"})
    signs = frozenset({"Cos"})
    probe = ProbeCases(_samples, ("interleaved", "partial", "odd_size"))

    def is_anchor(self, analysis: Analysis, node: ir.Node) -> bool:
        return is_anchor(node) and analysis.is_activation(node.outputs[0])

    def draft(self, drafting: Drafting, anchor: ir.Node) -> Draft | None:
        analysis = drafting.analysis
        has_kernel = drafting.job.backend.layers.has_kernel(self.operator)
        if (found := match_rotary(analysis, anchor, prefers_usual=not has_kernel)) is None:
            return None
        patch, lead, y = drafting.patch(found.region), found.lead, found.region.outputs[0]
        before, after = (analysis.known_dims(value, anchor) for value in (found.x, y))
        features = (prod(before[lead:]),)
        tables = [_written(analysis, patch, table) for table in (found.cos, found.sin)]
        if (dims := tables[0][1]) != tables[1][1]:
            return None
        x = _with_tail(patch, found.x, before, lead, features)
        broadcast = drafting.open_sizes.may_differ(found.x, y, lead, found.region)
        pairing = rotary.Pairing(found.width, found.pairs)
        node = rotary.emit(patch, x, tables[0][0], tables[1][0], pairing, broadcast=broadcast)
        shape = (*before[:lead], *features)
        fits_stock = (
            pairing.is_stock and dims[-1] * 2 == found.width and rotary.head_axis(shape, dims) is not None
        )
        result = _with_tail(patch, node.outputs[0], shape, lead, after[lead:])
        doubled = Sampling(adjust=partial(_doubled, pairs=found.pairs))
        sampling = {table.parts[0][0]: doubled for table in (found.cos, found.sin) if table.repeats}
        description = _DESCRIPTIONS[found.pairs] + " on a part of each head" * (found.width < features[0])
        is_faster = any(fits_stock or x is self.operator for x in self.offered(drafting, found.region, node))
        return Draft(found.region, patch, node, [result], [found.x], description, is_faster, sampling)

    def traits(self, node: ir.Node, shapes: Shapes, tokens: Dim = None) -> frozenset[str]:
        dims = shapes.fact(node.inputs[0]).dims
        return rotary_traits(rotary.read(node), dims[-1] if dims else None)


def rotary_traits(pairing: rotary.Pairing, size: Dim) -> frozenset[str]:
    return present(
        interleaved=pairing.interleaved,
        partial=size is not None and size != pairing.width,
        odd_size=size is not None and is_odd_size(size),
    )


def _with_tail(patch: Patch, value: ir.Value, dims: Dims, lead: int, tail: Dims) -> ir.Value:
    return value if dims[lead:] == tail else patch.reshape(value, [*[0] * lead, *tail])


def _written(analysis: Analysis, patch: Patch, table: Table) -> tuple[ir.Value, Dims]:
    """With one axis of entries, in the order of the features."""
    first, tail = table.parts[0]
    dims = analysis.dims(first) or ()
    lead = len(dims) - tail
    width = prod(dims[lead:])
    parts = [_with_tail(patch, part, dims, lead, (width,)) for part, _ in table.parts]
    value = parts[0] if len(parts) == 1 else patch.op("Concat", *parts, axis=lead)
    value = take_last(patch, value, width * len(parts), table.entries)
    if (table.signs != 1).any():
        dtype = analysis.dtype(first) or ir.DataType.FLOAT
        value = patch.op("Mul", value, patch.constant("signs", table.signs.astype(dtype.numpy())))
    return value, (*dims[:lead], len(table.entries))


def _doubled(table: Array, *, pairs: Pairs) -> Array:
    first, second = pairs.members(table.shape[-1])[1]
    table[..., second] = table[..., first]
    return table
