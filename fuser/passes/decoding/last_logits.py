"""`--last-logits`: the logits of the last position only, as [batch, 1, vocabulary].

The cut is made as early as it can be: before all the nodes that treat each token by itself, and whose results
only the logits need. In a decoder that is everything after the last attention or
recurrence.

With a shared cache, the last position is each row's last that is no padding: onnxruntime-genai, whose
contract that is, pads on the right.
"""

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.formats import LAST_LOGITS, LAST_SHOWN, SHARED_CACHE
from fuser.graph.editing import Editor, Patch
from fuser.layers.activation import operator as activation
from fuser.layers.experts import operator as experts
from fuser.layers.norm import operator as norm
from fuser.registry import analyse, interface_of, is_product
from matchers.graph.ops import op_of, operands
from matchers.interface.inputs import Input
from matchers.layers.activation.curves import OPERATORS
from matchers.layers.analysis import Analysis
from matchers.shapes.moves import TO_THE_END

MASK_OPSET = 12
"""From which ArgMax can find the last token of a mask."""
_ROW_BY_ROW = {
    *OPERATORS,
    "Gelu",
    *(f"{each.domain}.{each.name}" for each in (norm.OPERATOR, activation.OPERATOR)),
}
_WITH_AXES = {"ReduceSum", "ReduceMax"}
_ALONG_AN_AXIS = {"Softmax": (-1, 1), "TopK": (-1, 1), "GatherElements": (0, 2)}
"""Those of a router, each with its default axis, and the number of its inputs that have the tokens."""


class KeepLastLogits(Pass):
    def run(self, model: ir.Model) -> PassResult:
        if not self.job.last_logits or LAST_LOGITS in model.metadata_props:
            return PassResult()
        analysis, interface, editor = analyse(model), interface_of(model), Editor(model)
        logits = interface.logits
        if (
            logits is None
            or len(dims := analysis.dims(logits) or ()) != 3
            or (last := logits.producer()) is None
            or analysis.dag.opset < 10
        ):
            reason = "the model gives no logits of [batch, tokens, vocabulary], or its opset is below 10"
            return self.step_back("last_logits", reason)
        narrowed: dict[ir.Node, None] = {}
        for node in reversed(model.graph):
            needed = all(y is logits or (not y.is_graph_output() and y.uses()) for y in node.outputs)
            if (
                needed
                and all(x in narrowed for y in node.outputs for x in y.consumers())
                and _by_token(analysis, node, dims[:2])
            ):
                narrowed[node] = None
        cutter = _Cutter(_padding_mask(analysis, interface.mask))
        cuts: dict[ir.Value, ir.Value] = {}
        for node in reversed(narrowed):
            for index, value in enumerate(node.inputs):
                if (
                    value is not None
                    and value.producer() not in narrowed
                    and _has_tokens(analysis, value, dims[:2])
                ):
                    if value not in cuts:
                        cuts[value] = cutter.cut(editor.at(node), value)
                    node.replace_input_with(index, cuts[value])
        if last not in narrowed:
            patch = editor.at(last)
            cut = cutter.cut(patch, logits)
            last.append(patch.nodes)
            patch.rename(logits, cut)
            model.graph.outputs[list(model.graph.outputs).index(logits)] = logits = cut
        for value in (logits, *(y for node in narrowed for y in node.outputs)):
            value.shape = None if value.shape is None else ir.Shape([value.shape[0], 1, value.shape[2]])
        model.metadata_props[LAST_LOGITS] = "1" if cutter.mask is None else LAST_SHOWN
        return PassResult(True)


class _Cutter:
    def __init__(self, mask: ir.Value | None) -> None:
        self.mask = mask
        self._places: ir.Value | None = None

    def cut(self, patch: Patch, value: ir.Value) -> ir.Value:
        if self.mask is None:
            return patch.slice(value, 1, -1, TO_THE_END)
        if self._places is None:
            start = patch.op("Sub", patch.size(self.mask, 1), patch.size(value, 1))
            new = patch.op("Slice", self.mask, start, patch.ints([TO_THE_END]), patch.ints([1]))
            last = patch.op("ArgMax", patch.cast(new, ir.DataType.FLOAT), axis=1, select_last_index=1)
            self._places = patch.unsqueeze(last, [2])
        return patch.op("GatherND", value, self._places, batch_dims=1)


def _padding_mask(analysis: Analysis, mask: Input | None) -> ir.Value | None:
    model = analysis.dag.model
    if mask is None or SHARED_CACHE not in model.metadata_props or analysis.dag.opset < MASK_OPSET:
        return None
    return mask.value if mask.rank == 2 and mask.masking.shown > mask.masking.hidden else None


def _has_tokens(analysis: Analysis, value: ir.Value, lead: tuple[object, ...]) -> bool:
    dims = analysis.dims(value) or ()
    return len(dims) == 3 and dims[:2] == lead and not analysis.dag.is_stored(value)


def _by_token(analysis: Analysis, node: ir.Node, lead: tuple[object, ...]) -> bool:
    """Whether each position of the result depends on the same position of the activations alone."""
    inputs = operands(node)
    if not inputs or not node.outputs or not all(_has_tokens(analysis, y, lead) for y in node.outputs):
        return False
    others = [analysis.dims(value) for value in inputs if not _has_tokens(analysis, value, lead)]
    if is_product(node) or op_of(node) == "MatMul":
        return _has_tokens(analysis, inputs[0], lead) and (
            is_product(node) or [len(x or ()) for x in others] == [2]
        )
    if experts.OPERATOR.describes(node):
        return all(_has_tokens(analysis, value, lead) for value in inputs[:3])
    if op_of(node) in _WITH_AXES:
        return analysis.ints(node, 1, "axes") in ([-1], [2]) and _has_tokens(analysis, inputs[0], lead)
    if op_of(node) in _ALONG_AN_AXIS:
        default, count = _ALONG_AN_AXIS[op_of(node)]
        axis = node.attributes.get_int("axis", default if analysis.dag.opset >= 13 else 0)
        return axis in (-1, 2) and all(_has_tokens(analysis, value, lead) for value in inputs[:count])
    rows = op_of(node) in _ROW_BY_ROW or (
        op_of(node).endswith("Normalization") and node.attributes.get_int("axis", 0) in (-1, 2)
    )
    return rows and all(dims is not None and all(size == 1 for size in dims[:-1]) for dims in others)
