"""Spellings of what lies between an attention's two products: masks, biases and the softmax."""

import numpy as np


def lowest(x):
    return float(np.finfo(x.dtype).min)


def _added(keep, like, fill):
    return keep.where(like.g.constant(0, like.dtype), fill)


def _filled(s, fill):
    value = s.g.constant(fill, s.dtype)
    return value.Expand(s.Shape(dtype="int64"))


# Each takes the scores, the keys that a query may see by padding, and those that it may see by position.
MASKS = {
    "added": lambda s, pad, order: s + _added(pad.And(order), s, lowest(s)),
    "none": lambda s, pad, order: s,
    "infinite": lambda s, pad, order: _added(pad.And(order), s, -np.inf) + s,
    "bert": lambda s, pad, order: s + (1.0 - pad.to(s.dtype)) * -10000.0,
    "subtracted": lambda s, pad, order: s - 3e4 * pad.Not().to(s.dtype),
    "selected": lambda s, pad, order: pad.And(order).where(s, lowest(s)),
    "masked_fill": lambda s, pad, order: pad.Not().where(-np.inf, s),
    "small_fill": lambda s, pad, order: order.And(pad).where(s, _filled(s, -1e4)),
    "zero_fill": lambda s, pad, order: pad.where(s, 0.0),
    "two_selections": lambda s, pad, order: pad.where(order.where(s, -np.inf), -1e4),
    "selected_then_added": lambda s, pad, order: order.where(s, lowest(s)) + _added(pad, s, lowest(s)),
    "small_fill_then_added": lambda s, pad, order: order.where(s, -1e4) + _added(pad, s, -1e4),
    "added_then_selected": lambda s, pad, order: pad.where(s + _added(order, s, lowest(s)), lowest(s)),
    "two_added": lambda s, pad, order: s + _added(order, s, lowest(s)) + _added(pad, s, lowest(s)),
    "summed": lambda s, pad, order: s.Sum(_added(order, s, -np.inf), _added(pad, s, lowest(s))),
    "floored": lambda s, pad, order: (s + _added(pad.And(order), s, lowest(s))).Max(lowest(s)),
    "multiplied": lambda s, pad, order: s * order.to(s.dtype) - 1e4 * (1.0 - order.to(s.dtype)),
}


def _shifted(s):
    return s - s.reduce("Max")


def _normalized(e):
    return e / e.reduce("Sum")


def _by_jax(s, rank):
    def spread(statistic):
        return statistic.reshape(*(s.size(axis) for axis in range(rank - 1)), 1)

    e = (s - spread(s.reduce("Max", keep=0).Max(-np.inf))).Exp()
    return e / e.reduce("Sum", keep=0).unsqueeze(rank - 1).Expand(s.Shape(dtype="int64"))


def _flattened(s, rank):
    return s.Flatten(axis=rank - 1).Softmax(axis=1).Reshape(s.Shape(dtype="int64"))


def _finite(p, pad):
    zero = p.g.constant(0, "int64").CastLike(p, dtype=p.dtype) if p.g.opset >= 15 else 0.0
    p = p.test("IsNaN").where(zero, p)
    for sign, op in ((-1, "Greater"), (1, "Less")):
        p = p.to("float32").test("IsInf").And(p.test(op, 0)).where(sign * lowest(p), p)
    return p


SOFTMAXES = {
    "softmax": lambda s, rank: s.Softmax(axis=-1),
    "float32": lambda s, rank: s.to("float32").Softmax(axis=rank - 1).to(s.dtype),
    "shifted": lambda s, rank: _shifted(s).Softmax(axis=-1),
    "spelled": lambda s, rank: _normalized(_shifted(s).Exp()),
    "reciprocal": lambda s, rank: (lambda e: e.reduce("Sum").Reciprocal() * e)(_shifted(s).Exp()),
    "jax": _by_jax,
    "flattened": _flattened,
    "log": lambda s, rank: s.LogSoftmax(axis=-1).Exp(),
    "unshifted": lambda s, rank: _normalized(s.to("float32").Exp()).to(s.dtype),
}
# Each takes the probabilities, and the keys that a query may see by padding.
AFTERWARDS = {
    "nothing": lambda p, pad: p,
    "guard": lambda p, pad: p.test("IsNaN").where(0.0, p),
    "guard_by_equal": lambda p, pad: p.test("Equal", p).where(p, 0.0),
    "dropout": lambda p, pad: p.Dropout().Identity(),
    "guard_by_unequal": lambda p, pad: p.test("Equal", p).Not().where(0.0, p),
    "nan_to_num": _finite,
    "factor": lambda p, pad: p * 0.5,
}
CHOICES = {"mask": list(MASKS), "softmax": list(SOFTMAXES), "afterwards": list(AFTERWARDS)}

# Each takes the place of the softmax.
LOOK_ALIKES = {
    "over_queries": lambda s, rank: s.Softmax(axis=-2),
    "over_heads": lambda s, rank: s.Softmax(axis=1),
    "clipped_scores": lambda s, rank: s.Clip(-1.0, 1.0).Softmax(axis=-1),
    "floored_scores": lambda s, rank: s.Max(-2.0).Softmax(axis=-1),
    "capped_after_the_mask": lambda s, rank: (s.Tanh() * 3.0).Softmax(axis=-1),
    "clipped_probabilities": lambda s, rank: s.Softmax(axis=-1).Clip(0.05, 0.9),
    "probabilities_are_an_output": lambda s, rank: (lambda p: s.g.output(p) or p)(s.Softmax(axis=-1)),
    "scores_are_an_output": lambda s, rank: s.g.output(s) or s.Softmax(axis=-1),
    "scaled_for_each_key": lambda s, rank: (s * s.reduce("Max", 2).Tanh()).Softmax(axis=-1),
    "small_ones_dropped": lambda s, rank: (lambda p: p.test("Less", 0.01).where(0.0, p))(s.Softmax(axis=-1)),
    "one_more_below": lambda s, rank: (lambda e: e / (e.reduce("Sum") + 1.0))(_shifted(s).Exp()),
    "shifted_by_columns": lambda s, rank: (s - s.reduce("Max", -2)).Softmax(axis=-1),
    "summed_by_columns": lambda s, rank: (lambda e: e / (e.reduce("Sum", -2) + 1.0))(_shifted(s).Exp()),
    "guarded_with_one": lambda s, rank: (lambda p: p.test("IsNaN").where(1.0, p))(s.Softmax(axis=-1)),
}
