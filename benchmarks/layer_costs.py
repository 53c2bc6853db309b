"""The costs of the layer operators in the two CPU profiles: `python -m benchmarks.layer_costs`.

A stack of one spelled-out layer part, in SmolLM2's sizes, is fused for a profile that lists one operator
alone, so the time includes the nodes that are written around it. A cost is that time over the spelled-out
one. onnxruntime's own fusions are off, as they recognise only a few spellings. They are on for a
convolution, as only they choose the kernel for images.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from importlib import resources
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import fuser
from benchmarks.measuring import print_table

LAYERS = 8
WORKLOADS = {"1 token after 64": (1, 64), "1 token after 2,048": (1, 2048), "256 tokens": (256, 0)}
CONSTANTS = f"""float one = {{1}}, float half = {{0.5}}, float root = {{1.4142135}}, float tiny = {{1e-5}},
    float cube = {{0.044715}}, float slope = {{0.7978846}}, float scale = {{0.125}}, float two = {{2}},
    float[576] gain = {{{", ".join(["1.5"] * 576)}}}, int64[1] last = {{-1}}, int64[1] third = {{2}},
    int64[1] at0 = {{0}}, int64[1] at32 = {{32}}, int64[1] at64 = {{64}}, int64[1] at192 = {{192}},
    int64[4] heads = {{0, 0, -1, 64}}, int64[3] flat = {{0, 0, 576}}, int64[5] group = {{1, 1, 3, 1, 1}},
    int64[4] repeated = {{0, 9, -1, 64}}, int64[1] tail = {{-3}}, int64[1] end = {{{2**63 - 1}}},
    int64[1] at9 = {{9}}, float[9] rates = {{{", ".join(["-0.5"] * 9)}}},
    float[576,1,4] taps = {{{", ".join(["0.25"] * 576 * 4)}}}"""

# Each body computes `y#` from `x#`, where # is the layer's number.
DIVIDE = """p# = Pow(c#, two)  v# = ReduceMean(p#, last)  e# = Add(v#, tiny)  r# = Sqrt(e#)
    n# = Div(c#, r#)  y# = Mul(n#, gain)"""
PARTS = {
    "attention": """a# = Reshape(x#, heads)  q# = Transpose<perm=[0,2,1,3]>(a#)
        b# = Slice(x#, at0, at192, last)  c# = Reshape(b#, heads)  k# = Transpose<perm=[0,2,1,3]>(c#)
        bv# = Neg(b#)  cv# = Reshape(bv#, heads)  v# = Transpose<perm=[0,2,1,3]>(cv#)
        keys# = Concat<axis=2>(past_keys#, k#)  values# = Concat<axis=2>(past_values#, v#)
        d# = Unsqueeze(keys#, third)  e# = Expand(d#, group)  f# = Reshape(e#, repeated)
        g# = Unsqueeze(values#, third)  h# = Expand(g#, group)  i# = Reshape(h#, repeated)
        t# = Transpose<perm=[0,1,3,2]>(f#)  s# = MatMul(q#, t#)  u# = Mul(s#, scale)  m# = Add(u#, mask)
        p# = Softmax(m#)  o# = MatMul(p#, i#)  w# = Transpose<perm=[0,2,1,3]>(o#)  y# = Reshape(w#, flat)""",
    "attention without a cache": """a# = Reshape(x#, heads)  q# = Transpose<perm=[0,2,1,3]>(a#)
        b# = Neg(x#)  c# = Reshape(b#, heads)  t# = Transpose<perm=[0,2,3,1]>(c#)
        d# = Abs(x#)  e# = Reshape(d#, heads)  i# = Transpose<perm=[0,2,1,3]>(e#)
        s# = MatMul(q#, t#)  u# = Mul(s#, scale)  m# = Add(u#, padding)  p# = Softmax(m#)
        o# = MatMul(p#, i#)  w# = Transpose<perm=[0,2,1,3]>(o#)  y# = Reshape(w#, flat)""",
    "rotary": """h# = Reshape(x#, heads)  a# = Slice(h#, at0, at32, last)  b# = Slice(h#, at32, at64, last)
        n# = Neg(b#)  r# = Concat<axis=-1>(n#, a#)  c# = Mul(h#, cos)  s# = Mul(r#, sin)  t# = Add(c#, s#)
        y# = Reshape(t#, flat)""",
    "RMS norm": f"c# = Add(x#, x)  {DIVIDE}",
    "layer norm": f"t# = Add(x#, x)  m# = ReduceMean(t#, last)  c# = Sub(t#, m#)  {DIVIDE}",
    "SiLU": "a# = Add(x#, x)  s# = Sigmoid(a#)  y# = Mul(a#, s#)",
    "GELU": """a# = Add(x#, x)  d# = Div(a#, root)  e# = Erf(d#)  f# = Add(e#, one)  h# = Mul(a#, half)
        y# = Mul(h#, f#)""",
    "GELU by tanh": """a# = Add(x#, x)  b# = Mul(a#, a#)  c# = Mul(b#, a#)  d# = Mul(c#, cube)
        e# = Add(a#, d#)  f# = Mul(e#, slope)  t# = Tanh(f#)  g# = Add(t#, one)  h# = Mul(a#, half)
        y# = Mul(h#, g#)""",
    "recurrence": """a# = Tanh(x#)  d# = Slice(a#, at0, at9, last)
        y#, s# = ai.fuser.Recurrence<heads=9, key_heads=9, key_size=64, value_size=64, delta=1, unit_key=1,
            softplus=1, beta_sigmoid=1>(a#, a#, a#, state, d#, d#, "", "", "", rates)""",
    "convolution": """a# = Add(x#, x)  t# = Transpose<perm=[0,2,1]>(a#)  j# = Concat<axis=2>(old#, t#)
        new# = Slice(j#, tail, end, third)  c# = Conv<group=576>(j#, taps)
        y# = Transpose<perm=[0,2,1]>(c#)""",
}
OPERATORS = {
    "attention": ("Softmax", "MultiHeadAttention", "TiledAttention"),
    "attention without a cache": ("MultiHeadAttention", "TiledAttention"),
    "rotary": ("RotaryEmbedding", "Rotary"),
    "RMS norm": ("SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization", "Norm"),
    "layer norm": ("LayerNormalization", "SkipLayerNormalization", "Norm"),
    "SiLU": ("QuickGelu", "Activation"),
    "GELU": ("Gelu", "Activation"),
    "GELU by tanh": ("FastGelu", "Activation"),
    "recurrence": ("LinearAttention", "Recurrence"),
    "convolution": ("Conv", "CausalConvWithState", "ShortConvolution"),
}
OURS = ("TiledAttention", "Rotary", "Norm", "Activation", "Recurrence", "ShortConvolution")


