"""Blocks of experts, in the ways that exporters write them."""

from itertools import pairwise

import numpy as np

from tests.layers.building import Expressions

WIDTH, INNER = 32, 16


def silu(x):
    return x * x.Sigmoid()


def clamped(gate, up, limit=0.75):
    gate = gate.Min(limit)
    return (up.Clip(-limit, limit) + 1) * (gate * (gate * 1.702).Sigmoid())


GATINGS = {
    "swiglu": lambda gate, up: silu(gate) * up,
    "geglu": lambda gate, up: up * 0.5 * (gate * ((gate / 2**0.5).Erf() + 1)),
    "clamped": clamped,
    "relu2": lambda gate, up: gate.Relu() * gate.Relu(),
}


class Block:
    """`ids` is "top", "twice" for a router that may repeat an expert, or "given" for an input."""

    def __init__(self, count=5, chosen=2, gating="swiglu", pairs="apart", bias=False, ids="top", **settings):
        self.g = g = Expressions(**settings)
        self.count, self.chosen, self.pairs, self.bias = count, chosen, pairs, bias
        self.gating = GATINGS.get(gating, gating)
        self.given = g.input("x", "batch", "tokens", WIDTH)
        self.x = self.given.reshape(-1, WIDTH)
        self.scores = (self.x @ g.noise(WIDTH, count)).Softmax(axis=1)
        if ids == "given":
            self.ids = g.input("ids", "batch", "tokens", chosen, dtype="int64").reshape(-1, chosen)
            self.weights = g.input("weights", "batch", "tokens", chosen).reshape(-1, chosen)
        elif ids == "twice":
            picks = [(self.x @ g.noise(WIDTH, count)).ArgMax(axis=1, dtype="int64") for _ in range(chosen)]
            self.ids = picks[0].join(1, *picks[1:])
            self.weights = self.scores.GatherElements(self.ids, axis=1)
        else:
            self.weights, self.ids = top(self.scores, chosen)

    def stack(self, rows, columns):
        """[experts, rows, columns]"""
        if self.g.weights == "float":
            return self.g.constant(self.g.noise(self.count, rows, columns) / rows**0.5)
        codes = self.g.constant((self.g.noise(self.count, rows, columns) * 3).clip(-8, 7), "int8")
        return codes.to(self.g.dtype) * ((1 + self.g.noise(self.count, 1, columns) ** 2) / 5 / rows**0.5)

    def mlp(self, x, product, bias, before_down=lambda inner: inner):
        """`product` and `bias` are given the sizes, and stand for each row's own expert."""

        def linear(x, rows, columns):
            return product(x, rows, columns) + bias(columns) if self.bias else product(x, rows, columns)

        if self.pairs == "apart":
            gate, up = linear(x, WIDTH, INNER), linear(x, WIDTH, INNER)
        elif (both := linear(x, WIDTH, 2 * INNER)) and self.pairs == "halves":
            up, gate = both.split(-1, INNER, INNER)
        else:
            gate, up = both.cut(-1, 0, step=2), both.cut(-1, 1, step=2)
        return linear(before_down(self.gating(gate, up)), INNER, WIDTH)

    def own_mlp(self, x, **more):
        return self.mlp(x, self.g.linear, self.g.noise, **more)

    def picked_bias(self, ids):
        return lambda columns: self.g.constant(self.g.noise(self.count, columns)).Gather(ids)

    def weight_of(self, expert):
        return (self.weights * self.ids.test("Equal", expert).to(self.g.dtype)).reduce("Sum")

    def scattered(self, fill=0):
        return (
            self.g.constant(fill)
            .Expand(self.scores.Shape(dtype="int64"))
            .ScatterElements(self.ids, self.weights, axis=1)
        )

    def model(self, y, *more):
        self.g.output(y.Reshape(self.given.Shape(dtype="int64")), *more)
        return self.g.model()


def top(x, count, **attrs):
    values, places = x.TopK(x.g.shape(count), outputs=2, **attrs)
    return values, type(places)(x.g, places.name, "int64")


def total(parts):
    first, *others = parts
    return sum(others, first)


def masked(b):
    return total(b.own_mlp(b.x) * b.weight_of(expert) for expert in range(b.count))


def batched(b, weights=None):
    rows = b.x.Tile(b.g.shape(b.count, 1)).reshape(b.count, -1, WIDTH)
    y = b.mlp(rows, lambda x, *sizes: x @ b.stack(*sizes), lambda n: b.g.noise(b.count, 1, n))
    return (y * (weights or b.scattered()).permute(1, 0).unsqueeze(2)).reduce("Sum", 0, keep=0)


def gathered(b):
    ids = b.ids.unsqueeze(2)
    y = b.mlp(b.x.unsqueeze(1, 2), lambda x, *sizes: x @ b.stack(*sizes).Gather(b.ids), b.picked_bias(ids))
    return (b.weights.unsqueeze(1) @ y.squeeze(2)).squeeze(1)


def sorted_rows(b):
    g, flat = b.g, b.ids.reshape(-1)
    ids, order = top(flat, flat.Shape(dtype="int64"), largest=0)
    counts = ids.unsqueeze(1).test("Equal", np.arange(b.count)).to("int64").reduce("Sum", 0, keep=0)
    ends = [g.shape(0), *counts.CumSum(0).split(0, *[1] * b.count)]

    def product(x, *sizes):
        groups = (x.Gather(g.count(start, end)) for start, end in pairwise(ends))
        return g.op("Concat", *(g.linear(rows, *sizes) for rows in groups), axis=0)

    y = b.mlp(b.x.Gather(order / b.chosen), product, b.picked_bias(ids))
    y = g.constant(0).Expand(y.Shape(dtype="int64")).ScatterND(order.unsqueeze(1), y)
    return (y.reshape(-1, b.chosen, WIDTH) * b.weights.unsqueeze(2)).reduce("Sum", 1, keep=0)


def looped(b, capacity=None):
    zeros, parts = b.g.constant(0).Expand(b.x.Shape(dtype="int64")), []
    for expert in range(b.count):
        places = b.ids.reshape(-1).test("Equal", expert).NonZero(dtype="int64").squeeze(0)
        places = places.cut(0, 0, capacity) if capacity else places
        tokens = places / b.chosen
        y = b.own_mlp(b.x.Gather(tokens)) * b.weights.reshape(-1, 1).Gather(places)
        parts.append(zeros.ScatterElements(tokens.unsqueeze(1).Expand(y.Shape(dtype="int64")), y, axis=0))
    return total(parts)


SPELLINGS = {each.__name__: each for each in (masked, batched, gathered, sorted_rows, looped)}
