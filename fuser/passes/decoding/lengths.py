"""How much of a shared cache is in use. A mask tells that, or else an input that is added.

Positions may start anywhere, so they tell it only in onnxruntime-genai, which counts them from 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fuser.contracts.backend import CannotShare
from fuser.graph.editing import Editor, Patch
from fuser.layers.attention.signature import In, Settings
from fuser.results.report import Caution
from matchers.interface.description import Interface
from matchers.interface.inputs import InputKind
from matchers.layers.analysis import Analysis
from matchers.shapes import sizes
from matchers.shapes.sizes import Dim

INT64 = ir.DataType.INT64
PAST_LENGTH = "past_sequence_length"
"""The name under which onnxruntime-genai feeds it."""


@dataclass(frozen=True)
class Lengths:
    """Each is a tensor of one element."""

    past: ir.Value
    total: ir.Value
    is_untold: ir.Value | None = None
    """True in a run that leaves an optional length out, and so binds no buffers."""


@dataclass(frozen=True)
class LengthSource:
    tokens: ir.Value
    """The input whose second axis is as long as the new keys."""
    mask: ir.Value | None
    """The one whose last axis is as long as all keys."""
    positions: ir.Value | None

    @classmethod
    def of(
        cls, analysis: Analysis, interface: Interface, nodes: Sequence[ir.Node], *, genai: bool = False
    ) -> "LengthSource":
        mask = interface.mask if _covers_the_keys(analysis, interface, nodes[0]) else None
        tokens = token_input(analysis, interface, nodes)
        counts = genai and not interface.mask  # Beside a mask, padding takes up no position.
        given = (x for x in interface.of_kind(InputKind.POSITIONS) if counts and not x.optional)
        count = (analysis.dims(tokens) or ())[1:2]
        positions = (x.value for x in given if x.rank < 3 and (analysis.dims(x.value) or ())[-1:] == count)
        source, model = cls(tokens, mask.value if mask else None, next(positions, None)), analysis.dag.model
        if source.adds_input(model):
            _check_free(Editor(model))
        return source

    def adds_input(self, model: ir.Model) -> bool:
        is_told = self.mask is not None or self.positions is not None
        return not is_told and all(value.name != PAST_LENGTH for value in model.graph.inputs)

    @property
    def note(self) -> str | None:
        if self.mask is not None:
            return None
        if self.positions is not None:
            return Caution(
                f"the shared cache is in use up to the largest of {self.positions.name!r}, counted from 0"
            )
        return Caution(
            f"the input {PAST_LENGTH!r} (int32, [1]) tells how many tokens the shared cache holds already"
        )

    def write(self, patch: Patch, cache: tuple[ir.Value, int] | None) -> Lengths:
        """With a cache and its token axis, an added input may be left out. It then has that length."""
        new = patch.size(self.tokens, 1)
        if self.mask is not None:
            total = patch.size(self.mask, len(self.mask.shape or ()) - 1)
        elif self.positions is not None:
            last = patch.op("ReduceMax", patch.cast(self.positions, ir.DataType.INT32), keepdims=0)
            total = patch.op("Add", patch.cast(last, INT64), patch.ints([1]))
        else:
            past, is_untold = patch.cast(past_length_input(patch, is_optional=cache is not None), INT64), None
            if cache is not None:
                is_untold = patch.op("Less", past, patch.ints([0]))
                past = patch.op("Where", is_untold, patch.size(*cache), past)
            return Lengths(past, patch.op("Add", past, new), is_untold)
        return Lengths(patch.op("Sub", total, new), total)


def past_length_input(patch: Patch, *, is_optional: bool) -> ir.Value:
    model = patch.editor.model
    for value in model.graph.inputs:
        if value.name == PAST_LENGTH:
            return patch.reshape(value, [1])
    _check_free(patch.editor)
    value = ir.Value(name=PAST_LENGTH, shape=ir.Shape([1]), type=ir.TensorType(ir.DataType.INT32))
    model.graph.inputs.append(value)
    if is_optional and model.ir_version >= 4:
        value.const_value = ir.tensor(np.array([-1], np.int32), name=PAST_LENGTH)
        model.graph.register_initializer(value)
    return value


def _check_free(editor: Editor) -> None:
    if editor.fresh(PAST_LENGTH) != PAST_LENGTH:
        raise CannotShare(f"it needs a new input {PAST_LENGTH!r}, and that name is taken")


def token_input(analysis: Analysis, interface: Interface, nodes: Sequence[ir.Node]) -> ir.Value:
    """An input whose second axis is as long as the new keys of every attention that writes a cache."""
    keys = (node.inputs[In.KEY] or node.outputs[0] for node in nodes if len(node.outputs) > 1)
    counts = {(analysis.dims(value) or ())[-2:-1] for value in keys}
    for each in (*interface.of_kind(InputKind.TOKENS, InputKind.EMBEDDED), *interface.inputs):
        dims = analysis.dims(each.value) or ()
        if counts - {(0,)} == {dims[1:2]} and each is not interface.mask and len(dims) in (2, 3):
            return each.value
    raise CannotShare("no input of the model is as long as the new tokens")


def _covers_the_keys(analysis: Analysis, interface: Interface, node: ir.Node) -> bool:
    """Whether the mask has one entry for each past and each new token."""
    mask = interface.mask
    if mask is None or len(dims := analysis.dims(mask.value) or ()) not in (2, 4):
        return False
    present = analysis.dims(node.outputs[1])
    total = present[2 - Settings.of(node).tokens_first] if present else None
    return _may_equal(analysis, mask.value, dims[-1], total)


def _may_equal(analysis: Analysis, mask: ir.Value, length: Dim, total: Dim) -> bool:
    """A graph may take a mask of any length. One that it ties to another size covers something else."""
    if length == total or total is None or not sizes.is_polynomial(length):
        return True
    own = sizes.symbols_of(length)
    others = (analysis.dims(value) or () for value in analysis.dag.model.graph.inputs if value is not mask)
    if own != {length} or any(own & sizes.symbols_of(size) for dims in others for size in dims):
        return False
    gaps = (sizes.subtract(each.left, each.right) for each in analysis.ordinary.equations)
    closed = (sizes.substituted(gap, {length: total}) for gap in gaps if own & sizes.symbols_of(gap))
    return not any(isinstance(gap, int) and gap for gap in closed)
