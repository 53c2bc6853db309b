"""Why a layer stays as it is, in the words of the report."""

import onnx_ir as ir

from fuser.results.report import Reason
from matchers.graph.ops import name_of
from matchers.graph.refusals import Code, Refusal

_ADVICE: dict[Code, str] = {
    "other-operator": "Export without that step, or leave it: the rest of the model is fused all the same.",
    "other-axis": "Nothing, if that axis is meant: only the usual one has a fused form.",
    "other-function": "Nothing, if that function is meant: only the usual ones have a fused form.",
    "unread-operator": "Export the layer in other operators, or leave it: the node runs as it did.",
    "read-outside": "Export without that output or reader, such as output_attentions.",
    "unknown-shape": "Declare the shapes of the model's inputs; their sizes may be symbolic.",
    "unsupported-type": "Export in float32 or float16.",
    "old-opset": "Export in a later opset, or convert the model with onnx.version_converter.",
    "too-large": "Export with an open number of tokens, so that the layer can be checked on a few.",
    "target": "Use --target fuser, which has an operator for every layer that is recognised.",
    "one-node": "Nothing. With --target fuser, it goes into a low-bit product before it.",
    "chunked": "Export a step of one token, or export with mobius or onnxruntime-genai's builder.",
    "float-weights": "Add --quantize, which brings the weights out.",
    "wrong-on-target": "Check the model's results on that runtime, or choose another target.",
    "cannot-run": "Nothing, if the model runs: only a layer that can be run on made-up inputs is replaced.",
    "check-failed": "Leave it as it is, and please report the model and your release of onnxruntime.",
}


def reason_for(refusal: Refusal, anchor: ir.Node) -> Reason:
    return Reason(refusal.code, name_of(refusal.at or anchor), refusal.message, _ADVICE[refusal.code])
