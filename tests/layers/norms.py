"""Spellings of RMS norm and layer norm, and things that only look like them."""

WIDTH = 24
EPSILON = 1e-4


def _mean(x):
    return x.reduce("Mean")


def _square(x):
    return _mean(x * x)


def _centred(x):
    return x - _mean(x)


def _by_moments(x):
    mean = _mean(x)
    return (x - mean) * (1.0 / ((_square(x) - mean * mean).Max(0.0) + EPSILON).Sqrt())


def _by_keras(x):
    mean = _mean(x)
    inverse = (_square(x - mean) + EPSILON).Sqrt().Reciprocal() * x.g.noise(WIDTH)
    return x * inverse + (x.g.noise(WIDTH) - mean * inverse)


def _by_pooling(x):
    centred = x - x.GlobalAveragePool()
    return centred / ((centred * centred).GlobalAveragePool() + EPSILON).Sqrt()


def _by_flax(x):
    def spread(statistic):
        return statistic.reshape(x.size(0), x.size(1), 1)

    mean = x.reduce("Sum", keep=0) / WIDTH
    variance = x.g.op("Max", 0.0, (x * x).reduce("Sum", keep=0) / WIDTH - mean * mean)
    return (x - spread(mean)) * (spread(variance) + EPSILON).Sqrt().Reciprocal()


def _by_deviation(x):
    count = x.size(-1).squeeze(0).to("float32").to(x.dtype)
    return _centred(x) / ((_square(_centred(x)) * count / (count - 1)).Sqrt() + EPSILON)


def _by_division(x):
    centred = _centred(x)
    return centred / (_mean(centred.Pow(2)) + EPSILON).Sqrt()


NORMS = {
    "rms": lambda x: x * (1.0 / (_mean(x.Pow(2)) + EPSILON).Sqrt()),
    "rms_power": lambda x: (EPSILON + _square(x)).Pow(-0.5) * x,
    "rms_sum": lambda x: x / ((x * x).reduce("Sum") / WIDTH + EPSILON).Sqrt(),
    "rms_sum_square": lambda x: x / (x.reduce("SumSquare") * (1 / WIDTH) + EPSILON).Sqrt(),
    "rms_lost_axis": lambda x: x / ((x * x).reduce("Mean", keep=0) + EPSILON).Sqrt().unsqueeze(-1),
    "rms_absolute": lambda x: x / (x.Abs().Pow(2).reduce("Sum").Pow(0.5) * WIDTH**-0.5 + EPSILON),
    "rms_einsum": lambda x: x / (x.Einsum(x, equation="...d,...d->...").unsqueeze(-1) + EPSILON).Sqrt(),
    "length": lambda x: x / (x.reduce("L2") * WIDTH**-0.5 + EPSILON),
    "normalize": lambda x: x / x.reduce("L2").Clip(0.1).Expand(x.Shape(dtype="int64")) * WIDTH**0.5,
    "layer": _by_division,
    "layer_centred_twice": lambda x: _centred(x) * (_square(_centred(x)) + EPSILON).Sqrt().Reciprocal(),
    "layer_moments": _by_moments,
    "layer_keras": _by_keras,
    "layer_pooling": _by_pooling,
    "layer_flax": _by_flax,
    "layer_deviation": _by_deviation,
}
GAINS = {
    "gain": lambda y: y.g.noise(WIDTH) * y,
    "none": lambda y: y,
    "gain_bias": lambda y: y * y.g.noise(1, 1, WIDTH) + y.g.noise(WIDTH),
    "one_plus": lambda y: y * (1.0 + y.g.constant(y.g.noise(WIDTH) / 4, y.dtype)),
    "bias": lambda y: y + y.g.noise(WIDTH),
    "scalar": lambda y: y * 1.5,
}
CHOICES = {"norm": list(NORMS), "gain": list(GAINS), "norm_type": ["own", "float32", "float32_with_gain"]}

LOOK_ALIKES = {
    "over_tokens": lambda x: x / ((x * x).reduce("Mean", 1) + EPSILON).Sqrt(),
    "over_two_axes": lambda x: x / ((x * x).reduce("Mean", 1, 2) + EPSILON).Sqrt(),
    "clipped_inside": lambda x: x / (_mean((x * x).Min(2.0)) + EPSILON).Sqrt(),
    "clipped_divisor": lambda x: x / (_square(x) + EPSILON).Sqrt().Min(1.0),
    "fourth_power": lambda x: x / (_mean(x.Pow(4)) + EPSILON).Sqrt(),
    "absolute_result": lambda x: x.Abs() / (_square(x) + EPSILON).Sqrt(),
    "absolute_mean": lambda x: x / (_mean(x.Abs()) + EPSILON).Sqrt(),
    "of_another": lambda x: x / (_square(x.Tanh()) + EPSILON).Sqrt(),
    "centred_above_only": lambda x: _centred(x) / (_square(x) + EPSILON).Sqrt(),
    "centred_below_only": lambda x: x / (_square(_centred(x)) + EPSILON).Sqrt(),
    "weighted": lambda x: x / (_square(x * x.g.noise(WIDTH)) + EPSILON).Sqrt(),
    "epsilon_per_feature": lambda x: x / (_square(x) + abs(x.g.noise(WIDTH))).Sqrt(),
}


def norm(x, spelling):
    """`spelling.norm` may also name a look-alike."""
    y = (NORMS | LOOK_ALIKES)[spelling.norm](x if spelling.norm_type == "own" else x.to("float32"))
    return GAINS[spelling.gain](y if spelling.norm_type == "float32_with_gain" else y.to(x.dtype)).to(x.dtype)
