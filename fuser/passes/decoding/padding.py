"""`--genai`: what a decoder needs so that onnxruntime-genai feeds it as it was meant to be fed.

genai pads a batch on the right, so a short prompt's padding comes to lie between it and what is generated.
There it would use up a sliding window, count in positions that the model takes from the past's length, and
enter the states of convolutions and recurrences. Where that cannot be corrected, such a run fails.
"""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from fuser.formats import MASKED_STATES, REFUSES_PADDING, UNPADDED_DISTANCES
from fuser.graph.editing import Editor, Patch, remove_dead
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In
from fuser.passes.decoding.attentions import lengths_of, mask_inputs, mask_of
from fuser.passes.decoding.guards import refuse
from fuser.passes.decoding.lengths import LengthSource, token_input
from fuser.passes.decoding.states import add_mask, can_mask, mask_states, new_tokens
from fuser.registry import ordinary_shapes
from fuser.results.report import Caution
from matchers.graph.ops import op_of, operands
from matchers.graph.regions import reads_only_shape
from matchers.graph.scopes import bodies, upstream
from matchers.interface.description import Interface
from matchers.interface.inputs import InputKind
from matchers.layers.analysis import Analysis
from matchers.masks.proofs import blind_to_distance, places_of_tokens
from matchers.shapes.moves import TO_THE_END

INT64 = ir.DataType.INT64
_OPSET = 11
"""From which there are CumSum and GatherElements."""
REFUSAL = "this model cannot skip padding, so give it one prompt at a time"


def fit_inputs(model: ir.Model, interface: Interface) -> None:
    """genai feeds a mask and positions that are both int32, or both int64.

    Where it feeds positions of several axes, it shows the padding again once it has read the prompt. In a
    text those axes are equal, so the model is given one.
    """
    inputs = [x.value for x in interface.inputs if x is interface.mask or x.kind is InputKind.POSITIONS]
    is_narrow = {value.dtype for value in inputs} == {ir.DataType.INT32}
    for value in inputs:
        if not is_narrow and (dtype := value.dtype) not in (None, INT64) and not value.is_initializer():
            uses = [use for use in value.uses() if not reads_only_shape(use.node)]
            as_before, value.dtype = Editor(model).at(model.graph[0]).cast(value, dtype), INT64
            for node, index in uses:
                node.replace_input_with(index, as_before)
            remove_dead((), [as_before])
    if (positions := interface.repeated_positions) is not None:
        value, (count, *dims) = positions.value, positions.dims or ()
        patch, uses, value.shape = Editor(model).at(model.graph[0]), [*value.uses()], ir.Shape(dims)
        as_before = patch.op("Expand", value, patch.ints([int(str(count)), 1, 1]))
        for node, index in uses:
            node.replace_input_with(index, as_before)


def fit_to_padding(
    analysis: Analysis, interface: Interface, attentions: Sequence[ir.Node], source: LengthSource | None
) -> list[str]:
    """Makes padding inside the past no distance, or else an error. Gives the notes."""
    model, mask = analysis.dag.model, interface.mask.value if interface.mask else None
    if model.metadata_props.keys() & {UNPADDED_DISTANCES, MASKED_STATES, REFUSES_PADDING}:
        return []
    if mask is None and not attentions and (new_tokens(interface).dims or ())[:1] != (1,):
        mask = add_mask(model, interface)
    if (given := mask or (source.positions if source else None)) is None:
        return []
    if len(dims := analysis.dims(given) or given.shape or ()) != 2 or dims[0] == 1:
        return []  # No batch, so no padding.
    has_axes = any(each.rank == 3 for each in interface.of_kind(InputKind.POSITIONS))
    if mask is None:
        why = "the model takes no mask, so it would attend to the padding after a short prompt"
    elif not can_mask(interface):
        why = "a convolution or a recurrence would take the padding after a short prompt into its state"
    elif has_axes and not interface.repeated_positions:
        why = "with several axes of positions, genai hides the padding only while it reads the prompt"
    elif attentions and not _leave_out(analysis, interface, given, attentions):
        why = "the model takes no position_ids, so the padding after a short prompt would count as distance"
    else:
        if interface.mixing_states:
            mask_states(Editor(model).at(model.graph[0]), interface, given)
            model.metadata_props[MASKED_STATES] = "1"
        return []
    if analysis.dag.opset < _OPSET:
        return [Caution(f"{why}; give genai one prompt at a time")]
    patch = Editor(model).at(model.graph[0])
    tokens = token_input(analysis, interface, attentions) if attentions else new_tokens(interface).value
    numbers = patch.cast(given, ir.DataType.FLOAT)
    if mask is None:  # A row is behind the longest one.
        fault = patch.op("Less", numbers, patch.with_axes("ReduceMax", numbers, [0]))
    else:  # Padding follows a token.
        fault = patch.op("Less", patch.slice(numbers, 1, 1, TO_THE_END), patch.slice(numbers, 1, 0, -1))
    refuse(patch, tokens, {REFUSAL: fault})
    model.metadata_props[REFUSES_PADDING] = "1"
    return [Caution(f"{why}; a padded batch is an error, so give genai one prompt at a time")]


