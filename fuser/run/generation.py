"""An encoder and its decoders, and the calls in which a user generates with them."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fuser.errors import FuserError, shown
from fuser.io.folders.listing import Listing
from fuser.run.calls import Call
from fuser.run.inputs.feeds import Feed, Feeder, Variation, in_buffers, pairs, shareable
from fuser.run.inputs.given import Inputs, InputShapes
from fuser.run.inputs.sizing import StepSizes
from fuser.run.isolation import Limits
from fuser.run.measured import MeasuredModel
from matchers.interface.inputs import InputKind
from matchers.interface.pairs import Outline, Pair, pairs_among

_SPARE_PLACES = 5
_NEW_TOKENS = (InputKind.TOKENS, InputKind.EMBEDDED)


@dataclass(frozen=True)
class Script:
    """What is generated from, whichever folder does it."""

    source: Feed
    """The encoder's."""
    tokens: Sequence[NDArray[Any]]
    """The prompt, and then one token for each step. They are made up, so that every folder gets the same."""
    bound: bool
    """One buffer is past and present, for a decoder that can."""

    @property
    def total(self) -> int:
        return sum(each.shape[1] for each in self.tokens)

    @property
    def variation(self) -> Variation:
        return self.source.variation

    def describe(self) -> str:
        return f"{self.source.describe()}, a prompt of {self.tokens[0].shape[1]}, {self.total} tokens in all"


class EncoderDecoder:
    """`models` has those that `pair` names. The given shapes and arrays are the encoder's."""

    def __init__(
        self,
        label: str,
        pair: Pair,
        models: Mapping[str, MeasuredModel],
        input_shapes: InputShapes | None = None,
        inputs: Inputs | None = None,
        depth: int = 0,
    ) -> None:
        self.label, self.pair = label, pair
        self.models = {name: models[name] for name in (pair.encoder, pair.first, pair.step)}
        """In running order."""
        self.feeders = {name: Feeder(models[name], depth=depth) for name in (pair.first, pair.step)}
        self.feeders[pair.encoder] = Feeder(models[pair.encoder], input_shapes, inputs)
        limits = [each.limits for each in self.feeders.values()]
        self.limits = Limits(sum(each.memory for each in limits), sum(each.seconds for each in limits))
        self.buffers = shareable(models[pair.step])

    def script(
        self, source: StepSizes, prompt: int, steps: int, variation: Variation, *, bound: bool
    ) -> Script:
        feed, tokens = self.feeders[self.pair.encoder].feed(source, variation), []
        batch = next((len(array) for array in feed.arrays.values() if array.ndim), 1)
        for number in range(1 + steps):
            feeder = self.feeders[self.pair.step if number else self.pair.first]
            name, sizes = self._tokens(feeder), StepSizes(batch, 1 if number else prompt)
            others = {spec.name for spec in feeder.interface.inputs} - {name}
            seed = Variation(variation.seed * (1 + steps) + number)
            tokens.append(feeder.feed(sizes, seed, without=others).arrays[name])
        return Script(feed, tokens, bound)

    def encoding(self, source: Feed) -> Call:
        """The inputs that another exporter names otherwise are paired in their order."""
        given = source.arrays
        own = self.feeders[self.pair.encoder].feed(source.sizes, source.variation).arrays
        own |= dict(
            zip((x for x in own if x not in given), (given[x] for x in given if x not in own), strict=False)
        )
        types = {x.name: x.dtype.numpy() for x in self.models[self.pair.encoder].interface.inputs if x.dtype}
        arrays = {
            name: x.astype(types[name], copy=False) for name, x in (own | given).items() if name in types
        }
        return Call(self.pair.encoder, arrays)

    def calls(self, script: Script, filler: float = 0.0) -> list[Call]:
        """The encoder's, the prompt's, and one for each step. `filler` is what a new buffer holds."""
        pair, calls, past = self.pair, [self.encoding(script.source)], 0
        capacity, shared = script.total + _SPARE_PLACES, pairs(self.buffers) if script.bound else {}
        masks = {name: calls[0].arrays[mask] for name, mask in pair.masks.items() if mask in calls[0].arrays}
        for tokens in script.tokens:
            model = pair.step if past else pair.first
            feeder, takes = self.feeders[model], self.takes(model, len(calls))
            is_bound = bool(shared) and model == pair.step
            # The prompt's own decoder, if there is one, gives a cache that has no room to spare.
            growing = [x for x in self.buffers if x.grows] if is_bound and calls[-1].model != model else []
            sizes = StepSizes(len(tokens), tokens.shape[1], past, encoded=1, capacity=capacity)
            feed = feeder.feed(sizes, without=takes.keys() - {each.past for each in growing})
            arrays = in_buffers(feed, growing, capacity, filler) | (feeder.lengths(sizes) if is_bound else {})
            for name, array in {**masks, self._tokens(feeder): tokens}.items():
                if name in arrays:
                    arrays[name] = array.astype(arrays[name].dtype)
            calls.append(Call(model, arrays, shared if is_bound else {}, takes))
            past += tokens.shape[1]
        return calls

    def takes(self, model: str, number: int) -> dict[str, tuple[int, str]]:
        """What `model` gets from earlier calls, if it makes the call of this number."""
        interface = self.models[model].interface
        takes = {name: (0, output) for name, output in self.pair.encoded.items()}
        if number > 1:
            takes |= {name: (1, output) for name, output in self.pair.started.items()}
        if number > 2:
            own = (x.name for x in interface.inputs if x.name in interface.presents and not x.is_cross)
            takes |= {name: (number - 1, interface.presents[name]) for name in own}
        return {x.name: takes[x.name] for x in interface.inputs if x.name in takes}

    def _tokens(self, feeder: Feeder) -> str:
        if not (found := [x for x in feeder.interface.of_kind(*_NEW_TOKENS) if x.rank > 1]):
            raise FuserError(f"{self.label}: no input of its decoder takes a batch of tokens")
        return found[0].name


def measured_among(paths: Mapping[str, Path], scratch: Path) -> dict[str, MeasuredModel]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    return {name: MeasuredModel(paths[name], "", folder / f"{n}.onnx") for n, name in enumerate(paths)}


def is_folder(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and Path(given).is_dir()


def in_folder(root: Any, scratch: Path, **given: Any) -> list[EncoderDecoder]:
    """Each way to generate with it, the likeliest first."""
    if not is_folder(root):
        name = shown(root) if isinstance(root, str | os.PathLike) else "a model in memory"
        raise FuserError(f"{name}: this is no folder, so it cannot be compared with one")
    listing = Listing.of(Path(root))
    models = measured_among({name: listing.root / name for name in listing.models}, scratch)
    if not (found := pairs_among({name: Outline.of(each.interface) for name, each in models.items()})):
        raise FuserError(
            f"{shown(listing.root)}: this is a folder without an encoder and a decoder that has a cache; "
            f"name a model file, such as {listing.models[0]!r}"
        )
    return [EncoderDecoder(os.fspath(root), pair, models, **given) for pair in found]