def stack(body: str) -> onnx.ModelProto:
    caches = [f"{kind}{layer}" for layer in range(LAYERS) for kind in ("keys", "values") if "past_" in body]
    inputs = "".join(f", float[1,3,past,64] past_{name}" for name in caches)
    outputs = "".join(f", float[1,3,total,64] {name}" for name in caches)
    for layer in range(LAYERS if "old#" in body else 0):
        inputs, outputs = f"{inputs}, float[1,576,3] old{layer}", f"{outputs}, float[1,576,3] new{layer}"
    layers = (body.replace("x#", f"y{n - 1}" if n else "x").replace("#", str(n)) for n in range(LAYERS))
    return onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1, "ai.fuser": 1]> stack (
            float[1,tokens,576] x, float[1,9,64,64] state,
            float[1,1,tokens,total] mask, float[1,tokens,1,32] angles{inputs})
            => (float[1,tokens,576] y{LAYERS - 1}{outputs}) <{CONSTANTS}> {{
            mean = ReduceMean(angles, last)  padding = Transpose<perm=[0,2,3,1]>(mean)
            both = Concat<axis=-1>(angles, angles)  cos = Cos(both)  sin = Sin(both)  {" ".join(layers)} }}"""
    )


def spelled(body: str) -> onnx.ModelProto:
    """A part that is given as one of our nodes is spelled as `unfuse` does it."""
    model = fuser.unfuse(stack(body)).model
    assert isinstance(model, onnx.ModelProto)
    return model


def written_with(operator: str, body: str) -> onnx.ModelProto:
    if operator.startswith("Skip"):  # `fuse` never writes these.
        return stack(f"y# = com.microsoft.{operator}(x#, x, gain)")
    target = "fuser" if operator in OURS else "onnxruntime"
    shipped = (resources.files("fuser.targets") / "profiles" / f"{target}.toml").read_text()
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder) / "alone.toml"
        profile.write_text(f'{shipped.split("[operators.")[0]}[operators.{operator}]\ndtypes = ["float32"]')
        result = fuser.fuse(stack(body), target=profile)
    if sum(layer.status == "fused" or "ai.fuser" in body for layer in result.report.layers) != LAYERS:
        raise SystemExit(f"{operator} was not written: {result.report.layers[:1]}")
    assert isinstance(result.model, onnx.ModelProto)
    return result.model


def opened(model: onnx.ModelProto, threads: int, *, optimize: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.register_custom_ops_library(fuser.ops_library_path())
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def costs(
    sessions: list[onnxruntime.InferenceSession], tokens: int, past: int, rounds: int
) -> Iterator[float]:
    """Of each session after the first, over the first."""
    sizes, random = {"tokens": tokens, "past": past, "total": past + tokens}, np.random.default_rng(0)
    arrays = {
        value.name: random.standard_normal([sizes.get(size, size) for size in value.shape], np.float32)
        for value in sessions[0].get_inputs()
    }
    arrays["mask"][...] = np.where(np.tri(tokens, past + tokens, past), 0, np.finfo(np.float32).min)
    feed = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
    seconds = np.empty((rounds, len(sessions)))
    for turn, index in np.ndindex(seconds.shape):
        run = partial(sessions[index].run_with_ort_values, None, feed)
        run()
        start = time.perf_counter()
        run()
        seconds[turn, index] = time.perf_counter() - start
    return (statistics.median(column / seconds[:, 0]) for column in seconds.T[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=41)
    args = parser.parse_args()
    rows = []
    for part, body in PARTS.items():
        models = [spelled(body), *(written_with(operator, body) for operator in OPERATORS[part])]
        sessions = [opened(model, args.threads, optimize=part == "convolution") for model in models]
        columns = (costs(sessions, *sizes, args.rounds) for sizes in WORKLOADS.values())
        for operator, *found in zip(OPERATORS[part], *columns, strict=True):
            rows.append([part, operator, *(f"{x:.2f}" for x in (*found, statistics.geometric_mean(found)))])
    print_table(["part", "operator", *WORKLOADS, "cost"], rows)


if __name__ == "__main__":
    main()
