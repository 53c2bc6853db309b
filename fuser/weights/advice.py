"""What the owner of a model can do about a weight that was left."""

from fuser.results.report import Step
from matchers.graph.refusals import Code

_ADVICE: dict[Code, str] = {
    "overridable": "Pass --freeze-initializers, or export without keep_initializers_as_inputs.",
    "non-linear": "Apply that step before quantizing, so that the stored codes include it.",
    "float-delta": "Merge the delta before quantizing, or keep it as a MatMul of its own, as LoRA allows.",
    "codebook": "Use --target fuser, which takes up to 16 levels, or quantize to evenly spaced integers.",
    "float-codes": "Quantize to an integer type, or to float4.",
    "scales-along-n": "Quantize with groups along the input features (K), which the product sums over.",
    "irregular-scales": "Quantize in equal groups of 16 or more along the input features (K).",
    "too-wide": "Quantize to 8 bits or fewer.",
    "not-finite": "Check the quantizer's calibration: the original computes NaN or Inf here too.",
    "batched": "Store the stack in the model, and let each index pick one matrix of it.",
    "unknown-rank": "Declare the shapes of the model's inputs; their sizes may be symbolic.",
    "unsupported-consumer": "Only a matrix product, a pointwise Conv and a Gather of a matrix have a low-bit "
    "form. For any other reader the weight is best left as it is.",
    "unsupported-type": "Export with float32, float16 or bfloat16 activations.",
    "cannot-evaluate": "Fold that node to a constant in the exporter, or spell it with standard operators.",
    "too-large": "Check the node's shape input; if it is meant, store the tensor rather than compute it.",
    "input-layout": "Store the weight in the model, or feed it in the fused operator's own layout.",
    "target": "Choose another --target or --runtime-version; `onnx-fuser targets` shows what each takes.",
    "proof-failed": "Remove the step that rounds, overflows or wraps the weight, such as a narrowing Cast.",
}


def advice(code: Code, weight: Step) -> str:
    """`weight` is the step whose result the reader takes."""
    if code == "unsupported-consumer" and "int" in (weight.dtype or ""):
        return "Dequantize the weight first, and read it with a matrix product, a pointwise Conv or a Gather."
    return _ADVICE[code]
