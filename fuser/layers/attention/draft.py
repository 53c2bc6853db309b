"""Writes a matched attention as TiledAttention, with the few nodes that bring its inputs into place."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

import numpy as np
import onnx_ir as ir

from fuser.graph.arranging import SizeWriter, arrange
from fuser.layers.attention import operator as attention
from fuser.layers.attention.inputs import Broadcasts
from fuser.layers.attention.signature import In, Settings
from fuser.layers.kind import Draft, Drafting, Sampling
from fuser.layers.rotary import operator as rotary
from fuser.operators.layer import FLOAT
from matchers.graph.refusals import Refusal
from matchers.layers.analysis import Analysis
from matchers.layers.attention.core import VANISHING, Bias, Masking, Select, SideInput, Underflow
from matchers.layers.attention.match import Attention
from matchers.layers.attention.scores import ABSORBING
from matchers.layers.named_axes import View, flat, length, new_axis

# Noise near 0 would make a poor divisor.
_NEAR_ONE = Sampling(adjust=lambda noise: 1 + np.tanh(noise) / 2)
_SMALL = Sampling(adjust=lambda noise: np.tanh(noise) / 8)


def draft_attention(drafting: Drafting, found: Attention, *, strict: bool) -> Draft:
    """With `strict`, what a Where hides stays hidden even if it is not finite.

    Its `is_faster` speaks of the mask alone. The caller adds what the target has.
    """
    analysis = drafting.analysis
    patch = drafting.patch(found.region)
    is_kept = attention.is_kept(drafting.job)
    broadcasts = Broadcasts(analysis, patch, found, drafting.open_sizes, is_kept=is_kept)
    core, axes, cache, rotation, dtype = found.core, found.axes, found.cache, found.rotation, found.dtype
    assert dtype is not None
    operands = found.query, found.key, found.value
    pasts = cache.pasts if cache else ()
    sources = [*(tensor.value for tensor, _ in operands), *pasts]
    fitted = [*(broadcasts.fitted(tensor) for tensor, _ in operands), *pasts]
    sizes = SizeWriter(
        patch, [(new, analysis.dims(old) or ()) for new, old in zip(fitted, sources, strict=True)]
    )

    def spread(side: SideInput, wanted: View) -> ir.Value:
        return arrange(sizes, broadcasts.fitted(side.tensor), side.tensor.view, wanted, broadcasts=True)

    inputs: dict[In, ir.Value | None] = {
        index: patch.retype(arrange(sizes, value, tensor.view, layout), analysis.dtype(tensor.value), dtype)
        for index, value, (tensor, layout) in zip(In, fitted, operands, strict=False)
    }
    for factor in core.factors:
        side = factor.side
        if side.loose:
            raise Refusal("unknown-shape", core.nodes[0], "the shape of its scale cannot be told")
        scale = patch.retype(spread(side, found.query.layout), analysis.dtype(side.tensor.value), dtype)
        inputs[In.QUERY] = patch.op(factor.op, inputs[In.QUERY], scale)
    masks = MaskWriter(analysis, sizes, broadcasts, (axes.batch, axes.heads, axes.tokens, core.keys), dtype)
    # The test of causality for a shared cache on a stock target needs masks as long as the keys.
    masks.write(core.maskings, crops=is_kept or not drafting.job.shared_cache, strict=strict)
    inputs |= {In.BIAS: masks.bias, In.KEEP: masks.keep}
    if cache is not None:
        inputs |= {In.PAST_KEY: cache.pasts[0], In.PAST_VALUE: cache.pasts[1]}
        if cache.places is not None:
            places = spread(cache.places, (axes.batch, cache.positions))
            inputs[In.PLACES] = patch.retype(
                places, analysis.dtype(cache.places.tensor.value), ir.DataType.INT64
            )
    pairing, tables = rotary.Pairing(0, False), rotation.tables if rotation else ()
    if rotation is not None:
        pairing, rows = rotary.read(rotation.node), (axes.batch, axes.tokens, rotation.entries)
        inputs[In.COS], inputs[In.SIN] = (spread(table, rows) for table in tables)
    if core.sinks is not None:
        tensor = core.sinks.tensor
        if core.sinks.loose or not set(tensor.atoms) <= set(flat(axes.heads)):
            raise Refusal("other-operator", core.nodes[0], "its extra logit is not one number for each head")
        inputs[In.SINKS] = patch.retype(
            arrange(sizes, *tensor, [axes.heads]), analysis.dtype(tensor.value), FLOAT
        )
    settings = Settings(
        heads=int(length(axes.heads)),
        kv_heads=int(length(axes.kv_heads)),
        scale=float(found.scale),
        softcap=float(core.softcap),
        fill=masks.fill,
        keep_first=int(masks.keep_first),
        guard=int(core.guard),
        crop=int(masks.cropped),
        tokens_first=int(cache is not None and cache.tokens_first),
        rotary_width=pairing.width,
        interleaved=int(pairing.interleaved),
        broadcast=int(broadcasts.in_node),
        strict_keep=int(strict and masks.keep is not None),
    )
    node = attention.emit(patch, inputs, settings)
    result = node.outputs[0]
    if core.gain != 1:
        result = patch.op("Mul", result, patch.scalar(core.gain, dtype))
    for select in found.result.selects:
        condition = spread(select.side, axes.result())
        choices = [result, patch.scalar(select.fill, dtype)]
        result = patch.op("Where", condition, *choices[:: 1 if select.keeps else -1])
    result = arrange(sizes, result, axes.result(), found.result.tensor.view)
    sides = [
        *tables,
        *filter(None, [core.sinks, cache and cache.places]),
        *(x.side for x in found.result.selects),
    ]
    sides += [factor.side for factor in core.factors]
    sampling = masks.sampling | {factor.side.tensor.value: _NEAR_ONE for factor in core.factors}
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
    heads += f" ({settings.kv_heads} for keys and values)" * (settings.group > 1)
    traits = {
        "cache": inputs.get(In.PAST_KEY),
        "mask": inputs[In.BIAS] or inputs[In.KEEP],
        "soft cap": settings.softcap,
        "sinks": inputs.get(In.SINKS),
    }
    return ", ".join([heads, *filter(traits.get, traits)])


class MaskWriter:
    """Any sequence of masks as the two that TiledAttention takes: one that is added, and one that selects.

    The result is `keep ? scores + bias : fill`, or with `keep_first` `(keep ? scores : fill) + bias`.
    """

    def __init__(
        self, analysis: Analysis, sizes: SizeWriter, broadcasts: Broadcasts, scores: View, dtype: ir.DataType
    ) -> None:
        self._analysis, self._sizes, self._patch = analysis, sizes, sizes.patch
        self._broadcasts, self._scores, self._dtype = broadcasts, scores, dtype
        self.bias: ir.Value | None = None
        self.keep: ir.Value | None = None
        self.fill = -inf
        self.keep_first = self.cropped = self._kept_type = False
        self.sampling: dict[ir.Value, Sampling] = {}
        self.context: list[ir.Node] = []
        self._dropped: ir.Value | None = None
        """Where it is false, an earlier selection has put its fill in the place of the score."""

    def write(self, maskings: Sequence[Masking], *, crops: bool, strict: bool) -> None:
        self._strict = strict
        kinds = [type(masking) for masking in maskings]
        # Masks of different lengths could not be combined.
        self._crops = crops and kinds in ([Bias], [Select], [Bias, Select])
        self._alone = kinds in ([Bias], [Bias, Select])
        # Where a product selects, an infinite bias before it would make the original's score NaN.
        selects = [x.side.tensor.value for x in maskings if isinstance(x, Select)]
        self._hides = all(self._analysis.dtype(value) == ir.DataType.BOOL for value in selects)
        for masking in maskings:
            if isinstance(masking, Select):
                self._select(masking)
            elif isinstance(masking, Underflow):
                self._underflow()
            elif isinstance(masking, Bias):
                self.keep_first = strict and kinds == [Select, Bias] and self.fill <= ABSORBING
                if not self.keep_first:
                    self._selection_into_bias()
                self._add(masking)
            else:
                self._selection_into_bias()
                self.bias = self.bias and self._patch.op("Max", self.bias, self._patch.scalar(masking.least))
        if self._dropped is not None:
            self._selection_into_bias()
            self.keep, self.fill, self.keep_first = self._dropped, 0.0, True

    @property
    def widened(self) -> bool:
        return self.bias is not None and self._dtype != FLOAT and not self._kept_type

    def _add(self, masking: Bias) -> None:
        patch, dtype = self._patch, self._analysis.dtype(masking.side.tensor.value)
        term = self._arranged(
            masking.side, Sampling(hides=self._hides and masking.hides and masking.factor > 0)
        )
        self._kept_type = self._alone and masking.factor == 1 and dtype == self._dtype
        if not self._kept_type:
            term = patch.retype(term, dtype, FLOAT)
        term = term if masking.factor == 1 else patch.op("Mul", term, patch.scalar(masking.factor))
        self.bias = term if self.bias is None else patch.op("Add", self.bias, term)

    def _select(self, masking: Select) -> None:
        patch = self._patch
        keep = self._arranged(masking.side, Sampling(adjust=lambda x: (x > 0).astype(x.dtype)))
        keep = patch.retype(keep, self._analysis.dtype(masking.side.tensor.value), ir.DataType.BOOL)
        keep = keep if masking.keeps else patch.op("Not", keep)
        if masking.fill != self.fill:
            self._selection_into_bias()
        self.keep, self.fill = self._both(self.keep, keep), masking.fill

    def _underflow(self) -> None:
        patch = self._patch
        self.fill = -inf if self.fill <= VANISHING else self.fill
        if self._dropped is not None:
            self._selection_into_bias()
        if self.bias is not None:
            shown = patch.op("Greater", self.bias, patch.scalar(VANISHING))
            self.bias = patch.op("Where", shown, self.bias, patch.scalar(-inf))

    def _selection_into_bias(self) -> None:
        if self.keep is None:
            return
        patch = self._patch
        self.bias = patch.op("Where", self.keep, self.bias or patch.scalar(0), patch.scalar(self.fill))
        if self._strict or self.fill > ABSORBING:
            self._dropped = self._both(self._dropped, self.keep)
        self.keep, self.fill = None, -inf

    def _both(self, earlier: ir.Value | None, keep: ir.Value) -> ir.Value:
        return keep if earlier is None else self._patch.op("And", earlier, keep)

    def _arranged(self, side: SideInput, sampling: Sampling) -> ir.Value:
        """[batch, heads, tokens, keys], with 1 for each axis that it does not depend on."""
        value, view = side.tensor
        wanted, dims = self._scores, tuple(map(length, view))
        self.context += side.nodes
        fitted = self._broadcasts.fitted(side.tensor)
        if self._crops and side.uncut is not None and (cut := fitted.producer()) is value.producer() and cut:
            self.context.append(cut)
            dims = (*dims[:-1], dims[-1] + 2)
            value, wide = side.uncut, new_axis((self._analysis.dims(side.uncut) or (1,))[-1])
            fitted, view, wanted, self.cropped = value, [*view[:-1], wide], [*wanted[:-1], wide], True
        self.sampling[value] = replace(sampling, dims=dims)
        if side.loose:
            fitted = self._patch.op(
                "Expand", fitted, self._patch.ints([x if isinstance(x, int) else 1 for x in dims])
            )
        return arrange(self._sizes, fitted, view, wanted, broadcasts=True)
