"""Runs a region and its replacement side by side on seeded inputs, at several shapes, before it is replaced.

The replacement runs in its standard form, so the check needs no native library. Samples are sound here
because the matchers let nothing into a region that singles out a few values or lengths.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir

from fuser.errors import FuserError
from fuser.passes.layers.excerpts import Excerpt, numbers, roomy
from fuser.runtime.engine import Arrays, EngineError
from matchers.graph.regions import Region
from matchers.layers.misses import Miss
from matchers.layers.scene import Dims, Scene
from matchers.lazy.expr import Array
from matchers.shapes import sizes

# The sizes that the open axes get in turn, and how large the values are: caps need large ones, epsilons
# small.
_TRIALS = (((2, 5, 3, 7, 4, 6), 1.0), ((3, 1, 9, 2, 1, 5), 4.0), ((1, 8, 4, 16, 8, 2), 0.02))
_TOLERANCE = {"float32": 1e-4, "float16": 2e-2}
_SMALL, _LARGEST = 1 << 21, 1 << 26
"""Elements of a region's largest tensor. Past the first, it is run once, with all open sizes at 1."""


@dataclass(frozen=True)
class Sampling:
    """How one input of a region differs from plain noise."""

    hides: bool = False
    """It is a mask that is added."""
    dims: Dims | None = None
    adjust: Callable[[Array], Array] | None = None
    """Gives the noise a property that the matcher has proved of the input."""


class Checker:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._verdicts: dict[bytes, str | None] = {}

    def check(
        self,
        region: Region,
        written: Sequence[ir.Node],
        results: Sequence[ir.Value],
        sampling: Mapping[ir.Value, Sampling],
        anchor: ir.Node,
    ) -> None:
        """Raises a Miss unless the outputs agree.

        The layers of a model are mostly alike, and are run once.
        """
        excerpt = Excerpt(self._scene, [*region.nodes, *written], [*region.outputs, *results])
        feeds = list(self._feeds(region, excerpt.fed, sampling, anchor))
        digest = hashlib.sha256(excerpt.serialized())
        for array in (array for feed in feeds for array in feed.values()):
            digest.update(repr(array.shape).encode() + array.tobytes())
        if (key := digest.digest()) not in self._verdicts:
            self._verdicts[key] = _difference(excerpt, feeds)
        if (difference := self._verdicts[key]) is not None:
            raise Miss("check-failed", anchor, difference)

    def _dims(self, value: ir.Value, sampling: Mapping[ir.Value, Sampling], at: ir.Node) -> Dims:
        return sampling.get(value, Sampling()).dims or self._scene.known_dims(value, at)

    def _feeds(
        self,
        region: Region,
        fed: Mapping[str, ir.Value],
        sampling: Mapping[ir.Value, Sampling],
        anchor: ir.Node,
    ) -> Iterator[Arrays]:
        scene = self._scene
        shapes = {value: self._dims(value, sampling, anchor) for value in fed.values()}
        items = {value: found for value in shapes if (found := scene.ordinary.fact(value).items) is not None}
        if any(item is None for found in items.values() for item in found):
            raise Miss(
                "unknown-shape", anchor, "a shape inside it is computed in a way that cannot be followed"
            )
        every_size = [size for dims in (*shapes.values(), *items.values()) for size in dims]
        symbols = sorted({x for size in every_size for x in sizes.symbols_of(size)}, key=str)
        for trial, (chosen, amplitude) in enumerate(_TRIALS):
            given = {symbol: chosen[place % len(chosen)] for place, symbol in enumerate(symbols)}
            given = roomy(given, every_size)
            if once := _largest(scene, region, given) > _SMALL:
                given = roomy(dict.fromkeys(symbols, 1), every_size)
                if _largest(scene, region, given) > _LARGEST:
                    raise Miss("too-large", anchor, "its fixed sizes are too large to check it on")
            random, feed = np.random.default_rng(trial), {}
            for name, value in fed.items():
                dtype, shape = (
                    (scene.dtype(value) or ir.DataType.FLOAT).numpy(),
                    numbers(shapes[value], given),
                )
                if value in items:
                    feed[name] = np.array(numbers(items[value], given), dtype).reshape(shape)
                else:
                    feed[name] = _noise(
                        random, shape, dtype, sampling.get(value, Sampling()), trial, amplitude
                    )
            yield feed
            if once:
                return


def _largest(scene: Scene, region: Region, given: Mapping[Any, int]) -> int:
    return max(prod(numbers(scene.dims(value) or (), given)) for value in region.values)


def _noise(
    random: np.random.Generator,
    shape: list[int],
    dtype: np.dtype[Any],
    how: Sampling,
    trial: int,
    amplitude: float,
) -> Array:
    if dtype.kind in "biu":
        return np.asarray(random.random(shape) < 0.6).astype(dtype)
    array = np.asarray(random.standard_normal(shape, np.float32) * (1 if how.hides else amplitude)).astype(
        dtype
    )
    if how.hides and trial != 1:
        hidden = random.random(shape) < 0.4
        if hidden.ndim and hidden.size > hidden.shape[-1]:
            hidden.reshape(-1, hidden.shape[-1])[0] = True  # One row sees no key.
        array[hidden] = np.finfo(dtype).min if trial == 0 and dtype.itemsize > 2 else -np.inf
    return array if how.adjust is None else how.adjust(array)


def _difference(excerpt: Excerpt, feeds: Sequence[Arrays]) -> str | None:
    """The excerpt's outputs are the region's, and then the replacement's."""
    try:
        engine = excerpt.engine()
    except FuserError as error:
        return f"it cannot be checked, as {error}"
    failures = []
    for feed in feeds:
        try:
            found = list(engine.run(feed).values())
        except EngineError as error:
            failures.append(error)  # The region may need other sizes, such as even ones.
            continue
        for want, got in zip(found, found[len(found) // 2 :], strict=False):
            limit = _TOLERANCE[want.dtype.name] * float(np.abs(want[np.isfinite(want)]).max(initial=0))
            wide = [array.astype(np.float64) for array in (got, want)]
            if want.shape != got.shape or not np.allclose(
                wide[0], wide[1], rtol=0, atol=limit, equal_nan=True
            ):
                return "the fused form gave other results on seeded inputs"
    return f"it cannot be checked, as {failures[0]}" if len(failures) == len(feeds) else None
