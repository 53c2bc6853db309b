"""Writes a matched recurrence as our node, and reads a node of ours so that it can grow."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import sqrt
from typing import Any

import numpy as np
import onnx_ir as ir

from fuser.graph.arranging import SizeWriter, arrange
from fuser.layers.activation import operator as activation
from fuser.layers.kind import Draft, Drafting, Sampling
from fuser.layers.norm import operator as norm
from fuser.layers.recurrence import operator as recurrence
from fuser.layers.recurrence.signature import STARTS, In, Settings
from fuser.operators.layer import FLOAT
from matchers.graph.ops import operand, operands
from matchers.graph.regions import Region
from matchers.layers.activation.curves import Curve
from matchers.layers.analysis import Analysis
from matchers.layers.named_axes import Axis, NamedTensor, new_axis
from matchers.layers.norm.match import Norm
from matchers.layers.recurrence.match import Recurrence, grow, match_step
from matchers.layers.recurrence.parts import Parts
from matchers.layers.recurrence.paths import Fused, Paths
from matchers.lazy.expr import Array


def draft_recurrence(drafting: Drafting, anchor: ir.Node) -> Draft | None:
    """None if there is no recurrence, or if a node of ours has nothing more to take in."""
    analysis, is_fused = drafting.analysis, recurrence.OPERATOR.describes(anchor)
    paths = Paths(analysis, Fused(partial(_norm, analysis), _curve), drafting.claimed, anchor)
    if (found := grow(_parts(paths)) if is_fused else match_step(paths)) is None:
        return None
    numbers: Mapping[str, Any] = found.settings
    settings, taken = Settings(**numbers), {In[name.upper()] for name in (*found.operands, *found.rows)}
    had = {In(index): value for index, value in enumerate(anchor.inputs) if value and is_fused}
    if is_fused and settings == Settings.of(anchor) and taken <= had.keys():
        return None
    return _written(drafting, found, settings, {x: y for x, y in had.items() if x.name.lower() in found.held})


def _written(drafting: Drafting, found: Recurrence, settings: Settings, held: Mapping[In, ir.Value]) -> Draft:
    analysis, region, patch = drafting.analysis, found.region, drafting.patch(found.region)
    given = {In[name.upper()]: each for name, each in found.operands.items()}
    read = {**held, **{index: each.tensor.value for index, each in given.items()}}
    writer = SizeWriter(patch, [(value, analysis.dims(value) or ()) for value in read.values()])
    inputs = {**held, **{index: arrange(writer, *each.tensor, each.wanted) for index, each in given.items()}}
    inputs |= {index: patch.op("Neg", inputs[index]) for index, each in given.items() if each.is_negated}
    # Where the export mixes types, nothing is rounded that was not.
    types = {index: analysis.dtype(value) or FLOAT for index, value in read.items()}
    by_token = STARTS.keys() & read.keys()
    dtype = types[In.QUERY] if len({types[index] for index in by_token}) == 1 else FLOAT
    inputs |= {index: patch.retype(inputs[index], types[index], dtype) for index in sorted(by_token)}
    inputs |= {In[name.upper()]: patch.constant(name, row) for name, row in found.rows.items()}
    # Only a single step broadcasts its past. A Scan gives its state back in the shape that it got.
    meeting = [read[index] for index in given if index in STARTS or not found.views[0][1]]
    if not drafting.open_sizes.in_proportion(meeting, region.outputs[0], region):
        settings = replace(settings, broadcast=1)
    node = recurrence.emit(patch, inputs, settings)

    results: list[ir.Value] = []
    for place, (old, view) in enumerate(found.outputs):
        output = min(place, 1)
        value = arrange(writer, node.outputs[output], found.views[output], view)
        value = patch.retype(
            value, types.get(In.PAST, dtype) if output else dtype, analysis.dtype(old) or FLOAT
        )
        results.append(patch.op("Identity", value) if value in results else value)

    sampling = {value: Sampling(finite=True) for value in region.inputs}
    taming = _taming(settings, In.DECAY_SCALE in inputs)
    sampling |= {given[index].source: Sampling(adjust=taming[index]) for index in taming if index in given}
    sampling |= {value: Sampling(adjust=partial(_stored, array)) for value, array in found.constants.items()}
    sources = [*held.values(), *(each.source for each in given.values())]
    return Draft(region, patch, node, results, sources, _description(settings, inputs), True, sampling)


def _stored(array: Array, noise: Array) -> Array:
    """The check feeds a large constant as it does an input, but the rows were made from this one."""
    return array


def _parts(paths: Paths) -> Parts:
    """Those of a node of ours. An input of which it reads only some columns stays as it is."""
    node, analysis, settings = paths.anchor, paths.analysis, Settings.of(paths.anchor)
    batch, tokens, _ = map(new_axis, analysis.known_dims(node.outputs[0], node))
    key_heads, keys, values = map(new_axis, (settings.key_heads, settings.key_size, settings.value_size))
    heads = (*key_heads, *new_axis(settings.heads // settings.key_heads))
    features: dict[In, Axis] = {
        **dict.fromkeys((In.QUERY, In.KEY), (*key_heads, *keys)),
        In.VALUE: (*heads, *values),
        In.DECAY: (*heads, *(keys if settings.channel_decay else ())),
        In.BETA: heads,
    }
    result = NamedTensor(node.outputs[0], (batch, tokens, features[In.VALUE]))
    parts = Parts(
        replace(paths, tokens=tokens), batch, keys, result, heads, values, settings=settings.attributes()
    )
    ordinary = analysis.known_dims(result.value, node)[:2]
    whole = [
        x for x in features if (y := operand(node, x)) and analysis.dims(y) == (*ordinary, settings.width(x))
    ]
    for index in whole:
        if index not in (In.QUERY, In.KEY) or {In.QUERY, In.KEY} <= set(whole):
            parts.tensors[index.name.lower()] = NamedTensor(
                node.inputs[index] or result.value, parts.view(features[index])
            )
    parts.held = frozenset(x.name.lower() for x in In if operand(node, x)) - parts.tensors.keys()
    state = (batch, heads, *((values, keys) if settings.values_first else (keys, values)))
    parts.presents = [NamedTensor(value, state) for value in node.outputs[1:]]
    return parts


def _norm(analysis: Analysis, node: ir.Node) -> Norm | None:
    if (
        not norm.OPERATOR.describes(node)
        or len(node.inputs) > 2
        or not (dims := analysis.dims(x := operands(node)[0]))
    ):
        return None
    gain = analysis.constant(operand(node, 1), dims[-1]) if isinstance(dims[-1], int) else None
    if gain is None and operand(node, 1) is not None:
        return None
    return Norm(Region([node], node.outputs[:1]), x, norm.read(node), gain, None)


def _curve(node: ir.Node) -> Curve | None:
    return (
        activation.read(node)
        if activation.OPERATOR.describes(node) and "halves" not in node.attributes
        else None
    )


def _taming(settings: Settings, is_scaled: bool) -> dict[In, Callable[[Array], Array]]:
    """On plain noise a state grows with each token, and so would the rounding that the check has to allow."""
    found: dict[In, Callable[[Array], Array]] = {}
    if not settings.softplus:
        found[In.DECAY] = lambda x: np.abs(x) if is_scaled else -np.abs(x)
    if settings.delta and not settings.unit_key:
        found[In.KEY] = lambda x: np.tanh(x) / x.dtype.type(sqrt(settings.key_size))
    if settings.delta and not settings.beta_sigmoid:
        found[In.BETA] = lambda x: np.abs(np.tanh(x))
    return found


def _description(settings: Settings, inputs: Mapping[In, ir.Value]) -> str:
    decays = In.DECAY in inputs or In.DECAY_SCALE in inputs
    rule = "gated " * decays + ("delta rule" if settings.delta else "linear attention")
    if settings.stepped and not settings.delta:
        rule = "Mamba-2" if settings.value_size > 1 else "Mamba"
    ending = "gated " * (In.GATE in inputs) + "norm" if settings.norm_size else "gate" * (In.GATE in inputs)
    return ", ".join(filter(None, (rule, f"{settings.heads} heads", ending)))
