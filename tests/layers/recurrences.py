"""Recurrences in many spellings. The first choice of each kind is the usual one."""

from types import SimpleNamespace

import numpy as np

from fuser.formats import DOMAIN
from tests.layers.building import Expressions

CHOICES = {
    "rule": ["delta", "mamba", "linear"],
    "loop": ["step", "scan", "scan_of_axis_1", "unrolled"],
    "layout": ["keys_first", "values_first"],
    "products": ["sums", "MatMul", "Einsum"],
    "decay": [
        "softplus",
        "threshold",
        "log1p",
        "clipped",
        "channels",
        "given",
        "sigmoid",
        "constant",
        "none",
    ],
    "beta": ["sigmoid", "doubled", "given", "on_keys"],
    "unit": ["rsqrt", "floor", "LpNormalization", "none"],
    "groups": ["expanded", "tiled", "none"],
    "ending": ["norm_then_gate", "gate_then_norm", "grouped", "over_all", "sigmoid", "gate", "none"],
    "dtype": ["float32", "float16"],
    "opset": [17, 12, 21],
    "sizes": ["open", "fixed"],
}
HEADS, KEYS, VALUES, WIDTH = 4, 6, 10, 16


def recurrence(*, edit=lambda name, value: value, **choices):
    """A model of one layer. `edit` may change, or also read, the values that are named to it."""
    how = SimpleNamespace(**{kind: options[0] for kind, options in CHOICES.items()} | choices, edit=edit)
    g = Expressions(how.dtype, how.opset, how.sizes)
    is_step = how.loop in ("step", "unrolled")
    x = g.input("x", "batch", 1 if is_step else "tokens", WIDTH)
    past = g.input("state", "batch", HEADS, *(KEYS, VALUES)[:: 1 if how.layout == "keys_first" else -1])

    def projected(heads, size):
        return g.linear(x, WIDTH, heads * size).reshape(0, 0, heads, size).to("float32")

    key_heads = HEADS if how.groups == "none" else 2
    q, k = (_repeated(how, _unit(how, projected(key_heads, KEYS))) for _ in range(2))
    v = projected(HEADS, VALUES)
    step, decay = _decay(g, how, projected(HEADS, KEYS if how.decay == "channels" else 1))
    rate = _beta(how, projected(HEADS, 1)) if how.rule == "delta" else step if how.rule == "mamba" else None
    token = {"q": q * 0.4, "k": k, "v": v, "decay": decay, "rate": rate}
    y, present = _looped(g, how, past.to("float32"), {name: x for name, x in token.items() if x})
    y = y + v * g.noise(HEADS, 1) if how.rule == "mamba" else y
    y = _ending(g, how, edit("y", y), projected(HEADS, VALUES))
    g.output(
        g.linear(y.reshape(0, 0, HEADS * VALUES).to(how.dtype), HEADS * VALUES, WIDTH), present.to(how.dtype)
    )
    return g.model()


def _unit(how, x):
    return {
        "rsqrt": lambda: x * ((x * x).reduce("Sum") + 1e-3).Sqrt().Reciprocal(),
        "floor": lambda: x / x.reduce("L2").Max(0.1),
        "LpNormalization": lambda: x.LpNormalization(axis=-1),
        "none": lambda: (x * 0.2).Tanh() * 0.4,
    }[how.unit]()


def _repeated(how, x):
    if how.groups == "expanded":
        return x.unsqueeze(3).expand(1, 1, 1, 2, 1).reshape(0, 0, HEADS, KEYS)
    return x.Tile(x.g.shape(1, 1, 2, 1)) if how.groups == "tiled" else x


def _decay(g, how, x):
    """The step, and the logarithm or the logit of the decay."""
    biased = x + g.noise(HEADS, KEYS if how.decay == "channels" else 1)
    step = {
        "threshold": lambda: biased.test("Greater", 20).where(biased, biased.Softplus()),
        "log1p": lambda: (1 + biased.Exp()).Log(),
        "clipped": lambda: biased.Softplus().Clip(0.3, 1.5),
    }.get(how.decay, biased.Softplus)()
    step = how.edit("step", step)
    if how.decay in ("constant", "none"):
        return step, None
    if how.decay == "sigmoid":
        return step, x
    decay = -x.Abs() if how.decay == "given" else step * -g.constant(g.noise(HEADS, 1), "float32").Exp()
    return step, decay


def _beta(how, x):
    return {"doubled": lambda: x.Sigmoid() * 2, "given": lambda: x.Tanh().Abs()}.get(how.beta, x.Sigmoid)()