def _leave_out(
    analysis: Analysis, interface: Interface, mask: ir.Value, attentions: Sequence[ir.Node]
) -> bool:
    """False if the model's own positions could not be corrected."""
    model = analysis.dag.model
    lengths = (x.producer() for x in map(lengths_of, attentions) if x)
    if not upstream(model, lengths, stops_at=reads_only_shape).isdisjoint(mask.consumers()):
        return True  # Lengths that count the mask's entries keep the padding out of the cache.
    tokens = token_input(analysis, interface, attentions)
    is_right = bool(interface.of_kind(InputKind.POSITIONS)) or _has_no_positions(interface, mask, attentions)
    if analysis.dag.opset < _OPSET:
        return is_right
    masks = [mask_of(analysis, node) for node in attentions]
    is_blind = all(blind_to_distance(analysis.ordinary, mask, masks))
    places = places_of_tokens(analysis.ordinary, mask, masks)
    given = (node.inputs[index] for node in attentions for index in mask_inputs(node))
    masking = upstream(model, (x.producer() for x in given if x), stops_at=reads_only_shape)
    editor = Editor(model)
    past = _Past(editor.at(model.graph[0]), mask, tokens)
    if not is_blind:
        _mask_as_if_left_padded(analysis, editor, past, attentions, masking)
    is_shifted = _shift(analysis, editor, past, places, masking)
    if is_shifted or not is_blind:
        model.metadata_props[UNPADDED_DISTANCES] = "1"
    remove_dead(past.patch.nodes[::-1])
    return is_right or is_shifted


def _has_no_positions(interface: Interface, mask: ir.Value, attentions: Sequence[ir.Node]) -> bool:
    """Whether only the attentions' masks know how long the past is, as in many hybrids."""
    caches = (x for state in interface.states if state.is_cache for x in (state.past, state.present))
    lengthy, presents = {mask, *filter(None, caches)}, {state.present for state in interface.states}
    if not all(map(attention.OPERATOR.describes, attentions)):
        return False  # GroupQueryAttention may look up its own angles.
    spared = (In.BIAS, In.KEEP, In.MARKS, In.BOUNDS, In.PAST_KEY, In.PAST_VALUE)
    pending = [x for x in interface.flow.graph.outputs if x not in presents]
    seen = set(pending)
    while pending:
        if (value := pending.pop()) in lengthy:
            return False
        if (node := value.producer()) is None:
            continue
        if next(bodies(node), None) is not None:
            return False
        read = (x for slot, x in enumerate(node.inputs) if x and not (node in attentions and slot in spared))
        pending += (new := set(read) - seen)
        seen |= new
    return True


