"""`--genai`: makes a decoder's states such that onnxruntime-genai can allocate and feed them."""

import numpy as np
import onnx_ir as ir

from fuser.graph.editing import Editor
from matchers.graph.scopes import upstream
from matchers.interface.description import Interface
from matchers.interface.inputs import Input
from matchers.interface.states import State, StateKind


def fit_states(editor: Editor, interface: Interface) -> None:
    for counter in interface.counters if editor.model.ir_version >= 4 else ():
        value = counter.value
        assert counter.dtype is not None
        value.const_value = ir.tensor(np.zeros((), counter.dtype.numpy()), name=value.name)
        editor.model.graph.register_initializer(value)
    for each in interface.inputs:
        if each.state is not None:
            _declare_sizes(each, each.state)
    for state in mixing_states(interface):
        _read_before_writing(editor, interface, state)


def mixing_states(interface: Interface) -> list[State]:
    """Those of convolutions and recurrences, in which no mask can hide a token later."""
    return [x for x in interface.states if x.kind in (StateKind.TAIL, StateKind.RECURRENT)]


def _declare_sizes(spec: Input, state: State) -> None:
    """genai takes a size from the graph only if it is a number, and exporters write some as names."""
    for value in filter(None, (state.past, state.present)):
        if value.shape is not None and len(value.shape) == spec.rank:
            pairs = zip(spec.dims or (), value.shape, strict=True)
            value.shape = ir.Shape(
                [int(str(known)) if str(known).isdecimal() else own for known, own in pairs]
            )


def _read_before_writing(editor: Editor, interface: Interface, state: State) -> None:
    """genai binds one buffer as both. A node that might read the past after it is replaced gets a copy."""
    earlier = upstream(editor.model, [state.present.producer() if state.present else None])
    if any(node not in earlier for node, _ in interface.flow.readers(state.past)):
        uses = state.past.uses()
        copy = editor.at(editor.model.graph[0]).op(
            "Max", state.past, state.past
        )  # An Identity would not copy.
        for node, index in uses:
            node.replace_input_with(index, copy)