def _step(how, state, q, k, v, decay=None, rate=None):
    """The vectors are [batch, heads, size]."""
    key_axis, value_axis = (2, 3) if how.layout == "keys_first" else (3, 2)
    letters = "bhkv" if key_axis == 2 else "bhvk"

    def read(vector):
        if how.products == "Einsum":
            return state.Einsum(vector, equation=f"{letters},bhk->bhv")
        if how.products == "sums":
            return (state * vector.unsqueeze(value_axis)).reduce("Sum", key_axis, keep=0)
        return (vector.unsqueeze(2) @ state if key_axis == 2 else state @ vector.unsqueeze(3)).squeeze(
            key_axis
        )

    if decay:
        state = state * (decay.Sigmoid() if how.decay == "sigmoid" else decay.Exp()).unsqueeze(value_axis)
    elif how.decay == "constant":
        state = state * np.linspace(0.5, 0.9, HEADS).reshape(HEADS, 1, 1)
    state = how.edit("decayed", state)
    update = how.edit("update", v - read(k)) if how.rule == "delta" else v
    if rate:
        k, update = (k * rate, update) if how.beta == "on_keys" else (k, rate * update)
    if how.products == "Einsum":
        added = k.Einsum(update, equation=f"bhk,bhv->{letters}")
    else:
        pair = (k.unsqueeze(value_axis), update.unsqueeze(key_axis))[:: 1 if key_axis == 2 else -1]
        added = pair[0] * pair[1] if how.products == "sums" else pair[0] @ pair[1]
    state = how.edit("added", added) + state
    return read(q), state


def _looped(g, how, past, token):
    """The token's parts, and the result, are [batch, tokens, heads, size]."""
    if how.loop == "step":
        y, present = _step(how, past, **{name: x.squeeze(1) for name, x in token.items()})
        return y.unsqueeze(1), present
    if how.loop == "unrolled":
        y, present = _step(how, past, **{name: x.take(1, 0) for name, x in token.items()})
        shape = token["v"].Shape(dtype="int64")
        places = g.constant(0, "int64").Expand(shape)
        return g.constant(0, "float32").Expand(shape).ScatterElements(places, y.unsqueeze(1), axis=1), present
    if how.loop == "node":
        return _as_node(how, past, **token)
    body = g.body("float32")
    state = body.input("carried", None, None, None, None)
    body.output(*_step(how, state, **{name: body.input(name, None, None, None) for name in token})[::-1])
    attrs = {"body": body.graph(), "num_scan_inputs": len(token), "outputs": 2}
    if how.loop == "scan":
        present, y = past.Scan(*(x.permute(1, 0, 2, 3) for x in token.values()), **attrs)
        return y.permute(1, 0, 2, 3), present
    directions = {"scan_input_directions": [1] * len(token)} if how.loop == "backwards" else {}
    axes = {"scan_input_axes": [1] * len(token), "scan_output_axes": [1]}
    return past.Scan(*token.values(), **attrs, **axes, **directions)[::-1]


def _as_node(how, past, q, k, v, decay, rate):
    """Our own operator, with nothing taken in."""
    is_delta = how.rule == "delta"
    rows = [(q, KEYS), (k, KEYS), (v if is_delta else rate * v, VALUES), (decay, 1), *[(rate, 1)] * is_delta]
    q, k, v, *gates = (x.reshape(0, 0, HEADS * size) for x, size in rows)
    sizes = {"heads": HEADS, "key_heads": HEADS, "key_size": KEYS, "value_size": VALUES}
    y, present = q.Recurrence(k, v, past, *gates, domain=DOMAIN, outputs=2, delta=int(is_delta), **sizes)
    return y.reshape(0, 0, HEADS, VALUES), present


def _ending(g, how, y, z):
    gate = z.Sigmoid() if how.ending == "sigmoid" else z * z.Sigmoid()
    size = VALUES * {"grouped": 2, "over_all": HEADS}.get(how.ending, 1)

    def normed(x):
        x = x.reshape(0, 0, HEADS * VALUES // size, size)
        x = x / (x.Pow(2).reduce("Mean") + 1e-3).Sqrt()
        return x.reshape(0, 0, HEADS, VALUES) * g.noise(HEADS, VALUES)

    if how.ending in ("none", "gate"):
        return y if how.ending == "none" else y * gate
    return gate * normed(y) if how.ending in ("norm_then_gate", "sigmoid") else normed(y * gate)
