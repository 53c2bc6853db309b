"""onnxruntime's operators whose first output is shaped like their first input."""

from fuser.operators.operator import MICROSOFT, Operator
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact


def like_input(call: Call) -> list[Fact]:
    return [Fact(call.input(0).dtype, call.input(0).dims)]


_NAMES = ("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "RotaryEmbedding")
OPERATORS = (
    *(Operator(MICROSOFT, name, like_input) for name in _NAMES),
    *(Operator(MICROSOFT, f"Skip{kind}LayerNormalization", like_input) for kind in ("", "Simplified")),
    Operator("", "LayerNormalization", like_input),
    Operator("", "SimplifiedLayerNormalization", lambda call: [Fact(call.input(1).dtype, call.dims())]),
)
