"""Which models of a folder are an encoder and its decoders, and what passes between them.

Types and sizes say which output can feed an input. Names choose among those that can.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

import onnx_ir as ir

from matchers.interface.description import Interface
from matchers.interface.flow import Flow, is_float
from matchers.interface.inputs import Input, InputKind


@dataclass(frozen=True)
class End:
    """An input or an output."""

    name: str
    dtype: ir.DataType | None
    sizes: tuple[int | None, ...]

    @classmethod
    def of(cls, value: ir.Value, flow: Flow) -> "End":
        sizes = tuple(flow.size(value, axis) for axis in range(flow.rank(value)))
        return cls(value.name or "", value.dtype, sizes)

    def fits(self, other: "End") -> bool:
        return (self.dtype, len(self.sizes)) == (other.dtype, len(other.sizes)) and all(
            a == b or None in (a, b) for a, b in zip(self.sizes, other.sizes, strict=True)
        )


@dataclass(frozen=True)
class Outline:
    """What is kept of a model's interface, which would hold its whole graph in memory."""

    is_decoder: bool = False
    has_logits: bool = False
    is_merged: bool = False
    copies_cross: bool = False
    """It returns the keys and values of cross-attention as it got them."""
    encoded: tuple[End, ...] = ()
    """The inputs that may be an encoder's output."""
    caches: tuple[End, ...] = ()
    cross: tuple[End, ...] = ()
    """The keys and values of an encoder's output that it reads."""
    masks: tuple[End, ...] = ()
    """Over an encoder's tokens, if the model is that encoder or reads its output."""
    outputs: tuple[End, ...] = ()
    """Without the logits."""
    keys_and_values: tuple[End, ...] = ()
    """Those of `caches` that are no other kind of state."""

    @classmethod
    def of(cls, found: Interface) -> "Outline":
        def ends(inputs: Iterable[Input]) -> tuple[End, ...]:
            return tuple(End.of(each.value, found.flow) for each in inputs)

        encoded, masks = found.of_kind(InputKind.ENCODED), found.of_kind(InputKind.MASK)
        if found.is_decoder:
            masks = [each for each in masks if each.masks_encoder]
        elif found.logits is not None:  # a decoder for the prompt alone, which takes no cache
            encoded = [x for x in found.of_kind(InputKind.OTHER) if x.rank == 3 and is_float(x.value)]
            lengths = {each.dims[1] for each in encoded if each.dims} - {None}
            masks = [x for x in masks if "encoder" in x.name or (x.dims and x.dims[-1] in lengths)]
        return cls(
            found.is_decoder,
            found.logits is not None,
            bool(found.of_kind(InputKind.BRANCH)),
            any(found.flow.output_of(x.value, {"Identity"}) for x in found.inputs if x.is_cross),
            ends(encoded),
            ends(x for x in found.inputs if x.state and not x.is_cross),
            ends(x for x in found.inputs if x.is_cross and x.value.uses()),
            ends(masks),
            tuple(End.of(x, found.flow) for x in found.flow.graph.outputs if x is not found.logits),
            ends(x for x in found.inputs if x.state and x.state.is_cache),
        )

    def starts(self, step: "Outline") -> Iterable[str]:
        """The outputs that are the first keys and values of that decoder, if this one takes its prompt."""
        outputs = [x for x in self.outputs if self.has_logits or "present" in x.name]
        return (_fed(step.keys_and_values, outputs) or {}).values()


@dataclass(frozen=True)
class Pair:
    """One way to generate with a folder. The keys of each mapping are inputs of either decoder."""

    encoder: str
    first: str
    """The decoder that takes the prompt."""
    step: str
    """The one that takes every later token. It is `first` too, unless optimum left the two unmerged."""
    encoded: Mapping[str, str]
    """Those that get an output of the encoder: its states, or the keys and values of cross-attention."""
    masks: Mapping[str, str]
    """Those that get an input of the encoder."""
    started: Mapping[str, str]
    """Those that get an output of the first run: its own caches, and the cross-attention's for good."""


def pairs_among(outlines: Mapping[str, Outline]) -> list[Pair]:
    """One for each decoder with a cache that has an encoder here. Those of one decoder come first."""
    found = [pair for name in outlines if outlines[name].is_decoder and (pair := pair_of(name, outlines))]
    # A rounded variant has a longer name than the model that it was made from.
    return sorted(found, key=lambda pair: (len(pair.encoder), pair.first != pair.step, len(pair.step)))


def pair_of(name: str, outlines: Mapping[str, Outline]) -> Pair | None:
    """The one in which this model makes the steps. It may be a decoder without a cache."""
    return next(_pairs(name, outlines), None)


def _pairs(name: str, outlines: Mapping[str, Outline]) -> Iterator[Pair]:
    step = outlines[name]
    if not (step.encoded or step.cross):
        return
    others = sorted(outlines, key=lambda other: (-_likeness(name, other), len(other)))
    plain = [x for x in others if not outlines[x].is_decoder]
    encoders = [x for x in plain if not outlines[x].has_logits]
    starters = [x for x in plain if outlines[x].encoded] if step.cross and not step.is_merged else []
    for first, encoder in ((x, y) for x in (name, *starters) for y in encoders):
        start, source = outlines[first], outlines[encoder]
        is_given = first == name and not step.is_merged  # then the encoder gives the keys and values
        encoded = _fed({*start.encoded, *step.encoded, *(step.cross if is_given else ())}, source.outputs)
        started = _fed({*step.caches, *(() if is_given else step.cross)}, start.outputs)
        if encoded is not None and started is not None:
            masks = _fed({*start.masks, *step.masks}, source.masks, once=False)
            yield Pair(encoder, first, name, encoded, masks or {}, started)


def _fed(inputs: Iterable[End], outputs: Sequence[End], *, once: bool = True) -> dict[str, str] | None:
    """Each input with the likeliest output that fits it, or None if one has none."""
    wanted = sorted({each.name: each for each in inputs}.values(), key=lambda each: each.name)
    choices = [(x.name, y.name) for x in wanted for y in outputs if x.fits(y)]
    words = {name: _words(name) for choice in choices for name in choice}
    found: dict[str, str] = {}
    taken: set[str] = set()
    for name, output in sorted(choices, key=lambda choice: len(words[choice[0]] ^ words[choice[1]])):
        if name not in found and not (once and output in taken):
            found[name] = output
            taken.add(output)
    return found if len(found) == len(wanted) else None


def _words(name: str) -> set[str]:
    """Those of `past_key_values.0.encoder.key` and of `present.0.encoder.key` are the same."""
    return set(re.findall(r"[a-z]+|\d+", re.sub("past|present|key_values", "", name.lower())))


def _likeness(one: str, other: str) -> float:
    """Of two files' names, apart from their roles: `decoder_model_int8` goes with `encoder_model_int8`."""
    one, other = (re.sub("(en|de)coder|_merged|_with_past", "", name) for name in (one, other))
    return SequenceMatcher(None, one, other).ratio()
