"""Spellings of activations, plain and gated, and functions that only come near them."""

from math import pi, sqrt

from tests.layers.norms import WIDTH

INNER = 16
ROOT = sqrt(2 / pi)

# Each starts with the name that a report gives it.
CURVES = {
    "SiLU": lambda x: x * x.Sigmoid(),
    "SiLU: divided": lambda x: x / (1.0 + (-x).Exp()),
    "SiLU: tanh": lambda x: 0.5 * x * ((x * 0.5).Tanh() + 1.0),
    "SiLU: quick": lambda x: (x * 1.702).Sigmoid() * x,
    "SiLU: float32": lambda x: (lambda wide: wide * wide.Sigmoid())(x.to("float32")).to(x.dtype),
    "GELU": lambda x: x * ((x / sqrt(2)).Erf() + 1.0) * 0.5,
    "GELU: half first": lambda x: (0.5 * x) * (1.0 + (x * sqrt(0.5)).Erf()),
    "GELU: erfc": lambda x: 0.5 * x * (1.0 - (-x * sqrt(0.5)).Erf()),
    "GELU: sum": lambda x: x * x.g.op("Sum", 0.5, 0.5 * (x / sqrt(2)).Erf()),
    "GELU by tanh": lambda x: 0.5 * x * (1.0 + (ROOT * (x + 0.044715 * x.Pow(3))).Tanh()),
    "GELU by tanh: fast": lambda x: 0.5 * x * (1.0 + (x * 0.7978845608 * (1.0 + 0.044715 * x * x)).Tanh()),
    "GELU by tanh: sigmoid": lambda x: x * (2 * ROOT * (x + x * x * x * 0.044715)).Sigmoid(),
    "ReLU": lambda x: x.Relu(),
    "ReLU: max": lambda x: x.g.op("Max", 0.0, x),
    "ReLU: where": lambda x: x.test("Less", 0).where(0.0, x),
    "ReLU: clip": lambda x: x.Clip(0.0),
    "squared ReLU": lambda x: x.Relu().Pow(2),
    "squared ReLU: product": lambda x: x.Relu() * x,
}
LOOK_ALIKES = {
    "relu6": lambda x: x.Clip(0.0, 6.0),
    "leaky": lambda x: x.Max(x * 0.01),
    "mish": lambda x: x * x.Softplus().Tanh(),
    "hard_swish": lambda x: x * (x + 3.0).Clip(0.0, 6.0) / 6.0,
    "shifted": lambda x: x * (x + 0.1).Sigmoid(),
    "clipped_argument": lambda x: x * x.Clip(-2.0, 2.0).Sigmoid(),
    "other_cubic": lambda x: 0.5 * x * (1.0 + (ROOT * (x + 0.08 * x.Pow(3))).Tanh()),
    "slope_per_feature": lambda x: x * (x * x.g.noise(INNER)).Sigmoid(),
    "zero_for_nan": lambda x: x.test("Greater", 0).where(x, 0.0),
    "threshold": lambda x: x.test("Greater", 0.25).where(x, 0.0),
}
GATES = ["projections", "none", "up_first", "split", "split_swapped", "slices", "interleaved"]
CHOICES = {"curve": list(CURVES), "gate": GATES}


def feed_forward(x, spelling):
    g, curve, gate = x.g, (CURVES | LOOK_ALIKES)[spelling.curve], spelling.gate
    if gate in ("none", "projections", "up_first"):
        y = curve(g.linear(x, WIDTH, INNER) + g.noise(INNER))
        if gate != "none":
            y = y * g.linear(x, WIDTH, INNER) if gate == "projections" else g.linear(x, WIDTH, INNER) * y
        return g.linear(y, INNER, WIDTH)
    both = g.linear(x, WIDTH, 2 * INNER)
    if gate == "slices":
        first, second = both.cut(-1, 0, INNER), both.cut(2, -INNER)
    elif gate == "interleaved":
        first, second = both.cut(-1, 0, step=2), both.cut(-1, 1, step=2)
    else:
        first, second = both.split(-1, INNER, INNER)[:: 1 if gate == "split" else -1]
    return g.linear(curve(first) * second, INNER, WIDTH)
