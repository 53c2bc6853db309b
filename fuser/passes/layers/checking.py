"""Runs a region and its replacement side by side on seeded inputs, at several shapes, before it is replaced.

The replacement runs in its standard form, so the check needs no native library. Samples are sound here
because the matchers let nothing into a region that singles out a few values or lengths, but for sizes of 0
and 1 and values that are not finite, and those are tried.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fuser.errors import FuserError
from fuser.passes.layers.excerpts import Excerpt, numbers
from fuser.passes.layers.open_sizes import Given, OpenSizes, number
from fuser.run.engine import Arrays, Engine, EngineError
from matchers.graph.refusals import Code, Refusal
from matchers.graph.regions import Region
from matchers.layers.analysis import Analysis, Dims, op_of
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
    finite: bool = False
    """It is not tried with Inf and NaN."""


class _Verdict(NamedTuple):
    code: Code
    message: str


class _Trial(NamedTuple):
    shapes: Mapping[ir.Value, list[int]]
    items: Mapping[ir.Value, list[int]]
    """Of the inputs that hold sizes."""
    seed: int = 0
    amplitude: float = 1.0
    poisoned: ir.Value | None = None
    """The input that gets a few values that are not finite."""
    code: Code = "check-failed"
    """What a difference means. On ordinary inputs it means that the layer was misread."""
    on: str = "on seeded inputs"


def agree(want: Array, got: Array) -> bool:
    """Within the rounding of the type. Where the original gives NaN, a replacement may give anything."""
    if want.shape != got.shape:
        return False
    limit = _TOLERANCE[want.dtype.name] * float(np.abs(want[np.isfinite(want)]).max(initial=0))
    close = np.isclose(got.astype(np.float64), want.astype(np.float64), rtol=0, atol=limit)
    return bool((close | np.isnan(want)).all())


class RegionCheck:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self.open_sizes = OpenSizes(analysis)
        self._verdicts: dict[bytes, _Verdict | None] = {}

    def check(
        self,
        region: Region,
        written: Sequence[ir.Node],
        results: Sequence[ir.Value],
        sampling: Mapping[ir.Value, Sampling],
        anchor: ir.Node,
    ) -> None:
        """Raises a Refusal unless the replacement runs wherever the region does, and agrees with it.

        The layers of a model are mostly alike, and are run once.
        """
        original = Excerpt(self._analysis, region.nodes, region.outputs)
        replacement = Excerpt(self._analysis, [*region.nodes, *written], results)
        fed = dict.fromkeys([*original.fed.values(), *replacement.fed.values()])
        how = {value: sampling.get(value, Sampling()) for value in fed}
        trials = self._trials(region, how, anchor)
        digest = hashlib.sha256(original.serialized() + replacement.serialized())
        for trial in trials:
            described = [*trial.shapes.values(), *trial.items.values(), [x is trial.poisoned for x in fed]]
            digest.update(repr(described).encode())
        for array in self._feed(trials[0], how).values():
            digest.update(array.tobytes())
        if (key := digest.digest()) not in self._verdicts:
            feeds = ((trial, self._feed(trial, how)) for trial in trials)
            self._verdicts[key] = _verdict(original, replacement, feeds)
        if (verdict := self._verdicts[key]) is not None:
            raise Refusal(verdict.code, anchor, verdict.message)

    def _trials(self, region: Region, how: Mapping[ir.Value, Sampling], anchor: ir.Node) -> list[_Trial]:
        analysis = self._analysis
        shapes = {value: how[value].dims or analysis.known_dims(value, anchor) for value in how}
        items = {
            value: found for value in shapes if (found := analysis.ordinary.fact(value).items) is not None
        }
        if any(item is None for found in items.values() for item in found):
            raise Refusal(
                "unknown-shape", anchor, "a shape inside it is computed in a way that cannot be followed"
            )
        every_size = [size for dims in (*shapes.values(), *items.values()) for size in dims]
        symbols = sorted({x for size in every_size for x in sizes.symbols_of(size)}, key=str)
        ordinary = []
        for seed, (chosen, amplitude) in enumerate(_TRIALS):
            given: Given = {symbol: chosen[place % len(chosen)] for place, symbol in enumerate(symbols)}
            given = self.open_sizes.ordinary(given, every_size)
            if once := _largest(analysis, region, given) > _SMALL:
                given = self.open_sizes.ordinary(dict.fromkeys(symbols, 1), every_size)
                if _largest(analysis, region, given) > _LARGEST:
                    raise Refusal("too-large", anchor, "its fixed sizes are too large to check it on")
            lengths = ({x: numbers(dims, given) for x, dims in each.items()} for each in (shapes, items))
            ordinary.append(_Trial(next(lengths), next(lengths), seed, amplitude))
            if once:
                break
        return [*ordinary, *self._poisoned(region, ordinary[0], how), *self._unusual(region, shapes, items)]

    def _poisoned(self, region: Region, trial: _Trial, how: Mapping[ir.Value, Sampling]) -> Iterator[_Trial]:
        """Arithmetic passes Inf and NaN on, in a fused node too. Only a selection gets rid of them."""
        if any(op_of(node) == "Where" for node in region.nodes):
            for value in how:
                if (
                    self._analysis.is_activation(value)
                    and not how[value].finite
                    and how[value].adjust is None
                ):
                    yield trial._replace(
                        poisoned=value, code="other-function", on="where an input is Inf or NaN"
                    )

    def _unusual(
        self, region: Region, shapes: Mapping[ir.Value, Dims], items: Mapping[ir.Value, Sequence[Any]]
    ) -> Iterator[_Trial]:
        fact, seen = self._analysis.exact.fact, set()
        # onnxruntime's Einsum divides by an empty size, which ends the process.
        least = int(any(op_of(node) == "Einsum" for node in region.nodes))

        def filled(exact: Sequence[Any] | None, ordinary: Sequence[Any], given: Given) -> list[Any]:
            """An item that is not followed exactly cannot be told from other sizes, unless it is fixed."""
            pairs = zip(
                exact if exact and len(exact) == len(ordinary) else repeat(None), ordinary, strict=False
            )
            return [x if size is None and isinstance(x, int) else number(size, given) for size, x in pairs]

        for given in self.open_sizes.of([*region.inputs, *region.values])[1:]:
            lengths = {x: filled(fact(x).dims, dims, given) for x, dims in shapes.items()}
            held = {x: filled(fact(x).items, own, given) for x, own in items.items()}
            flat = tuple(size for each in (lengths, held) for own in each.values() for size in own)
            inside = [prod(number(x, given) or 0 for x in fact(value).dims or ()) for value in region.values]
            if None in flat or flat in seen or max(inside) > _SMALL:
                continue
            seen.add(flat)
            if all(size >= least for dims in lengths.values() for size in dims) and min(inside) >= least:
                shown = ", ".join(str(dims) for x, dims in lengths.items() if x not in items)
                yield _Trial(lengths, held, code="unknown-shape", on=f"on inputs of the shapes {shown}")

    def _feed(self, trial: _Trial, how: Mapping[ir.Value, Sampling]) -> dict[ir.Value, Array]:
        random, feed = np.random.default_rng(trial.seed), {}
        for value, shape in trial.shapes.items():
            dtype = (self._analysis.dtype(value) or ir.DataType.FLOAT).numpy()
            if value in trial.items:
                feed[value] = np.array(trial.items[value], dtype).reshape(shape)
            else:
                feed[value] = _noise(random, shape, dtype, how[value], trial)
            if value is trial.poisoned and feed[value].size:
                feed[value].flat[random.integers(feed[value].size, size=3)] = np.inf, -np.inf, np.nan
        return feed


def _largest(analysis: Analysis, region: Region, given: Given) -> int:
    return max(prod(numbers(analysis.dims(value) or (), given)) for value in region.values)


def _noise(
    random: np.random.Generator, shape: list[int], dtype: np.dtype[Any], how: Sampling, trial: _Trial
) -> Array:
    if dtype.kind in "biu":
        keep = np.asarray(random.random(shape) < 0.6)
        if trial.seed != 1 and keep.ndim and keep.size > keep.shape[-1]:
            keep.reshape(-1, keep.shape[-1])[:2] = [[False], [True]]  # Whichever hides, one row sees no key.
        return keep.astype(dtype)
    amplitude = 1 if how.hides else trial.amplitude
    array = np.asarray(random.standard_normal(shape, np.float32) * amplitude).astype(dtype)
    if how.hides and trial.seed != 1 and array.size:
        hidden = random.random(shape) < 0.4
        if hidden.ndim and hidden.size > hidden.shape[-1]:
            hidden.reshape(-1, hidden.shape[-1])[0] = True  # One row sees no key.
        array[hidden] = np.finfo(dtype).min if trial.seed == 0 and dtype.itemsize > 2 else -np.inf
    return array if how.adjust is None else how.adjust(array)


def _verdict(
    original: Excerpt, replacement: Excerpt, feeds: Iterable[tuple[_Trial, Mapping[ir.Value, Array]]]
) -> _Verdict | None:
    def run(excerpt: Excerpt, engine: Engine, feed: Mapping[ir.Value, Array]) -> Arrays:
        return engine.run({name: feed[value] for name, value in excerpt.fed.items()})

    try:
        before = original.engine()
    except FuserError as error:
        return _Verdict("cannot-run", f"it cannot be checked, as {error}")
    try:
        after = replacement.engine()
    except FuserError as error:
        return _Verdict("check-failed", f"its fused form cannot be checked, as {error}")
    compared, failure = False, None
    for trial, feed in feeds:
        try:
            wanted = run(original, before, feed)
        except EngineError as error:
            failure = failure or error  # The region may need other sizes, such as even ones.
            continue
        try:
            found = run(replacement, after, feed)
        except EngineError:
            return _Verdict(trial.code, f"the fused form would fail {trial.on}")
        if not all(map(agree, wanted.values(), found.values())):
            return _Verdict(trial.code, f"the fused form would give other results {trial.on}")
        compared |= trial.code == "check-failed"
    return None if compared else _Verdict("cannot-run", f"it cannot be checked, as {failure}")
