"""How a result that is marked as having other inputs and outputs is fed, and compared with its original."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.formats import (
    LAST_LOGITS,
    LAST_SHOWN,
    MASKED_STATES,
    NARROW_OUTPUTS,
    REFUSES_PADDING,
    SHARED_CACHE,
    UNPADDED_DISTANCES,
)
from fuser.graph.padding import SkippedPadding
from fuser.kernels.byte_rows import retyped
from fuser.run.engine import Arrays
from fuser.run.inputs.feeds import Feed, Feeder, buffers_of, fixed_buffers, in_buffers, pairs
from fuser.run.measured import MeasuredModel
from fuser.run.verify.modes import Run
from fuser.run.verify.skipped import without_padding
from matchers.interface.description import Interface
from matchers.interface.flow import CARRIERS
from matchers.interface.inputs import BEAMS, InputKind

_SPARE_PLACES = 5
JUNK = 77.0  # fills a buffer beyond the past, so that reading there shows


class CallingConvention:
    """For a result without a mark, this changes nothing."""

    def __init__(self, original: MeasuredModel, result: MeasuredModel, interface: Interface) -> None:
        self._buffers = buffers_of(interface) if result.is_marked(SHARED_CACHE) else []
        self._states = fixed_buffers(result) if result.is_marked(SHARED_CACHE) else []
        pasts = {buffer.past for buffer in self._buffers}
        pasts |= {each.name for each in interface.inputs if each.is_cross and self._buffers}
        narrow = [y for y in result.model.graph.outputs if result.is_marked(NARROW_OUTPUTS)]
        widened = {x.name for x in interface.of_kind(InputKind.MASK, InputKind.POSITIONS) if self._buffers}
        inputs = result.model.graph.inputs
        self._known = {spec.name for spec in interface.inputs}
        self._feeder = Feeder(result) if self._buffers or self._states else None
        # Whisper's decoder for genai takes several tokens after a past only without a buffer.
        self._is_guarded = any(each.name == BEAMS for each in inputs)
        # Without a mask, the positions must count the cache: no padding, and none beyond their table.
        counting = interface.of_kind(InputKind.POSITIONS) if self._buffers and not interface.mask else []
        is_masked = result.is_marked(MASKED_STATES) != original.is_marked(MASKED_STATES)
        self.takes_padding = not (counting or is_masked or result.is_marked(REFUSES_PADDING))
        ranks = {each.name: len(each.shape or ()) for each in inputs}
        repeated = interface.repeated_positions
        self._of_one_axis = {repeated.name} if repeated and ranks.get(repeated.name) == 2 else set()
        self.most_tokens = min((each.rows for each in counting if each.rows), default=sys.maxsize)
        self.cache_types = {each.dtype for each in inputs if each.name in pasts} | {y.dtype for y in narrow}
        self.cache_types |= {each.dtype for each in interface.inputs if each.name in pasts}
        self._types = {each.name: each.dtype for each in inputs if each.name in pasts}
        self._widened = {x.name for x in inputs if x.name in widened and x.dtype == ir.DataType.INT64}
        self.past_on_left = result.is_marked(UNPADDED_DISTANCES) and not original.is_marked(
            UNPADDED_DISTANCES
        )
        self.presents = {*pairs(self._buffers), *(y.name or "" for y in narrow)}
        logits = interface.logits if result.is_marked(LAST_LOGITS) else None
        self.last_only = set() if logits is None else {logits.name or ""}
        self.skipped = SkippedPadding.of(result.model)
        self._last_shown = result.model.metadata_props.get(LAST_LOGITS) == LAST_SHOWN
        self._mask = interface.mask if interface.mask and interface.mask.rank == 2 else None
        # What it gives for a row that its bias hides wholly depends on the release, in an original too.
        biased = (node for node in original.model.graph.all_nodes() if any(node.inputs[10:11]))
        nodes = (*result.model.graph.all_nodes(), *biased)
        # It gives other finite values at padded positions, and takes no batch of chunks after a past.
        self.is_stock = bool(self._buffers) and any(node.op_type == "GroupQueryAttention" for node in nodes)
        # One that counts the mask keeps only as many keys in a row as that row's mask has ones.
        flow, sums = interface.flow, CARRIERS | {"ReduceSum", "Sub", "Add"}
        readers = flow.readers(self._mask.value, sums) if self.is_stock and self._mask else []
        self._packs = any(slot == flow.ports(node).last_key for node, slot in readers)

    def refuses(self, feed: Feed) -> bool:
        return self.is_stock and min(feed.sizes.batch, feed.sizes.sequence, feed.sizes.past + 1) > 1

    def with_buffers(self, cases: list[Feed]) -> list[Feed]:
        """Every case with one buffer as past and present, and a prompt and a single token without."""
        if not self._buffers and not self._states:
            return cases
        return [*map(self._bound, cases), *cases[:2]]

    def _bound(self, feed: Feed) -> Feed:
        if self._is_guarded and feed.sizes.past and feed.sizes.sequence > 1:
            return feed
        return replace(feed, capacity=feed.sizes.total + _SPARE_PLACES)

    def fed(self, feed: Feed) -> Feed:
        """In the result's types, and with the inputs that only the result has."""
        types = (
            (name, dtype.numpy()) for name, dtype in self._types.items() if dtype and name in feed.arrays
        )
        arrays = feed.arrays | {name: retyped(feed.arrays[name], dtype) for name, dtype in types}
        arrays |= {name: array.astype(np.int64) for name, array in arrays.items() if name in self._widened}
        arrays |= {name: arrays[name][0] for name in self._of_one_axis & arrays.keys()}
        if self._feeder and any(x.name not in self._known for x in self._feeder.interface.inputs):
            arrays |= self._feeder.feed(feed.sizes, feed.variation, without=self._known).arrays
        if self._feeder and feed.capacity is not None:
            arrays |= self._feeder.lengths(feed.sizes)
        return replace(feed, arrays=arrays)

    def run_result(self, run: Run, feed: Feed) -> Arrays:
        feed = self.fed(feed)
        if feed.capacity is None:
            return run(feed.arrays)
        buffers = self._buffers + self._states
        outputs = run(in_buffers(feed, buffers, feed.capacity, JUNK), shared=pairs(buffers))
        for each in (each for each in self._buffers if each.grows and each.present in outputs):
            outputs[each.present] = outputs[each.present].take(range(feed.sizes.total), each.axis)
        return outputs

    def comparable(self, outputs: Arrays, feed: Feed, *, cut: bool) -> Arrays:
        """Only what the two models must agree on. `cut` is for the model that gives every position."""
        outputs = dict(without_padding(outputs, feed.arrays, self.skipped, is_original=cut))
        for name in outputs.keys() & self.last_only if cut else ():
            outputs[name] = self._last(outputs[name], feed)
        for name in outputs.keys() & self.presents:
            outputs[name] = self.as_floats(outputs[name])
        real = self.unpadded(feed)
        if real is None:
            return outputs
        axes = {buffer.present: buffer.axis for buffer in self._buffers}
        cached = real & (np.arange(real.shape[1]) < real.sum(1, keepdims=True)) if self._packs else real
        for name, output in outputs.items():
            if name in axes:
                outputs[name] = _only(output, cached, axes[name])
            else:
                new = real[:, -feed.sizes.sequence :]
                outputs[name] = _only(output, self._last(new, feed) if name in self.last_only else new, 1)
        return outputs

    def as_floats(self, cache: NDArray[Any]) -> NDArray[Any]:
        return cache.astype(np.float32, copy=False) if self.is_stock else retyped(cache, np.float32)

    def cut_like(self, whole: NDArray[Any], cut: NDArray[Any], feed: Feed) -> NDArray[Any]:
        """An inner value of the original, at only the last position if the result's is.

        Before a router, the batch and the tokens are one axis.
        """
        batch, tokens = feed.sizes.batch, feed.sizes.sequence
        is_by_token = whole.shape[:2] == (batch, tokens) or whole.shape[:1] == (batch * tokens,)
        if not is_by_token or not cut.size or whole.size != cut.size * tokens:
            return whole
        return self._last(whole.reshape(batch, tokens, -1), feed).reshape(cut.shape)

    def _last(self, array: NDArray[Any], feed: Feed) -> NDArray[Any]:
        """Of each row, the position that the result gives."""
        if not self._last_shown or self._mask is None or self._mask.name not in feed.arrays:
            return array[:, -1:]
        from_the_end = feed.arrays[self._mask.name][:, ::-1][:, : array.shape[1]].argmax(1)
        return np.expand_dims(array[np.arange(len(array)), -1 - from_the_end], 1)

    def unpadded(self, feed: Feed) -> NDArray[np.bool_] | None:
        """The positions that are no padding, where the others are not compared."""
        if not self.is_stock or self._mask is None or self._mask.name not in feed.arrays:
            return None
        mask, masking = feed.arrays[self._mask.name], self._mask.masking
        real: NDArray[np.bool_] = mask == masking.shown if masking.hidden > -np.inf else mask > -1e3
        return None if real.all() else real


def _only(output: Any, real: NDArray[np.bool_], axis: int) -> Any:
    """Finite values at the other positions become zero."""
    if not isinstance(output, np.ndarray) or output.ndim <= axis or output.dtype.kind == "O":
        return output
    if (output.shape[0], output.shape[axis]) != real.shape:
        return output
    shape = [size if index in (0, axis) else 1 for index, size in enumerate(output.shape)]
    return np.where(real.reshape(shape) | ~np.isfinite(output), output, np.zeros((), output.dtype))
