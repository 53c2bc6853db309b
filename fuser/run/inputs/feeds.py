"""Seeded values for a model's inputs that it can be expected to run on, and buffers for its caches."""

import math
import zlib
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.random import Generator
from numpy.typing import NDArray

from fuser.errors import FuserError
from fuser.formats import SHARED_CACHE
from fuser.kernels.byte_rows import SCALE_BYTES, encode
from fuser.run.engine import Arrays, EngineError, Shared
from fuser.run.inputs.given import Given, Inputs, InputShapes, Shape, read_given
from fuser.run.inputs.sizing import SizeSolver, StepSizes
from fuser.run.isolation import Limits
from fuser.run.measured import MeasuredModel
from matchers.interface.description import Interface
from matchers.interface.inputs import Input, InputKind
from matchers.interface.states import Dims, StateKind

PADDINGS = ("left", "right", "holes")
_PADDED_KINDS = (InputKind.MASK, InputKind.POSITIONS, InputKind.LENGTHS, InputKind.LAST_KEYS)
_TEXT_KINDS = (InputKind.TOKENS, InputKind.EMBEDDED, InputKind.POSITIONS, InputKind.MASK)
_TOKEN_BYTES = 250_000  # a token's part in the size of a job, for its activations and logits
# An image of 1,920 x 1,080 takes 25 MB. A tiny file cannot lift its own limit by declaring more.
_MOST_FIXED_BYTES = 32e6


@dataclass(frozen=True)
class Variation:
    """What tells apart two feeds of the same sizes."""

    seed: int = 0
    padding: int | None = None  # the first row has this one of PADDINGS, and each further row the next
    switched_on: frozenset[str] = frozenset()
    to_come: int = 0  # this is the prompt for a step of so many tokens, and is padded as that step's past is
    past_on_left: bool = False  # whatever padding a past has comes before its tokens


_PLAIN = Variation()


@dataclass(frozen=True)
class Feed:
    sizes: StepSizes
    arrays: Arrays
    variation: Variation = _PLAIN
    capacity: int | None = None  # past and present are one buffer of this many tokens, for a model that can

    def describe(self) -> str:
        """The first few shapes, as --input-shapes takes them, and what those do not show."""
        shapes = [f"{name}:{','.join(map(str, array.shape))}" for name, array in self.arrays.items()]
        text = " ".join(shapes[:3] + ["..."] * (len(shapes) > 3)) or "no inputs"
        remarks = [f"{name} on" for name in sorted(self.variation.switched_on)]
        if self.variation.padding is not None:
            kinds = (PADDINGS * 2)[self.variation.padding :][: min(self.sizes.batch, len(PADDINGS))]
            remarks.insert(0, f"padding: {', '.join(kinds)}")
        remarks += [f"shared cache of {self.capacity}"] * (self.capacity is not None)
        return f"{text} ({'; '.join(remarks)})" if remarks else text


