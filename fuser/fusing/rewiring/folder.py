"""Which pairs of a folder are rewired, and the files that then stand in for their members."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir

from fuser import io
from fuser.errors import FuserError, shown
from fuser.formats import CROSS_CACHE, DOMAIN
from fuser.fusing.members import Member, pairs_of
from fuser.fusing.options import Options
from fuser.fusing.rewiring.cross import add_to_encoder, computed_from, keys_and_values, take_as_inputs
from fuser.fusing.rewiring.one_graph import (
    declare_as,
    drop_ends,
    hide_later_tokens,
    keep_branch,
    stop_copying,
)
from fuser.graph.arranging import Unavailable
from fuser.graph.editing import drop_unused_imports
from fuser.graph.inlining import inline
from fuser.operators.operator import MICROSOFT
from fuser.registry import interface_of
from fuser.run.measured import MeasuredModel
from matchers.interface.inputs import InputKind
from matchers.interface.pairs import Pair, pair_of

_REPLACED = (InputKind.ENCODED, InputKind.BRANCH)


@contextmanager
def rewired(
    originals: Sequence[Member], options: Options, near: Path | None = None
) -> Iterator[tuple[list[Member], list[str]]]:
    """The members that are to be fused, and notes. genai runs one pair, so it gets only the likeliest.

    optimum needs its decoders as they are, and most project once already. So only `--genai` joins them.
    The stand-ins lie in `near`, or else in the temporary folder.
    """
    members, notes = {each.name: each for each in originals}, list[str]()
    pairs, unused = pairs_of(originals) if options.shared_cache else [], set[str]()
    if options.genai and pairs:
        unused = {name for pair in pairs for name in (pair.encoder, pair.first, pair.step)}
        unused, pairs = unused - {pairs[0].encoder, pairs[0].step}, pairs[:1]
    if "shared_cache" in options.implied and not options.is_built:  # --fast keeps the inputs and outputs
        steps = (x.step for x in pairs if x.first == x.step)
        slow = (x for x in steps if not members[x].outline.cross and not members[x].outline.is_merged)
        notes += [f"--shared-cache would spare {x} work at every step, but changes its inputs" for x in slow]
        pairs = []
    outlines = {each.name: each.outline for each in originals}
    served = Counter(pair.encoder for name in outlines if (pair := pair_of(name, outlines)))
    with TemporaryDirectory(prefix="onnx-fuser-", dir=near) if pairs else nullcontext("") as scratch:
        for pair in pairs:
            is_alone = options.genai or served[pair.encoder] == 1
            notes += _rewire(_Rewiring(pair, members, Path(scratch)), genai=options.genai, is_alone=is_alone)
        try:
            yield [each for name, each in members.items() if name not in unused], notes
        except FuserError as error:  # it names the user's file, and not its stand-in
            for each in originals:
                error.args = (str(error).replace(shown(members[each.name].path), shown(each.path)),)
            raise


def _rewire(work: "_Rewiring", *, genai: bool, is_alone: bool) -> Iterator[str]:
    """Gives the notes. An encoder takes over the work of a decoder only if it `is_alone` in serving that."""
    pair, step = work.pair, work.members[work.pair.step]
    is_split = pair.first != pair.step or step.outline.is_merged
    if genai if is_split else is_alone and not step.outline.cross:
        try:
            work.move(is_split=is_split)
            yield (
                f"{pair.encoder} now also gives the keys and values of cross-attention, and {pair.step} "
                "takes them, for the prompt and for every step"
            )
        except _Refused as error:
            if is_split:
                message = f"--genai needs one decoder for the prompt and for every step, and {error}"
                raise FuserError(f"{shown(step.path)}: {message}") from None
            yield f"{pair.step} still reads the encoder's output at every step, as {error}"
    elif step.outline.copies_cross:
        work.stop_copying()
        yield f"{pair.step} no longer returns the keys and values of cross-attention that it was given"


class _Refused(Exception):
    """The message is the end of a sentence."""


@dataclass
class _Rewiring:
    pair: Pair
    members: dict[str, Member]
    """Stand-ins take their places here."""
    scratch: Path

    @cached_property
    def _sources(self) -> dict[str, io.Source]:
        return {name: self._loaded(name) for name in (self.pair.encoder, self.pair.step)}

    @property
    def _encoder(self) -> ir.Model:
        return self._sources[self.pair.encoder].model

    @property
    def _decoder(self) -> ir.Model:
        return self._sources[self.pair.step].model

    def stop_copying(self) -> None:
        stop_copying(self._decoder)
        self._saved(self.pair.step)
        self._stand_in(self.pair.step)

    def move(self, *, is_split: bool) -> None:
        from fuser.fusing.rewiring.check import Reference  # it loads onnxruntime

        pair, found = self.pair, interface_of(self._decoder)
        needless = [x.value for x in found.inputs if x.is_cross or x.kind in _REPLACED]
        copies = {found.presents.get(x.name) for x in found.inputs if x.is_cross}
        keep_branch(self._decoder, with_past=True)
        drop_ends(self._decoder, [x for x in self._decoder.graph.outputs if x.name in copies], ())
        try:
            cross = self._join() if is_split else self._hoist()
        except Unavailable:
            raise _Refused("its keys and values cannot be computed in the encoder") from None
        drop_ends(self._decoder, (), needless)
        encoder, first = self._saved(pair.encoder), self.members[pair.first].path
        try:
            reference = Reference(encoder, MeasuredModel(first, "", self.scratch / "first.onnx"), pair)
        except FuserError as error:
            raise _Refused(f"the change cannot be checked: {error}") from None
        fault = reference.fault(self._saved(pair.step), cross, in_pieces=is_split)
        if fault and is_split:
            hide_later_tokens(self._decoder)
            fault = reference.fault(self._saved(pair.step), cross, in_pieces=True)
        if fault:
            raise _Refused(f"the changed decoder fails its check: {fault}")
        self._stand_in(pair.encoder, pair.step)

    def _stand_in(self, *names: str) -> None:
        self.members.update((name, Member.of(self.scratch, name, outlined=True)) for name in names)

    def _join(self) -> dict[str, str]:
        """The decoder of the steps stays, and the encoder takes over from that of the prompt."""
        first = self._loaded(self.pair.first).model
        keep_branch(first, with_past=False)
        declare_as(self._decoder, first)
        cross = {x.name: self.pair.started[x.name] for x in self.members[self.pair.step].outline.cross}
        named = {x.name or "": x for x in first.graph.outputs if x.name in cross.values()}
        add_to_encoder(self._encoder, first, self._fed(first), named)
        return cross

    def _hoist(self) -> dict[str, str]:
        """The new inputs and outputs have the names that genai's builder gives them."""
        decoder, fed = self._decoder, self._fed(self._decoder)
        drop_ends(decoder, computed_from(decoder, fed), ())
        values = keys_and_values(decoder, list(fed))
        if not values or len(values) % 2:
            raise _Refused("no keys and values were found that come from that output alone")
        names = [f"{kind}_cross_{layer}" for layer in range(len(values) // 2) for kind in ("key", "value")]
        pasts, presents = ([f"{stem}_{name}" for name in names] for stem in ("past", "present"))
        add_to_encoder(self._encoder, decoder, fed, dict(zip(presents, values, strict=True)))
        take_as_inputs(decoder, list(fed), dict(zip(pasts, values, strict=True)))
        return dict(zip(pasts, presents, strict=True))

    def _fed(self, decoder: ir.Model) -> dict[ir.Value, ir.Value]:
        outputs, encoded = {x.name: x for x in self._encoder.graph.outputs}, self.pair.encoded
        return {x: outputs[encoded[x.name]] for x in decoder.graph.inputs if x.name and x.name in encoded}

    def _loaded(self, name: str) -> io.Source:
        """A function in onnxruntime's domains may stand for one of its kernels, so it stays."""
        source = io.load(self.members[name].path)
        inline(source.model, {key for key in source.model.functions if key[0] not in ("", MICROSOFT)})
        return source

    def _saved(self, name: str) -> MeasuredModel:
        source, path = self._sources[name], self.scratch / name
        source.model.metadata_props[CROSS_CACHE] = "1"
        drop_unused_imports(source.model, [DOMAIN])
        path.parent.mkdir(parents=True, exist_ok=True)
        suffix = self.members[name].data_suffix
        io.save(source.model, path, source=source, external_data=source.external, data_suffix=suffix)
        return MeasuredModel(path, "", self.scratch / "copy.onnx")
