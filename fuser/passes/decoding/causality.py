"""Whether a model's own masks hide every later key, as GroupQueryAttention does whatever its mask says."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fuser.operators.layers.layer import given
from fuser.operators.layers.own.attention_form import In, Settings
from fuser.passes.layers.excerpts import Excerpt, numbers
from fuser.runtime.engine import Arrays, EngineError
from matchers.layers.scene import Dims, Scene
from matchers.shapes import sizes

# The sizes that the inputs' open axes get in turn.
_TRIALS = ((1, 5, 3), (2, 9, 4), (3, 4, 6))
# A key whose bias is this far below that of the token's own key gets no weight.
_HIDDEN = -1e3


def hides_later_keys(scene: Scene, nodes: Sequence[ir.Node]) -> bool:
    """The nodes that compute the masks are run on seeded inputs, with nothing padded."""
    nodes = [node for node in nodes if not Settings.of(node).causal]
    masks = {node: [given(node, index) for index in (In.BIAS, In.KEEP)] for node in nodes}
    values = list(dict.fromkeys(value for pair in masks.values() for value in pair if value is not None))
    if not values:
        return not nodes
    excerpt = Excerpt(scene, _computing(scene, values), values)
    shapes = {name: _dims(scene, value, nodes[0]) for name, value in excerpt.fed.items()}
    symbols = sorted(
        {x for dims in shapes.values() for size in dims for x in sizes.symbols_of(size)}, key=str
    )
    try:
        engine = excerpt.engine()
        for trial, chosen in enumerate(_TRIALS):
            sized = {symbol: chosen[min(place, 2)] for place, symbol in enumerate(symbols)}
            found = dict(
                zip(values, engine.run(_feed(scene, excerpt, shapes, sized, trial)).values(), strict=True)
            )
            for node, (bias, keep) in masks.items():
                tokens = numbers(scene.dims(node.outputs[0]) or (), sized)[1]
                scores = found[bias].astype(np.float64) if bias else np.zeros(1)
                scores = np.where(found[keep], scores, Settings.of(node).fill) if keep else scores
                keys = scores.shape[-1]
                later = np.broadcast_to(scores, (*scores.shape[:2], tokens, keys))[
                    ..., ~np.tri(tokens, keys, keys - tokens, bool)
                ]
                if keys < tokens or not (later < _HIDDEN).all():
                    return False
    except (EngineError, ValueError):
        return False
    return True


def _computing(scene: Scene, values: Sequence[ir.Value]) -> list[ir.Node]:
    """Up to the inputs, and to the tensors of which only the shape is read."""
    found, pending = set(), list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found:
            found.add(node)
            pending += [] if node.op_type == "Shape" else scene.dag.operands(node)
    return scene.dag.ordered(found)


def _dims(scene: Scene, value: ir.Value, node: ir.Node) -> Dims:
    """A graph may take a mask of any size. With a shared cache it has an entry for each key."""
    present, dims = scene.dims(node.outputs[1]), scene.dims(value) or ()
    if value.name != "attention_mask" or len(dims) != 2 or not present:
        return dims
    return present[0], present[2 - Settings.of(node).tokens_first]


def _feed(
    scene: Scene, excerpt: Excerpt, shapes: dict[str, Dims], sized: dict[object, int], seed: int
) -> Arrays:
    random, feed = np.random.default_rng(seed), {}
    for name, value in excerpt.fed.items():
        shape = numbers(shapes[name], sized)
        array = np.ones(shape) if value.name == "attention_mask" else random.integers(0, 2, shape)
        feed[name] = array.astype((scene.dtype(value) or ir.DataType.FLOAT).numpy())
    return feed
