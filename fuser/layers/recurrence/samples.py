"""The recurrences that the probe tries, and the traits by which a profile's rules tell them apart."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from fuser.layers.kind import LayerSample, ProbeCases, is_odd_size, present
from fuser.layers.recurrence.operator import emit
from fuser.layers.recurrence.signature import In, Settings
from matchers.graph.ops import operand


def traits(node: ir.Node) -> frozenset[str]:
    settings = Settings.of(node)
    return present(
        grouped=settings.key_heads < settings.heads,
        delta=settings.delta,
        decay=operand(node, In.DECAY) or operand(node, In.DECAY_SCALE),
        channel_decay=settings.channel_decay,
        two_sizes=settings.key_size != settings.value_size,
        odd_size=is_odd_size(settings.key_size) or is_odd_size(settings.value_size),
    )


def _samples(sample: LayerSample) -> Iterator[ir.Node]:
    size, has = 19 if sample.has("odd_size") else 32, sample.has
    settings = Settings(
        heads=4,
        key_heads=2 if has("grouped") else 4,
        key_size=size,
        value_size=size + 16 * has("two_sizes"),
        scale=0.5,
        delta=has("delta"),
        channel_decay=has("channel_decay"),
        softplus=has("decay"),
        beta_sigmoid=1,
        unit_key=1,
    )
    given = In.QUERY, In.KEY, In.VALUE, In.BETA, *[In.DECAY] * has("decay")
    inputs = {x: sample.noise(x.name.lower(), "batch", "tokens", settings.width(x)) for x in given}
    inputs[In.PAST] = sample.noise("past", "batch", *settings.state)
    if has("decay"):
        inputs[In.DECAY_SCALE] = sample.patch.constant("scale", -np.geomspace(0.01, 4, 4, dtype=np.float32))
    yield emit(sample.patch, inputs, settings)


PROBE = ProbeCases(
    _samples,
    traits=("grouped", "delta", "decay", "channel_decay", "two_sizes", "odd_size"),
    usual=("grouped", "delta", "decay"),
    long_input=("many_queries",),
    implied={"channel_decay": "decay"},
)
