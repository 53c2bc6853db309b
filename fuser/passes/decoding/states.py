"""The states of convolutions and recurrences, as `--shared-cache` and `--genai` need them."""

import numpy as np
import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.errors import OptionError
from fuser.graph.editing import Editor, Patch, set_inputs
from fuser.passes.decoding.guards import refuse
from fuser.registry import interface_of
from matchers.graph.ops import operand
from matchers.graph.scopes import upstream
from matchers.interface.description import Interface
from matchers.interface.inputs import Input, InputKind
from matchers.interface.states import State, StateKind

INT64 = ir.DataType.INT64
MASK = "attention_mask"
"""The name under which genai feeds one."""
NO_BEAMS = (
    "genai cannot reorder a recurrent state, so use no beams; without a shared cache of keys, a batch that "
    "starts with one prompt twice looks the same"
)


def declare_states(model: ir.Model, interface: Interface) -> None:
    """So that onnxruntime-genai can allocate and feed them."""
    for counter in interface.counters if model.ir_version >= 4 else ():
        value = counter.value
        assert counter.dtype is not None
        value.const_value = ir.tensor(np.zeros((), counter.dtype.numpy()), name=value.name)
        model.graph.register_initializer(value)
    for each in interface.inputs:
        if each.state is not None:
            _declare_sizes(each, each.state)


def _declare_sizes(spec: Input, state: State) -> None:
    """genai takes a size from the graph only if it is a number, and exporters write some as names."""
    for value in filter(None, (state.past, state.present)):
        if value.shape is not None and len(value.shape) == spec.rank:
            pairs = zip(spec.dims or (), value.shape, strict=True)
            value.shape = ir.Shape(
                [int(str(known)) if str(known).isdecimal() else own for known, own in pairs]
            )


def add_mask(model: ir.Model, interface: Interface) -> ir.Value:
    """A model without attention needs none by itself, but only a mask tells it where genai has padded."""
    batch = (new_tokens(interface).dims or (None,))[0]
    if Editor(model).fresh(MASK) != MASK:
        raise OptionError(f"--genai cannot be applied: it needs a new input {MASK!r}, and that name is taken")
    model.graph.inputs.append(mask := ir.val(MASK, INT64, ir.Shape([batch, "total_sequence_length"])))
    return mask


def new_tokens(interface: Interface) -> Input:
    for each in interface.of_kind(InputKind.TOKENS, InputKind.EMBEDDED):
        return each
    raise OptionError("--genai cannot be applied: the model takes no tokens")


def can_mask(interface: Interface) -> bool:
    """Whether one node continues each mixing state, and can be told which tokens to pass over."""
    flow = interface.flow
    return all(
        x.writer and flow.ports(x.writer).masks and all(y is x.writer for y, _ in flow.readers(x.past))
        for x in interface.mixing_states
    )


def mask_states(patch: Patch, interface: Interface, mask: ir.Value) -> None:
    shown = patch.cast(mask, INT64)
    for node in filter(None, (state.writer for state in interface.mixing_states)):
        if operand(node, slot := interface.flow.ports(node).masks[0]) is None:
            set_inputs(node, {slot: shown})


class GuardStates(Pass):
    """It runs on the nodes that the runtime will see, and once the caches' shapes mean their capacity."""

    def run(self, model: ir.Model) -> PassResult:
        if not self.job.shared_cache or not (interface := interface_of(model)).mixing_states:
            return PassResult()
        editor = Editor(model)
        for state in interface.mixing_states:
            _read_before_writing(editor, interface, state)
        is_recurrent = any(state.kind is StateKind.RECURRENT for state in interface.states)
        if self.job.genai and is_recurrent and NO_BEAMS not in editor.node_names:
            _refuse_beams(editor.at(model.graph[0]), interface)
        return PassResult(True)


def _read_before_writing(editor: Editor, interface: Interface, state: State) -> None:
    """One buffer may be both. A node that might read the past after it is replaced gets a copy."""
    last = state.present.producer() if state.present else None
    if last is None or state.is_in_place:
        return
    earlier = set(upstream(editor.model, [last])) - {last}
    if any(node not in earlier for node, _ in interface.flow.readers(state.past)):
        uses = state.past.uses()
        patch = editor.at(editor.model.graph[0])
        copy = patch.op("Max", state.past, state.past)  # An Identity would not copy.
        for node, index in uses:
            node.replace_input_with(index, copy)


def _refuse_beams(patch: Patch, interface: Interface) -> None:
    """Beams show only in this: the first two rows have one prompt, and genai has no buffer for the keys."""
    tokens, caches = new_tokens(interface), [state for state in interface.states if state.is_cache]
    if caches:
        room = patch.size(caches[0].past, caches[0].axis or 2)
    elif interface.mask is not None:
        room = patch.op("Sub", patch.size(interface.mask.value, 1), patch.size(tokens.value, 1))
    else:
        return  # Its batch is fixed at one.
    first, second = (patch.slice(tokens.value, 0, row, row + 1) for row in (0, 1))
    unequal = patch.cast(patch.op("Not", patch.op("Equal", first, second)), INT64)
    differences = patch.with_axes("ReduceSum", unequal, range(1, tokens.rank))  # empty in a batch of one
    are_beams = patch.op("Less", patch.op("Add", differences, room), patch.ints([1]))
    refuse(patch, tokens.value, {NO_BEAMS: are_beams})
