"""`--check` on the encoder-decoders of a folder. Each of their models has also been checked alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fuser.errors import CheckError, FuserError
from fuser.fusing.members import Member, pairs_of
from fuser.fusing.model import QUANTIZED
from fuser.fusing.options import Options
from fuser.results.report import Caution
from fuser.results.runs import Verification
from fuser.run.generation import EncoderDecoder, measured_among
from fuser.run.verify.folders import FolderPair, Samples
from fuser.run.verify.verification import distances, judge
from matchers.interface.pairs import Pair, pair_of


class FolderCheck:
    """`work` has the members that stand in for the `originals`, each with its options."""

    def __init__(
        self, originals: Sequence[Member], work: Sequence[tuple[Member, Options]], scratch: Path
    ) -> None:
        self._originals, self._members, self._scratch = originals, [member for member, _ in work], scratch
        self._work = {member.name: options for member, options in work}
        self.pairs = pairs_of(self._members)

    def samples(self, name: str) -> Samples:
        pair = pair_of(name, {each.name: each.outline for each in self._members})
        try:
            return Samples() if pair is None else Samples.of(self._side(pair, _paths(self._members)))
        except FuserError:
            return Samples()  # the check of the model at fault says why

    def reference(self, name: str) -> Path | None:
        """Where a model of a pair is to be kept with its quantized weights, if it gets any."""
        is_paired = any(name in (x.encoder, x.first, x.step) for x in self.pairs)
        return self._scratch / "quantized" / name if is_paired else None

    def wholes(self, stage: Path, notes: list[str]) -> Iterator[tuple[str, Verification]]:
        """By the names of the models. Raises CheckError where the result must not be written."""
        before = {pair.step: pair for pair in pairs_of(self._originals)}
        for pair in self.pairs:
            label = " + ".join(dict.fromkeys((pair.encoder, pair.first, pair.step)))
            try:
                found = self._verify(before.get(pair.step, pair), pair, stage)
            except FuserError as error:
                notes.append(Caution(f"{label} were checked only one by one, as {error}"))
                continue
            if not (found.passed or found.inconclusive):
                message = f"{label}: --check failed, so nothing was written: {found.summary}"
                raise CheckError(message, None, found)
            yield label, found

    def _verify(self, before: Pair, pair: Pair, stage: Path) -> Verification:
        options, paths = self._work[pair.encoder], _paths(self._members)
        limits = options.rtol, options.atol
        original = self._side(before, _paths(self._originals))
        result = self._side(pair, {name: stage / name for name in paths})
        kept = {name: path for name in result.models if (path := self.reference(name)) and path.exists()}
        if not kept:
            return judge(FolderPair(original, result), *limits)
        # The matrices were quantized in the stand-ins, so those link the original to the reference.
        if any(paths[name] != _paths(self._originals)[name] for name in result.models):
            found = judge(FolderPair(original, self._side(pair, paths)), *limits)
            if not found.passed:
                return found
        found = judge(FolderPair(self._side(pair, paths | kept), result), *limits)
        apart = distances(FolderPair(original, result)) if found.outputs else ()
        return replace(found, notes=(QUANTIZED, *found.notes), distances=apart)

    def _side(self, pair: Pair, paths: Mapping[str, Path]) -> EncoderDecoder:
        models = measured_among({x: paths[x] for x in (pair.encoder, pair.first, pair.step)}, self._scratch)
        options = self._work[pair.encoder]
        return EncoderDecoder("the original", pair, models, options.input_shapes, options.inputs)


def _paths(members: Sequence[Member]) -> dict[str, Path]:
    return {each.name: each.path for each in members}