class Feeder:
    """Makes feeds for one model, around the shapes, the arrays and the `depth` that the user gave."""

    def __init__(
        self,
        measured: MeasuredModel,
        input_shapes: InputShapes | None = None,
        inputs: Inputs | None = None,
        depth: int = 0,
    ) -> None:
        self.interface = measured.interface
        specs = self.interface.inputs
        self.given = read_given(self.interface, input_shapes, inputs)
        kept = {spec.name for spec in specs if not spec.per_step}
        self.lasting = Given(
            {name: shape for name, shape in self.given.shapes.items() if name in kept},
            {name: array for name, array in self.given.arrays.items() if name in kept},
        )
        """What holds for any step of a decoder: all but its tokens, masks, positions, cache and branch."""
        self.samples: Arrays = {}
        """Real values of some inputs, which are cut or repeated to the shape that a feed needs."""
        self._solver = SizeSolver(measured)
        for spec in specs:
            if spec.dtype is None and not spec.optional:
                raise FuserError(f"input {spec.name!r} is not a tensor, so the model cannot be run here")
        asked = {spec.name: _bytes(spec, self.given.shapes.get(spec.name, (0,))) for spec in specs}
        texts = (self.given.shapes.get(x.name, (0,))[:2] for x in specs if x.kind in _TEXT_KINDS)
        tokens = depth + max(map(math.prod, texts), default=0)
        fixed = sum(_bytes(x, x.dims or ()) for x in specs if x.name not in self.given.shapes)
        fixed = fixed if fixed <= _MOST_FIXED_BYTES else 0
        self.limits = Limits.for_job(measured.size + sum(asked.values()) + fixed + _TOKEN_BYTES * tokens)
        made_up = [spec for spec in specs if not spec.optional and spec.name not in self.given.arrays]
        self.switches = [spec.name for spec in made_up if spec.kind is InputKind.SWITCH]
        self.can_pad = any(spec.kind in _PADDED_KINDS or spec.pad is not None for spec in made_up)

    def fit(self, wanted: StepSizes, given: Given | None = None) -> StepSizes:
        """The nearest sizes that the model and the given shapes allow."""
        return self._solver.resolve(wanted, (given or self.given).shapes)[0]

    def feed(
        self,
        wanted: StepSizes,
        variation: Variation = _PLAIN,
        given: Given | None = None,
        without: Container[str] = (),
        zeros: Container[str] = (),
    ) -> Feed:
        """The given arrays, and made-up ones or `zeros` for the other inputs that have no default."""
        given, specs = given or self.given, [x for x in self.interface.inputs if x.name not in without]
        sizes, shapes = self._solver.resolve(wanted, given.shapes)
        taken = {spec.name: _bytes(spec, shapes[spec.name]) for spec in specs if spec.name in shapes}
        if taken:
            largest = max(taken, key=taken.__getitem__)
            what = f"cannot make input {largest!r} of shape {list(shapes[largest])}: the inputs"
            self.limits.check_arrays(sum(taken.values()), what)
        arrays = {}
        for spec in specs:
            if spec.name in given.arrays:
                arrays[spec.name] = given.arrays[spec.name]
            elif spec.name in shapes and spec.dtype is not None and spec.name in zeros:
                arrays[spec.name] = np.zeros(shapes[spec.name], spec.dtype.numpy())
            elif spec.name in shapes and spec.dtype is not None:
                shape = shapes[spec.name]
                try:
                    if spec.name in self.samples:
                        values = _resized(self.samples[spec.name], shape)
                    else:
                        values = _values(spec, spec.dtype, shape, sizes, variation)
                    arrays[spec.name] = np.broadcast_to(values, shape).astype(spec.dtype.numpy(), "C")
                except (MemoryError, ValueError):
                    raise FuserError(f"cannot make input {spec.name!r} of shape {list(shape)}") from None
        return Feed(sizes, arrays, variation)

    def lengths(self, sizes: StepSizes) -> Arrays:
        """The past's length. Its default is that of the cache, which will not do for a buffer."""
        specs = (spec for spec in self.interface.of_kind(InputKind.PAST) if spec.optional)
        return {x.name: np.full([1] * x.rank, sizes.past, x.dtype.numpy()) for x in specs if x.dtype}


def _bytes(spec: Input, shape: Dims) -> int:
    """With 1 for each size that is open."""
    count = math.prod(size for size in shape if isinstance(size, int))
    return count * spec.dtype.numpy().itemsize if spec.dtype else 0


def _resized(sample: NDArray[Any], shape: Shape) -> NDArray[Any]:
    return sample[np.ix_(*(np.arange(size) % have for size, have in zip(shape, sample.shape, strict=True)))]


def primed(feed: Feed, run: Callable[[Arrays, list[str]], Arrays], feeder: Feeder) -> Feed:
    """`feed`, with its made-up cache replaced by what the model returns for a prompt of that length.

    A trained decoder is chaotic on a cache of noise: there, int8 rounding alone moved SmolLM2's logits by
    their whole size. Noise serves for timing, and for models whose cache cannot be made this way.
    """
    made_up = feed.arrays.keys() - feeder.given.arrays
    caches = {past: present for past, present in feeder.interface.presents.items() if past in made_up}
    if not caches or not feed.sizes.past:
        return feed
    sizes, lasting = replace(feed.sizes, sequence=feed.sizes.past, past=0), feeder.lasting
    if feeder.fit(sizes, lasting) != sizes:
        return feed  # it takes one token at a time, or a past of one length only
    try:
        prompt = feeder.feed(sizes, replace(feed.variation, to_come=feed.sizes.sequence), lasting)
        outputs = run(prompt.arrays, sorted(set(caches.values())))
    except EngineError:
        return feed
    arrays = dict(feed.arrays)
    for name, present in caches.items():
        noise, written = arrays[name], outputs[present]
        if isinstance(written, np.ndarray) and written.shape == noise.shape:
            arrays[name] = np.where(np.isfinite(written), written.astype(noise.dtype), noise)
    return replace(feed, arrays=arrays)


