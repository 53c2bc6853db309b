"""Writes a matched attention as TiledAttention, with the few nodes that bring its inputs into place."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fuser.graph.arranging import SizeWriter, arrange
from fuser.layers.attention import operator as attention
from fuser.layers.attention.inputs import Broadcasts
from fuser.layers.attention.masks import MaskWriter
from fuser.layers.attention.signature import In, Settings
from fuser.layers.kind import Draft, Drafting, Sampling
from fuser.layers.rotary import operator as rotary
from matchers.graph.refusals import Refusal
from matchers.layers import named_axes as axes
from matchers.layers.attention.match import Attention
from matchers.layers.attention.sides import Side
from matchers.layers.named_axes import View

# Noise near 0 would make a poor divisor.
_NEAR_ONE = Sampling(adjust=lambda noise: 1 + np.tanh(noise) / 2)
_SMALL = Sampling(adjust=lambda noise: np.tanh(noise) / 8)


def draft_attention(drafting: Drafting, found: Attention, *, strict: bool) -> Draft:
    """With `strict`, what a Where hides stays hidden even if it is not finite.

    The draft counts as faster unless no stock operator could take its mask.
    """
    analysis, patch, is_kept = (
        drafting.analysis,
        drafting.patch(found.region),
        attention.is_kept(drafting.job),
    )
    broadcasts = Broadcasts(analysis, patch, found, drafting.open_sizes, native=is_kept)
    core, roles, cache, rotation, dtype = found.core, found.roles, found.cache, found.rotation, found.dtype
    assert dtype is not None
    operands = found.query, found.key, found.value
    pasts = cache.pasts if cache else ()
    sources = [*(placed.value for placed, _ in operands), *pasts]
    fitted = [*(broadcasts.fitted(placed) for placed, _ in operands), *pasts]
    sizes = SizeWriter(
        patch, [(new, analysis.dims(old) or ()) for new, old in zip(fitted, sources, strict=True)]
    )

    def spread(side: Side, wanted: View) -> ir.Value:
        return arrange(sizes, broadcasts.fitted(side.placed), side.placed.view, wanted, broadcasts=True)

    inputs: dict[In, ir.Value | None] = {
        index: patch.retype(arrange(sizes, value, placed.view, layout), analysis.dtype(placed.value), dtype)
        for index, value, (placed, layout) in zip(In, fitted, operands, strict=False)
    }
    for factor in core.factors:
        side = factor.side
        if side.loose:
            raise Refusal("unknown-shape", core.nodes[0], "the shape of its scale cannot be told")
        scale = patch.retype(spread(side, found.query.layout), analysis.dtype(side.placed.value), dtype)
        inputs[In.QUERY] = patch.op(factor.op, inputs[In.QUERY], scale)
    masks = MaskWriter(
        analysis, sizes, broadcasts, (roles.batch, roles.heads, roles.tokens, core.keys), dtype
    )
    # The test of causality for a shared cache on a stock target needs masks as long as the keys.
    masks.write(core.maskings, crops=is_kept or not drafting.job.shared_cache, strict=strict)
    inputs |= {In.BIAS: masks.bias, In.KEEP: masks.keep}
    if cache is not None:
        inputs |= {In.PAST_KEY: cache.pasts[0], In.PAST_VALUE: cache.pasts[1]}
    turn = rotary.Turn(0, False) if rotation is None else rotary.read(rotation.node)
    for index, table in zip((In.COS, In.SIN), rotation.tables if rotation else (), strict=False):
        assert rotation is not None
        inputs[index] = spread(table, (roles.batch, roles.tokens, rotation.entries))
    if core.sinks is not None:
        placed = core.sinks.placed
        if core.sinks.loose or not set(placed.atoms) <= set(axes.flat(roles.heads)):
            raise Refusal("other-operator", core.nodes[0], "its extra logit is not one number for each head")
        inputs[In.SINKS] = patch.retype(
            arrange(sizes, *placed, [roles.heads]), analysis.dtype(placed.value), ir.DataType.FLOAT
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
        broadcast=int(broadcasts.in_node),
        strict_keep=int(strict and masks.keep is not None),
    )
    node = attention.emit(patch, inputs, settings)
    result = node.outputs[0]
    if core.gain != 1:
        result = patch.op("Mul", result, patch.scalar(core.gain, dtype))
    for select in found.result.selects:
        condition = spread(select.side, roles.result())
        choices = [result, patch.scalar(select.fill, dtype)]
        result = patch.op("Where", condition, *choices[:: 1 if select.keeps else -1])
    result = arrange(sizes, result, roles.result(), found.result.placed.view)
    sides = [*(rotation.tables if rotation else ()), *([core.sinks] if core.sinks else [])]
    sides += [select.side for select in found.result.selects]
    sides += [factor.side for factor in core.factors]
    sampling = masks.sampling | {factor.side.placed.value: _NEAR_ONE for factor in core.factors}
    if not strict:
        sampling |= dict.fromkeys(sources, Sampling(finite=True))
    if core.overflows:
        sampling |= dict.fromkeys(sources, _SMALL)
    context = [*masks.context, *(each for side in sides for each in side.nodes)]
    description = _description(settings, inputs)
    # A stock operator would round such a bias to float16. In a row that sees no key, that decides the result.
    is_faster = is_kept or not masks.widened
    results = [result, *node.outputs[1:]]
    return Draft(found.region, patch, node, results, sources, description, is_faster, sampling, context)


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
