"""`--cache-type` for the keys and values that pass from one model of a folder to another."""

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.formats import NARROW_OUTPUTS
from fuser.graph.editing import Editor, data_type, follow_output
from fuser.passes.decoding.beams import cross_attentions
from fuser.registry import analyse, interface_of


class NarrowOutputs(Pass):
    """Of Whisper's encoder in genai, and of a decoder that only takes the prompt."""

    def run(self, model: ir.Model) -> PassResult:
        if not self.job.gives_caches or self.job.cache_type is None:
            return PassResult()
        editor, dtype = Editor(model), data_type(self.job.cache_type)
        for value in list(model.graph.outputs):
            if value.name in self.job.gives_caches and value.dtype != dtype:
                follow_output(editor, value, "Cast", to=int(dtype)).type = ir.TensorType(dtype)
        model.metadata_props[NARROW_OUTPUTS] = "1"
        return PassResult(True)


class NarrowCross(Pass):
    """Whisper's decoder in genai takes the cross keys and values as its encoder then gives them."""

    def run(self, model: ir.Model) -> PassResult:
        if not self.job.whisper or self.job.cache_type is None:
            return PassResult()
        editor, dtype = Editor(model), data_type(self.job.cache_type)
        read = [x.value for x in interface_of(model).inputs if x.is_cross and x.dtype != dtype]
        direct = cross_attentions(analyse(model), read)
        for value in read:
            if others := [use for use in value.uses() if use.node not in direct]:
                assert value.dtype is not None
                wide = editor.at(model.graph[0]).cast(value, value.dtype)
                for node, index in others:
                    node.replace_input_with(index, wide)
            value.type = ir.TensorType(dtype)
        return PassResult(bool(read))