@dataclass(frozen=True)
class Buffer:
    """One array that is both a past and its present."""

    past: str
    present: str
    axis: int  # of the tokens
    grows: bool = True  # if not, the past is a buffer already


def buffers_of(interface: Interface) -> list[Buffer]:
    return [
        Buffer(state.past.name or "", state.present.name or "", state.axis, state.kind is StateKind.GROWING)
        for state in interface.states
        if state.is_cache and state.present is not None and state.axis is not None
    ]


def fixed_buffers(measured: MeasuredModel) -> list[Buffer]:
    """The states of convolutions and recurrences that the model can update in place."""
    is_marked, size = measured.is_marked(SHARED_CACHE), measured.interface.flow.size

    def is_fixed(past: ir.Value, present: ir.Value) -> bool:
        axes = range(1, len(past.shape or ()))
        return all(size(past, axis) == size(present, axis) is not None for axis in axes)

    return [
        Buffer(state.past.name or "", state.present.name or "", 0, grows=False)
        for state in measured.interface.mixing_states
        if state.present is not None
        and (is_marked or state.is_in_place)
        and is_fixed(state.past, state.present)
    ]


def shareable(measured: MeasuredModel) -> list[Buffer]:
    """None, unless the model can write its caches in place."""
    is_in_place = all(state.is_in_place for state in measured.interface.states if state.is_cache)
    if is_in_place or measured.is_marked(SHARED_CACHE):
        return buffers_of(measured.interface) + fixed_buffers(measured)
    return []


def in_buffers(feed: Feed, buffers: list[Buffer], capacity: int, filler: float) -> Arrays:
    """The feed's arrays, with each past at the start of a new buffer, which the model then also writes to."""
    arrays = dict(feed.arrays)
    for buffer in (each for each in buffers if each.past in arrays):
        past, longer = arrays[buffer.past], buffer.axis if buffer.grows else None
        room = [(0, capacity - size if axis == longer else 0) for axis, size in enumerate(past.shape)]
        arrays[buffer.past] = np.pad(past, room, constant_values=filler)
    return arrays


def pairs(buffers: list[Buffer]) -> Shared:
    return {buffer.present: buffer.past for buffer in buffers}


