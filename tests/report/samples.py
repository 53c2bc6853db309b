"""Reports made directly, so that their forms are tested apart from the fusion."""

from dataclasses import replace

from fuser.report.summary import PrintableReport
from fuser.results.report import Loss, Matrix, Reason, Step, Storage, WeightReport
from fuser.results.runs import Distance

PROJECTIONS = {
    **{f"self_attn.{name}_proj": (4096, 4096) for name in "qkvo"},
    "mlp.gate_proj": (4096, 11008),
    "mlp.up_proj": (4096, 11008),
    "mlp.down_proj": (11008, 4096),
}
HOSTILE = (
    "[bold red]x[/] :smile: \x1b[2J\x9b\u202e\n</code><script>document.title='run'</script><img src=x \"'&lt;"
)


def fused(name, k, n):
    links = [
        ("Initializer", "uint8", (n, k // 2)),
        ("BitwiseAnd", "uint8", (n, k // 2)),
        ("Unsqueeze", "uint8", (n, k // 2, 1)),
        ("Concat", "uint8", (n, k // 2, 2)),
        ("Reshape", "uint8", (n, k)),
        ("DequantizeLinear", "float32", (n, k)),
        ("Transpose", "float32", (k, n)),
        ("MatMul", "float32", ("batch", None, n)),
    ]
    chain = tuple(Step(op, f"{name}/{op}", dtype, shape) for op, dtype, shape in links)
    result = Step("Initializer", name, "uint8", (n, k // 32, 16)), replace(chain[-1], op="MatMulNBits")
    size = n * k * 41 // 64
    return WeightReport(
        *(name, chain[-1].name, "MatMul", "fused", chain, result, k, n, 4, 32, "integer", size, size),
        proof="bit-exact",
        accuracy="exact",
        values=k * n,
    )


def left(weight, before=0):
    """`weight` with a Tanh in its chain, after `before` more steps."""
    *start, transpose, product = weight.chain
    fault = replace(start[-1], op="Tanh", name=f"{weight.name}/Tanh")
    padding = [replace(start[-1], op="Identity", name="")] * before
    message = f"Tanh {fault.name!r} is not linear, so the weight is no longer codes times a scale"
    return replace(
        weight,
        status="left",
        chain=(*start, *padding, fault, *padding, transpose, product),
        result=(),
        proof=None,
        reason=Reason("non-linear", fault.name, message, "Apply the step before quantizing."),
    )


def report(*weights, **fields):
    done = sum(weight.status == "fused" for weight in weights)
    before = {step.op: len(weights) for step in weights[0].chain[1:]} if weights else {}
    after = {op: count - done for op, count in before.items() if count > done}
    after |= {"MatMulNBits": done} if done else {}
    sizes = sum(weight.bytes_before for weight in weights), sum(weight.bytes_after for weight in weights)
    made = PrintableReport("models/llama.onnx", None, "onnxruntime", None, weights, before, after, *sizes)
    return replace(made, **fields)


def llama(refused=()):
    """Llama-2-7B's 225 weights. The down projections of the layers in `refused` are left."""
    weights = []
    for layer in range(32):
        for name, shape in PROJECTIONS.items():
            weight = fused(f"model.layers.{layer}.{name}.weight", *shape)
            weights.append(left(weight) if layer in refused and "down" in name else weight)
    return report(*weights, fused("lm_head.weight", 4096, 32000), runtime_version="onnxruntime 1.24")


def calibrated(**fields):
    """Five float32 matrices in a mix of widths, each with half a bit of scales a value."""
    weights = []
    for name, bits, share in (
        ("a", 3, 5),
        ("b", 3, 10),
        ("onnx::MatMul_7", 8, 40),
        ("c", 5, 15),
        ("d", 6, 30),
    ):
        weight = replace(
            fused(name, 64, 8), bytes_before=2048, bytes_after=64 * bits + 32, node="/mlp/MatMul"
        )
        weights.append(replace(weight, bits=bits, from_float="quantized", error=0.1, loss_share=share / 100))
    loss = Loss("self", 2048, (Distance("logits", 0.039, 0.91),))
    return report(*weights, **{"bits": 5.5, "calibration": "self", "loss": loss} | fields)


def hostile():
    """Every string that a model or a path can set is hostile."""
    weight = left(fused(HOSTILE, 64, 8))
    step = Step(HOSTILE, HOSTILE, HOSTILE, (HOSTILE,))
    weight = replace(weight, chain=(step, *weight.chain), consumer=HOSTILE, warnings=(HOSTILE,))
    operators = {HOSTILE: 1}
    made = report(
        weight, source=HOSTILE, output=HOSTILE, target=HOSTILE, notes=(HOSTILE,), operators_after=operators
    )
    matrices = tuple(Matrix(HOSTILE, "float32", (8, 8), 256, (HOSTILE,), HOSTILE, x) for x in (False, True))
    return replace(made, matrices=matrices, storage=Storage(0, 256, 256), library=HOSTILE)
