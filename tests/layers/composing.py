"""A spelling makes one choice of each kind. The first of each list is the usual one."""

from types import SimpleNamespace

from tests.layers import activations, attentions, norms, rotaries, scores
from tests.layers.building import SETTINGS, Expressions

CHOICES = (
    SETTINGS | norms.CHOICES | activations.CHOICES | rotaries.CHOICES | attentions.CHOICES | scores.CHOICES
)
BREAKING = [
    *(("norm", name) for name in norms.LOOK_ALIKES),
    *(("curve", name) for name in activations.LOOK_ALIKES),
    *(("rotary", name) for name in rotaries.LOOK_ALIKES),
    *(("softmax", name) for name in scores.LOOK_ALIKES),
    ("cache", "trimmed"),
]


def spelled(**choices):
    spelling = SimpleNamespace(**{kind: options[0] for kind, options in CHOICES.items()} | choices)
    if spelling.source == "cross":
        spelling.cache, spelling.rotary = "none", "none"
        spelling.packing = spelling.packing if spelling.packing == "einsum" else "separate"
    if (spelling.dtype, spelling.mask) == ("float16", "floored"):
        spelling.mask = "added"  # float16's lowest number does not absorb a score, so that floor is left.
    if spelling.opset < 12:
        # Einsum came with opset 12.
        for kind, without in (("packing", "separate"), ("product", "matmul"), ("norm", "rms")):
            if getattr(spelling, kind) in ("einsum", "keras", "rms_einsum"):
                setattr(spelling, kind, without)
    return spelling


def rounding_of(spelling):
    """Beside a mask near -10,000, float32 keeps a score to 2^-10, so the order of two additions shows."""
    coarse = spelling.mask in ("bert", "subtracted", "small_fill_then_added", "multiplied")
    return 2**-10 if coarse and spelling.bias != "none" else 0


def random_choices(random):
    return {kind: random.choice(options) for kind, options in CHOICES.items()}


def variations(choices):
    """Each choice that is not the usual one, alone."""
    return [(kind, option) for kind, options in choices.items() for option in options[1:]]


def model_of(part, spelling):
    g = Expressions(**{kind: getattr(spelling, kind) for kind in SETTINGS})
    g.output(part(g.input("x", "batch", "tokens", norms.WIDTH), spelling))
    return g.model()


def whole_layer(x, spelling):
    x += attentions.attention(norms.norm(x, spelling), spelling)
    return x + activations.feed_forward(norms.norm(x, spelling), spelling)
