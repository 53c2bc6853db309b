"""Any sequence of masks as the two that TiledAttention takes: one that is added, and one that selects."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

import onnx_ir as ir

from fuser.graph.arranging import SizeWriter, arrange
from fuser.layers.attention.inputs import Broadcasts
from fuser.layers.kind import Sampling
from matchers.layers import named_axes as axes
from matchers.layers.analysis import Analysis
from matchers.layers.attention.core import VANISHING, Bias, Masking, Select, Underflow
from matchers.layers.attention.scores import ABSORBING
from matchers.layers.attention.sides import Side
from matchers.layers.named_axes import View

FLOAT = ir.DataType.FLOAT


class MaskWriter:
    """The result is `keep ? scores + bias : fill`, or with `keep_first` `(keep ? scores : fill) + bias`."""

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
        selects = [x.side.placed.value for x in maskings if isinstance(x, Select)]
        self._hides = all(self._analysis.dtype(value) == ir.DataType.BOOL for value in selects)
        for masking in maskings:
            if isinstance(masking, Select):
                self._select(masking)
                continue
            if isinstance(masking, Underflow):
                self._underflow()
                continue
            if strict and kinds == [Select, Bias] and self.fill <= ABSORBING:
                self.keep_first = True
            else:
                self._selection_into_bias()
            if isinstance(masking, Bias):
                self._add(masking)
            elif self.bias is not None:
                self.bias = self._patch.op("Max", self.bias, self._patch.scalar(masking.least))
        if self._dropped is not None:
            self._selection_into_bias()
            self.keep, self.fill, self.keep_first = self._dropped, 0.0, True

    @property
    def widened(self) -> bool:
        return self.bias is not None and self._dtype != FLOAT and not self._kept_type

    def _add(self, masking: Bias) -> None:
        patch, dtype = self._patch, self._analysis.dtype(masking.side.placed.value)
        term = self._placed(
            masking.side, Sampling(hides=self._hides and masking.hides and masking.factor > 0)
        )
        self._kept_type = self._alone and masking.factor == 1 and dtype == self._dtype
        if not self._kept_type:
            term = patch.retype(term, dtype, FLOAT)
        term = term if masking.factor == 1 else patch.op("Mul", term, patch.scalar(masking.factor))
        self.bias = term if self.bias is None else patch.op("Add", self.bias, term)

    def _select(self, masking: Select) -> None:
        patch, keep = (
            self._patch,
            self._placed(masking.side, Sampling(adjust=lambda x: (x > 0).astype(x.dtype))),
        )
        keep = patch.retype(keep, self._analysis.dtype(masking.side.placed.value), ir.DataType.BOOL)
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

    def _placed(self, side: Side, sampling: Sampling) -> ir.Value:
        """[batch, heads, tokens, keys], with 1 for each axis that it does not depend on."""
        value, view = side.placed
        wanted, dims = self._scores, tuple(map(axes.length, view))
        self.context += side.nodes
        fitted = self._broadcasts.fitted(side.placed)
        if self._crops and side.uncut is not None and (cut := fitted.producer()) is value.producer() and cut:
            self.context.append(cut)
            dims = (*dims[:-1], dims[-1] + 2)
            value, wide = side.uncut, axes.new_axis((self._analysis.dims(side.uncut) or (1,))[-1])
            fitted, view, wanted, self.cropped = value, [*view[:-1], wide], [*wanted[:-1], wide], True
        self.sampling[value] = replace(sampling, dims=dims)
        if side.loose:
            fitted = self._patch.op(
                "Expand", fitted, self._patch.ints([x if isinstance(x, int) else 1 for x in dims])
            )
        return arrange(self._sizes, fitted, view, wanted, broadcasts=True)
