"""Writes a matched attention as TiledAttention, with the few nodes that bring its inputs into place."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fuser.graph.arranging import arrange
from fuser.graph.editing import Patch
from fuser.graph.sizes import SizeWriter
from fuser.operators.layers.own import attention, rotary
from fuser.operators.layers.own.attention_form import In, Settings
from fuser.passes.layers.attention_masks import MaskWriter
from fuser.passes.layers.base import Draft
from fuser.passes.layers.checking import Sampling
from matchers.layers import axes
from matchers.layers.attention.match import Attention
from matchers.layers.misses import Miss
from matchers.layers.scene import Scene

# Noise near 0 would make a poor divisor.
_NEAR_ONE = Sampling(adjust=lambda noise: 1 + np.tanh(noise) / 2)
_SMALL = Sampling(adjust=lambda noise: np.tanh(noise) / 8)


def draft_attention(scene: Scene, patch: Patch, found: Attention, *, crops: bool) -> Draft:
    """With `crops`, the node takes a mask as it was before it was cut to the length of the keys."""
    core, roles, cache, rotation, dtype = found.core, found.roles, found.cache, found.rotation, found.dtype
    assert dtype is not None
    operands = found.query, found.key, found.value
    sources = [*(placed.value for placed, _ in operands), *(cache.pasts if cache else ())]
    sizes = SizeWriter(patch, [(value, scene.dims(value) or ()) for value in sources])
    inputs: dict[In, ir.Value | None] = {
        index: patch.retype(arrange(sizes, *placed, layout), scene.dtype(placed.value), dtype)
        for index, (placed, layout) in zip(In, operands, strict=False)
    }
    for factor in core.factors:
        side = factor.side
        if side.loose:
            raise Miss("unknown-shape", core.nodes[0], "the shape of its scale cannot be told")
        spread = arrange(sizes, *side.placed, found.query.layout, broadcasts=True)
        spread = patch.retype(spread, scene.dtype(side.placed.value), dtype)
        inputs[In.QUERY] = patch.op(factor.op, inputs[In.QUERY], spread)
    masks = MaskWriter(scene, sizes, (roles.batch, roles.heads, roles.tokens, core.keys), dtype)
    masks.write(core.maskings, crops=crops)
    inputs |= {In.BIAS: masks.bias, In.KEEP: masks.keep}
    if cache is not None:
        inputs |= {In.PAST_KEY: cache.pasts[0], In.PAST_VALUE: cache.pasts[1]}
    turn = rotary.Turn(0, False) if rotation is None else rotary.read(rotation.node)
    for index, table in zip((In.COS, In.SIN), rotation.tables if rotation else (), strict=False):
        assert rotation is not None
        wanted = roles.batch, roles.tokens, rotation.entries
        inputs[index] = arrange(sizes, *table.placed, wanted, broadcasts=True)
    if core.sinks is not None:
        placed = core.sinks.placed
        if core.sinks.loose or not set(placed.atoms) <= set(axes.flat(roles.heads)):
            raise Miss("other-operator", core.nodes[0], "its extra logit is not one number for each head")
        inputs[In.SINKS] = patch.retype(
            arrange(sizes, *placed, [roles.heads]), scene.dtype(placed.value), ir.DataType.FLOAT
        )
    settings = Settings(
        heads=int(axes.length(roles.heads)),
        kv_heads=int(axes.length(roles.kv_heads)),
        scale=float(found.scale),
        softcap=float(core.softcap),
        fill=masks.fill,
        keep_first=int(masks.keep_first),
        guard=int(core.guard),
        crop=int(masks.cropped),
        tokens_first=int(cache is not None and cache.tokens_first),
        rotary_width=turn.width,
        interleaved=int(turn.interleaved),
    )
    node = attention.emit(patch, inputs, settings)
    result = node.outputs[0]
    if core.gain != 1:
        result = patch.op("Mul", result, patch.scalar(core.gain, dtype))
    for select in found.result.selects:
        condition = arrange(sizes, *select.side.placed, roles.result(), broadcasts=True)
        choices = [result, patch.scalar(select.fill, dtype)]
        result = patch.op("Where", condition, *choices[:: 1 if select.keeps else -1])
    result = arrange(sizes, result, roles.result(), found.result.placed.view)
    sides = [*(rotation.tables if rotation else ()), *([core.sinks] if core.sinks else [])]
    sides += [select.side for select in found.result.selects]
    sides += [factor.side for factor in core.factors]
    sampling = masks.sampling | {factor.side.placed.value: _NEAR_ONE for factor in core.factors}
    if core.overflows:
        sampling |= dict.fromkeys(sources, _SMALL)
    context = [*masks.context, *(each for side in sides for each in side.nodes)]
    description = _description(settings, inputs)
    return Draft(
        found.region,
        node,
        [result, *node.outputs[1:]],
        sources,
        description,
        sampling,
        context,
        masks.widened,
        axes.length(roles.tokens),
    )


def _description(settings: Settings, inputs: dict[In, ir.Value | None]) -> str:
    heads = f"{settings.heads} head{'s' * (settings.heads > 1)}"
    traits: Sequence[tuple[str, object]] = (
        (heads + f" ({settings.kv_heads} for keys and values)" * (settings.group > 1), True),
        ("cache", inputs.get(In.PAST_KEY)),
        ("mask", inputs[In.BIAS] or inputs[In.KEEP]),
        ("soft cap", settings.softcap),
        ("sinks", inputs.get(In.SINKS)),
    )
    return ", ".join(trait for trait, present in traits if present)
