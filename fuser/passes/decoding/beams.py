"""`--genai`: a Whisper does the work on a sound once, however many beams follow it.

genai repeats each sound for each of its beams, in neighbouring rows. So the encoder would compute the same
rows several times, and at each step the decoder would read as many copies of its cross keys and values.
"""

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.formats import ENCODES_ONCE
from fuser.graph.editing import Editor, Patch, follow_output, set_inputs
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Settings
from fuser.registry import analyse, interface_of
from matchers.graph.ops import operand, operands
from matchers.graph.scopes import all_nodes
from matchers.interface.description import Interface
from matchers.interface.inputs import InputKind
from matchers.layers.analysis import Analysis
from matchers.shapes.moves import TO_THE_END

_CUMSUM_OPSET = 11


class JoinBeams(Pass):
    """Tells each cross-attention of ours how many neighbouring rows have the same keys and values."""

    def run(self, model: ir.Model) -> PassResult:
        if not self.job.whisper or _is_encoder(found := interface_of(model)):
            return PassResult()
        nodes = cross_attentions(analyse(model), [x.value for x in found.inputs if x.is_cross])
        if not (nodes := [node for node in nodes if operand(node, In.BEAMS) is None]):
            return PassResult()
        beams = Editor(model).at(model.graph[0]).size(found.of_kind(InputKind.BEAMS)[0].value, 1)
        for node in nodes:
            set_inputs(node, {In.BEAMS: beams})
        return PassResult(True)


class EncodeOnce(Pass):
    """A row of the encoder's input that equals the one before it is left out, and gets that one's results."""

    def run(self, model: ir.Model) -> PassResult:
        if not self.job.whisper or ENCODES_ONCE in model.metadata_props:
            return PassResult()
        if not _is_encoder(found := interface_of(model)):
            return PassResult()
        graph, analysis, editor = model.graph, analyse(model), Editor(model)
        sound = next(each.value for each in found.inputs if not each.optional)
        batches = [(analysis.dims(value) or [1])[0] for value in (sound, *graph.outputs)]
        if analysis.dag.opset < _CUMSUM_OPSET or any(isinstance(size, int) for size in batches):
            return PassResult()
        for value in (y for node in all_nodes(model) for y in node.outputs if y not in graph.outputs):
            value.shape = None  # Its batch is no longer the input's.
        patch, uses = editor.at(graph[0]), sound.uses()
        is_new = _differs_from_previous(patch, sound)
        distinct = patch.op("Gather", sound, patch.reshape(patch.op("NonZero", is_new), [-1]))
        places = patch.op("CumSum", is_new, patch.scalar(0, ir.DataType.INT64))
        places = patch.op("Sub", places, patch.scalar(1, ir.DataType.INT32))
        for node, index in uses:
            node.replace_input_with(index, distinct)
        for value in list(graph.outputs):
            follow_output(editor, value, "Gather", places)
            value.shape = None
        model.metadata_props[ENCODES_ONCE] = "1"
        return PassResult(True)


def _is_encoder(found: Interface) -> bool:
    return not found.of_kind(InputKind.TOKENS)


def cross_attentions(analysis: Analysis, cross: list[ir.Value]) -> list[ir.Node]:
    """Those of ours that only let packed queries see all of two such inputs."""
    return [
        node
        for node in analysis.dag.model.graph
        if attention.OPERATOR.describes(node)
        and {index for index in In if operand(node, index)} <= {In.QUERY, In.KEY, In.VALUE, In.BEAMS}
        and all(operand(node, index) in cross for index in (In.KEY, In.VALUE))
        and len(analysis.dims(operands(node)[In.QUERY]) or ()) == 3
        and not Settings.of(node).causal
    ]


def _differs_from_previous(patch: Patch, rows: ir.Value) -> ir.Value:
    """int32 [batch], which is 1 for the first row."""
    same = patch.op("Equal", patch.slice(rows, 0, 1, TO_THE_END), patch.slice(rows, 0, 0, -1))
    differs = patch.cast(patch.op("Not", same), ir.DataType.INT32)
    later = patch.with_axes("ReduceMax", differs, [1, 2], keepdims=0)
    every = patch.op("Concat", patch.cast(patch.ints([1]), ir.DataType.INT32), later, axis=0)
    return patch.op("Slice", every, patch.ints([0]), patch.size(rows, 0))