def _values(spec: Input, dtype: ir.DataType, shape: Shape, sizes: StepSizes, variation: Variation) -> Any:
    """Something that broadcasts to `shape`."""
    # Seeded by name: an input has the same values in every model and whatever the others are.
    random = np.random.default_rng([zlib.crc32(spec.name.encode()), variation.seed])
    match spec.kind:
        case InputKind.BRANCH:
            return sizes.past > 0
        case InputKind.SWITCH:
            return spec.name in variation.switched_on
        case InputKind.MASK:
            return _mask(spec, shape, sizes, variation, random)
        case InputKind.POSITIONS:
            return np.minimum(_positions(shape, sizes, variation), (spec.rows or 2**31) - 1)
        case InputKind.LENGTHS | InputKind.LAST_KEYS:
            lengths = _real_tokens(math.prod(shape), sizes.total, sizes, variation).sum(-1)
            lengths[:1] = sizes.total  # a graph may take the padded length from the longest row
            return lengths.reshape(shape) - (spec.kind is InputKind.LAST_KEYS)
        case InputKind.TOTAL:
            return sizes.total
        case InputKind.PAST:
            return sizes.past
        case InputKind.SCALES:
            return random.uniform(0.005, 0.02, shape)
        case InputKind.STATE if dtype == ir.DataType.INT8 and shape[-1] > SCALE_BYTES:
            return encode(random.standard_normal((*shape[:-1], shape[-1] - SCALE_BYTES), np.float32))
        case InputKind.CODES:
            words = np.dtype(f"u{max(dtype.bitwidth // 8, 1)}")  # the cast to the input's type wraps around
            return random.integers(0, 2**dtype.bitwidth, shape, words)
    if dtype.is_string():
        return random.integers(0, 10, shape).astype(str)  # text that a Cast can read too
    if dtype.is_floating_point():
        # A lone float is a speed, a temperature or a scale, and those are positive.
        lone = all(dim == 1 for dim in spec.dims or ()) and math.prod(shape) == 1
        return random.uniform(0.8, 1.25) if lone else random.standard_normal(shape, np.float32)
    if spec.rows:
        tokens = random.integers(0, spec.rows, shape)
        padded = spec.pad is not None and len(shape) == 2
        return (
            np.where(_real_tokens(shape[0], shape[1], sizes, variation), tokens, spec.pad or 0)
            if padded
            else tokens
        )
    if spec.name.startswith("token_type"):
        return 0
    if len(shape) > 1 or dtype == ir.DataType.BOOL:
        return random.integers(0, 2, shape)
    return 1  # a lone integer is a count or a length


def _real_tokens(rows: int, length: int, sizes: StepSizes, variation: Variation) -> NDArray[np.bool_]:
    """False where a token is padding. Every row keeps at least one token."""
    if variation.padding is None:
        return np.ones((rows, length), bool)
    real = np.ones((rows, length + variation.to_come), bool)
    past = length if variation.to_come else sizes.past
    # GroupQueryAttention subtracts the new tokens from a row's real ones, which must not go below zero.
    most = min(real.shape[1] // 2, (past or length) - 1)
    for row in range(rows if most > 0 else 0):
        count = max(most - row % 3, 1)
        match PADDINGS[(variation.padding + row) % len(PADDINGS)]:
            case "left":
                real[row, :count] = False
            case "right":
                real[row, -count:] = False
            case "holes":
                real[row, 1 : 2 * count : 2] = False
    if variation.past_on_left:
        real[:, :past] = np.sort(real[:, :past])
    return real[:, :length]


def _positions(shape: Shape, sizes: StepSizes, variation: Variation) -> NDArray[Any]:
    """As in generation, padding takes up no position."""
    rows = shape[-2] if len(shape) > 1 else 1
    real = _real_tokens(rows, sizes.past + shape[-1], sizes, variation if len(shape) > 1 else Variation())
    positions: NDArray[Any] = np.maximum(real.cumsum(-1) - 1, 0)
    return positions[:, sizes.past :].reshape(shape[-2:])


def _mask(spec: Input, shape: Shape, sizes: StepSizes, variation: Variation, random: Generator) -> Any:
    masking, padded = spec.masking, variation.padding is not None
    spare = max(shape[-1] - sizes.total, 0) if spec.masks_buffer else 0
    rows, shape = shape[0] if len(shape) > 1 else 1, (*shape[:-1], shape[-1] - spare)
    seen = _real_tokens(rows, shape[-1], sizes, variation)
    seen = seen.reshape(shape[:-1][:1] + (1,) * (len(shape) - 2) + shape[-1:])
    if len(shape) > 2 and not masking.attends:
        seen = random.random(shape) < 0.7
    elif len(shape) > 2:
        # A mask for each query is causal as a rule, but nothing says that it must be.
        new, total = shape[-2:]
        own = np.eye(new, total, total - new, dtype=bool)
        causal = np.tri(new, total, total - new, dtype=bool)
        seen = seen & (own | (random.random(shape) < 0.8)) if padded else causal
    seen = np.pad(seen, [(0, 0)] * (seen.ndim - 1) + [(0, spare)])
    if masking.hidden > -math.inf:
        return np.where(seen, masking.shown, masking.hidden)
    lowest = float((spec.dtype or ir.DataType.FLOAT).min)
    return np.where(seen, random.standard_normal((*shape[:-1], seen.shape[-1])) * padded, lowest)
