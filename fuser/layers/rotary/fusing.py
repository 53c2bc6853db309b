"""The `rotary` pass."""

from functools import partial
from math import prod

import numpy as np
import onnx_ir as ir

from fuser.graph.editing import Patch
from fuser.graph.last_axis import take_last
from fuser.layers.rotary import operator as rotary
from fuser.layers.rotary.stock import head_axis
from fuser.passes.layers.base import Draft, LayerPass
from fuser.passes.layers.checking import Sampling
from matchers.layers.analysis import Analysis, Dims
from matchers.layers.rotary.match import is_anchor, match_rotary
from matchers.layers.rotary.tables import Table
from matchers.lazy.expr import Array


class FuseRotaries(LayerPass):
    name = "rotary"
    hints = frozenset({"Slice", "Split", "Gather", "MatMul"})

    def is_anchor(self, analysis: Analysis, node: ir.Node) -> bool:
        return is_anchor(node) and analysis.is_activation(node.outputs[0])

    def draft(self, analysis: Analysis, anchor: ir.Node) -> Draft | None:
        if (found := match_rotary(analysis, anchor)) is None:
            return None
        patch, lead, y = self.patch(analysis, found.region), found.lead, found.region.outputs[0]
        before, after = (analysis.known_dims(value, anchor) for value in (found.x, y))
        features = (prod(before[lead:]),)
        tables = [_written(analysis, patch, table) for table in (found.cos, found.sin)]
        if (dims := tables[0][1]) != tables[1][1]:
            return None
        x = _with_tail(patch, found.x, before, lead, features)
        broadcast = self._checker.open_sizes.may_differ(found.x, y, lead, found.region)
        turn = rotary.Turn(found.width, found.interleaved)
        node = rotary.emit(patch, x, tables[0][0], tables[1][0], turn, broadcast=broadcast)
        self._fits_stock = (
            dims[-1] * 2 == found.width and head_axis((*before[:lead], *features), dims) is not None
        )
        result = _with_tail(patch, node.outputs[0], (*before[:lead], *features), lead, after[lead:])
        doubled = Sampling(adjust=partial(_doubled, interleaved=found.interleaved))
        sampling = {table.parts[0][0]: doubled for table in (found.cos, found.sin) if table.repeats}
        pairs = "interleaved pairs" if found.interleaved else "rotate-half"
        description = pairs + " on a part of each head" * (found.width < features[0])
        return Draft(found.region, node, [result], [found.x], description, sampling)

    def require_gain(self, analysis: Analysis, anchor: ir.Node, draft: Draft) -> None:
        if not self.job.profile.tiled and not self._fits_stock:
            raise self.no_faster_form(anchor)
        super().require_gain(analysis, anchor, draft)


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


def _doubled(table: Array, *, interleaved: bool) -> Array:
    half = table[..., : table.shape[-1] // 2]
    return np.repeat(half, 2, -1) if interleaved else np.concatenate([half, half], -1)