class _Past:
    """Where the padding of the past lies. The nodes go first in the graph."""

    def __init__(self, patch: Patch, mask: ir.Value, tokens: ir.Value) -> None:
        self.patch, self.mask, op = patch, mask, patch.op
        zero, one = (patch.scalar(number, INT64) for number in (0, 1))
        self.total = patch.size(mask, 1)
        keys = patch.count(self.total)
        is_old = op("Less", keys, op("Sub", self.total, patch.size(tokens, 1)))
        is_padding = op("And", is_old, op("Equal", patch.cast(mask, INT64), zero))
        padding = patch.cast(is_padding, INT64)
        so_far, in_all = op("CumSum", padding, one), patch.with_axes("ReduceSum", padding, [1])
        self.moved = op(
            "Where", is_padding, op("Sub", so_far, one), op("Add", keys, op("Sub", in_all, so_far))
        )
        """[batch, keys]: each key's place, once that padding is on the left."""
        follows_a_token = op("And", is_padding, op("Less", self.moved, keys))
        self.inside = patch.with_axes("ReduceSum", patch.cast(follows_a_token, INT64), [1])
        """[batch, 1]: how much of it is not there yet."""


def _mask_as_if_left_padded(
    analysis: Analysis,
    editor: Editor,
    past: _Past,
    attentions: Sequence[ir.Node],
    masking: Collection[ir.Node],
) -> None:
    """The model's own nodes make the masks, whatever they are, and their keys are put back in order."""
    mask, uses = past.mask, [use for use in past.mask.uses() if use.node in masking]
    on_the_left = past.patch.op("ScatterElements", mask, past.moved, mask, axis=1)
    for node, index in uses:
        node.replace_input_with(index, on_the_left)
    places, ordered = past.patch.unsqueeze(past.moved, [1, 2]), dict[ir.Value | None, ir.Value]()
    for node in analysis.dag.ordered(attentions):
        for index in (index for index in mask_inputs(node) if index != In.BOUNDS):  # Those have no keys.
            if (value := node.inputs[index]) not in ordered:
                patch = editor.at(node)
                keys = patch.op("Slice", value, patch.ints([0]), past.total, patch.ints([3]))
                whole = patch.op("Expand", keys, patch.op("Shape", places))
                picks = patch.op("Expand", places, patch.op("Shape", whole))
                ordered[value] = patch.op("GatherElements", whole, picks, axis=3)
            node.replace_input_with(index, ordered[value])


def _shift(
    analysis: Analysis, editor: Editor, past: _Past, places: Sequence[ir.Value], masking: Collection[ir.Node]
) -> bool:
    """Give each row positions of its own, if all that reads them then works row by row."""
    uses = [
        (value, node, index)
        for value in places
        for node, index in value.uses()
        if node not in masking and not reads_only_shape(node) and node.outputs[0] not in places
    ]
    shifted = []
    for value, node, index in uses:
        patch = editor.at(node)
        inside = patch.reshape(past.inside, [-1, *[1] * (len(analysis.dims(value) or ()) - 1)])
        shifted.append(patch.op("Sub", value, patch.retype(inside, INT64, analysis.dtype(value) or INT64)))
        node.replace_input_with(index, shifted[-1])
    if uses and _gain_a_batch(analysis, editor, shifted):
        return True
    for value, node, index in uses:
        node.replace_input_with(index, value)
    remove_dead((), shifted)
    return False


def _gain_a_batch(before: Analysis, editor: Editor, values: Sequence[ir.Value]) -> bool:
    """Whether all that follows from the values takes the batch as its first axis, with no other change."""
    pending, following = list(values), set[ir.Value]()
    while pending:
        for node in pending.pop().consumers():
            shape = before.ints(node, 1) if op_of(node) == "Reshape" else None
            if shape and shape[0] == 1 and not node.attributes.get_int("allowzero", 0):
                old_shape = operands(node)[1:]
                node.replace_input_with(1, editor.at(node).ints([0, *shape[1:]]))  # keeps the first axis
                remove_dead((), old_shape)
            pending += [y for y in node.outputs if y not in following and (before.dims(y) or ())[:1] == (1,)]
            following.update(node.outputs)
    shapes = ordinary_shapes(before.dag.model)
    batch = (shapes.fact(values[0]).dims or (None,))[0]

    def fits(value: ir.Value) -> bool:
        old, new = before.dims(value) or (), shapes.fact(value).dims or ()
        if old[:1] == (batch,):  # It had the batch already. Sizes that only a run tells have new symbols.
            return new[:1] == (batch,) and len(new) == len(old)
        return bool(old) and new == (batch, *old[1:]) and not value.is_graph_output()

    return all(map(fits, following))
