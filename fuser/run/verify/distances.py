"""How far a quantized model is from the float one, in the measures that people compare quantizers by."""

import numpy as np

from fuser.results.runs import Distance
from fuser.run.measured import MeasuredModel
from fuser.run.verify.modes import DEPLOYED
from fuser.run.verify.pair import ModelPair
from matchers.graph.constants import stored_tensor
from matchers.graph.scopes import all_nodes
from matchers.lazy.elementwise import FLOAT_TYPES
from matchers.lazy.expr import Array

FEWER_FLOATS = (
    "the result has fewer float matrices than the original; if they were quantized it cannot match, "
    "and `fuse --quantize --check` compares it with the quantized weights"
)


def float_elements(measured: MeasuredModel) -> int:
    """Of the stored float matrices."""
    read = {value for node in all_nodes(measured.model) for value in node.inputs[:2] if value is not None}
    tensors = filter(None, map(stored_tensor, read))
    return sum(each.size for each in tensors if each.dtype in FLOAT_TYPES and len(each.shape) > 1)


def distances(pair: ModelPair) -> tuple[Distance, ...]:
    """Over the runs without padding, for each float output that is not a cache."""
    expected = pair.outputs(pair.original, pair.reference(exact=False))
    actual = pair.outputs(pair.result, DEPLOYED)
    runs = zip(pair.feeds, expected, actual, strict=True)
    plain = [(want, got) for feed, want, got in runs if feed.variation.padding is None]
    found = []
    for name in expected[0]:
        pairs = [(want[name], got[name]) for want, got in plain if _are_rows(want[name], got.get(name))]
        if pairs and (pairs[0][0].ndim < 4 or len(expected[0]) == 1):
            measure = _of_logits if name in pair.feeder.interface.scores else _of_embeddings
            figures = np.concatenate([measure(*_rows(*both)) for both in pairs], axis=1)
            if figures.size and measure is _of_logits:
                found.append(Distance(name, float(figures[0].mean()), float(figures[1].mean())))
            elif figures.size:
                found.append(Distance(name, cosine=float(figures[0].mean())))
    return tuple(found)


def _are_rows(want: object, got: object) -> bool:
    if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)):
        return False
    return want.shape == got.shape and want.dtype.kind == "f" and want.ndim > 0 and want.shape[-1] > 1


def _rows(want: Array, got: Array) -> tuple[Array, Array]:
    """Those in which the original promises something. A hidden entry counts as very unlikely."""
    want, got = (np.maximum(x.reshape(-1, x.shape[-1]), -1e30, dtype=np.float64) for x in (want, got))
    kept = np.isfinite(want).all(axis=1)
    return want[kept], got[kept]


def _of_logits(want: Array, got: Array) -> Array:
    def logarithms(logits: Array) -> Array:
        shifted = logits - logits.max(axis=1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))

    p, q = logarithms(want), logarithms(got)
    return np.stack([(np.exp(p) * (p - q)).sum(axis=1), want.argmax(axis=1) == got.argmax(axis=1)])


def _of_embeddings(want: Array, got: Array) -> Array:
    lengths = np.linalg.norm(want, axis=1) * np.linalg.norm(got, axis=1)
    return np.asarray((want * got).sum(axis=1)[lengths != 0] / lengths[lengths != 0])[None]
