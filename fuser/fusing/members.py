"""The models of a folder, and which of the options are meant for each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fuser import io
from fuser.errors import FuserError, flag
from fuser.formats import LAST_LOGITS
from fuser.fusing.options import Options
from fuser.fusing.patterns import check_patterns
from fuser.fusing.progress import part
from fuser.io.folders.listing import Listing
from fuser.passes.decoding.last_logits import MASK_OPSET
from fuser.run.measured import MeasuredModel
from matchers.interface.pairs import Outline, Pair, pairs_among

_HYBRIDS_RELEASE = "1.31"
"""The oldest onnxruntime under genai 0.18, which a hybrid needs."""


@dataclass(frozen=True)
class Member:
    name: str
    path: Path
    data_files: frozenset[Path]
    inputs: frozenset[str]
    opset: int
    last_logits: str | None
    """The mark of an earlier `--last-logits`."""
    outline: Outline
    """Empty unless an option depends on it."""

    @classmethod
    def of(cls, root: Path, name: str, *, outlined: bool) -> "Member":
        """Reads no weights, so a bad file is refused before the work on any other."""
        source = io.load(path := root / name)
        inputs = frozenset(value.name or "" for value in source.model.graph.inputs)
        opset, mark = source.model.opset_imports.get("", 0), source.model.metadata_props.get(LAST_LOGITS)
        outline = Outline.of(MeasuredModel(path, "", path).interface) if outlined else Outline()
        return cls(name, path, source.data_files, inputs, opset, mark, outline)

    @property
    def data_suffix(self) -> str:
        """Hugging Face's libraries fetch `model.onnx_data` by that name, so a model that has one keeps it."""
        return "_data" if Path(f"{self.path}_data").resolve() in self.data_files else ".data"


def members_of(listing: Listing, options: Options) -> list[Member]:
    are_several = (options.shared_cache or options.check or options.skip_padding) and len(listing.models) > 1
    outlined = options.last_logits or options.genai or are_several
    check_patterns([listing.root / name for name in listing.models], options)
    return [Member.of(listing.root, name, outlined=outlined) for name in listing.models]


def pairs_of(members: Sequence[Member]) -> list[Pair]:
    return pairs_among({each.name: each.outline for each in members})


def decoders_among(members: Sequence[Member], options: Options) -> list[Member]:
    """Those that take a cache, if an option asks. A lone model counts, and says itself why it is none."""
    if not options.shared_cache or len(members) == 1:
        return list(members)
    return [each for each in members if each.outline.is_decoder]


def passes_caches(members: Sequence[Member], decoders: Sequence[Member]) -> bool:
    """Whether a decoder gets keys and values, or what they are made of, from another model."""
    others = (each for each in members if each not in decoders)
    return bool(pairs_of(members)) or any(any(x.outline.starts(y.outline)) for x in others for y in decoders)


def _encoders_among(members: Sequence[Member], pairs: Sequence[Pair]) -> list[Member]:
    """Those with a mask, whose padding no other model reads. A lone model says itself why it is none."""
    others = {name for x in pairs for name in (x.first, x.step, *[x.encoder] * (not x.masks))}
    found = [
        each
        for each in members
        if not each.outline.is_decoder and each.name not in others
        if each.outline.masks or each.outline.has_logits
        if not (each.outline.has_logits and any(any(each.outline.starts(x.outline)) for x in members))
    ]
    return found if len(members) > 1 else list(members)


def applicable(options: Options, members: Sequence[Member]) -> Options:
    """Without those of `--fast` that are for no model of the folder. One that was given is an error."""
    reasons = {}
    if options.shared_cache and not decoders_among(members, options):
        reasons["shared_cache"] = "no model of the folder takes a cache"
    opsets = [each.opset for each in members if each.outline.has_logits]
    if options.last_logits and not opsets:
        reasons["last_logits"] = "no model of the folder gives logits"
    elif "last_logits" in options.implied and min(opsets) < MASK_OPSET:
        reasons["last_logits"] = f"it follows genai's padding only from opset {MASK_OPSET}"
    if options.skip_padding and not _encoders_among(members, pairs_of(members)):
        reasons["skip_padding"] = (
            "the folder has no encoder that takes a mask, and whose decoder takes that mask too"
        )
    for name in (name for name in reasons if name not in options.implied):
        raise FuserError(f"{flag(name)} cannot be applied: {reasons[name]}")
    return options.without(reasons)


def options_for_each(
    options: Options, members: Sequence[Member], decoders: Sequence[Member]
) -> Iterator[tuple[Member, Options, list[str]]]:
    """Each model with its own options, and with the flags that are not for it."""
    if (given := options.inputs) is not None:
        from fuser.run.inputs.given import read_arrays  # it loads onnxruntime

        given = read_arrays(given)
    shapes, arrays = _for_each(options.input_shapes, members), _for_each(given, members)
    pairs = pairs_of(members)
    encoders = _encoders_among(members, pairs) if options.skip_padding else []
    for index, member in enumerate(members):
        own = replace(
            options,
            report=None,
            left_out={} if len(members) > 1 else options.left_out,  # The folder says it once.
            keeps_inputs=not options.genai,
            input_shapes=shapes[index],
            inputs=arrays[index],
            whisper=options.genai and any(member.name in (x.encoder, x.step) for x in pairs),
            progress=part(options.progress, index / len(members), (index + 1) / len(members)),
        )
        is_hybrid = member.outline.caches != member.outline.keys_and_values
        if options.genai and is_hybrid and options.profile.runtime == "onnxruntime":
            own = replace(own, runtime_version=options.runtime_version or _HYBRIDS_RELEASE)
        spared = []
        if options.shared_cache and member not in decoders:
            gives = frozenset(_narrowed(member, decoders, pairs, genai=options.genai))
            own = replace(own, shared_cache=False, genai=False, gives_caches=gives)
            spared.append("shared_cache")
        if options.last_logits and not member.outline.has_logits:
            own = replace(own, last_logits=False)
            spared.append("last_logits")
        if options.skip_padding and member not in encoders:
            own = replace(own, skip_padding=False)
            spared.append("skip_padding")
        flags = [flag(name) for name in spared if name not in options.implied]
        own = replace(own, implied=own.implied.difference(spared))
        yield member, own, [] if own.whisper else flags  # the flags are for the pair


def _narrowed(
    member: Member, decoders: Sequence[Member], pairs: Sequence[Pair], *, genai: bool
) -> Iterator[str]:
    """Its outputs that a decoder takes in the type of `--cache-type`. Only in genai are an encoder's so."""
    served = {pair.step: pair for pair in pairs if pair.encoder == member.name}
    for each in decoders:
        if not served:
            yield from member.outline.starts(each.outline)
        elif genai and each.name in served:
            yield from (served[each.name].encoded[x.name] for x in each.outline.cross)


def _for_each(given: Mapping[str, Any] | None, members: Sequence[Member]) -> list[Any]:
    """Shapes or arrays go to every model that has an input of their name."""
    if not isinstance(given, Mapping):
        return [given] * len(members)
    for name in given:
        if not any(name in member.inputs for member in members):
            raise FuserError(f"no model of the folder has an input {name!r}")
    return [{name: given[name] for name in given if name in member.inputs} or None for member in members]
