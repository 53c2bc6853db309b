"""Gives our attentions the accuracy that was asked for."""

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import Settings
from matchers.graph.scopes import all_nodes

_ATTRIBUTE = "attention_accuracy"


class RoundAttentions(Pass):
    """Only int8 lets their two products run in integers. Without an accuracy, each keeps its own."""

    def run(self, model: ir.Model) -> PassResult:
        if self.job.accuracy is None:
            return PassResult()
        wanted = "int8" if self.job.accuracy == "int8" else "exact"
        ours = filter(attention.OPERATOR.describes, all_nodes(model))
        others = [node for node in ours if Settings.of(node).attention_accuracy != wanted]
        for node in others:
            if wanted == "exact":
                del node.attributes[_ATTRIBUTE]
            else:
                node.attributes[_ATTRIBUTE] = ir.AttrString(_ATTRIBUTE, wanted)
        return PassResult(bool(others))
