"""Two encoder-decoders as wholes: each decoder reads its own encoder, and its own cache at every step."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace

import numpy as np

from fuser.errors import FuserError
from fuser.formats import LAST_LOGITS
from fuser.graph.padding import SkippedPadding
from fuser.run.calls import Call
from fuser.run.engine import Arrays, EngineError
from fuser.run.generation import EncoderDecoder, Script
from fuser.run.inputs.feeds import PADDINGS, Variation, buffers_of
from fuser.run.inputs.sizing import StepSizes
from fuser.run.isolation import Crash
from fuser.run.verify.cases import LONG
from fuser.run.verify.comparing import coarsest_accuracy, coarsest_mode, coarsest_type
from fuser.run.verify.convention import JUNK
from fuser.run.verify.modes import RunMode, load, references
from fuser.run.verify.pair import UNROUNDED, Compared
from fuser.run.verify.skipped import without_padding

_STEPS = 4
_PROMPT, _LATER = "logits of the prompt", "logits of the steps"
_SAMPLE = StepSizes(3, LONG)  # no case of a single model is larger


class FolderPair(Compared[EncoderDecoder, Script]):
    """Beside the logits, the outputs that have one name in both are compared, whichever model gives them."""

    def __init__(self, original: EncoderDecoder, result: EncoderDecoder) -> None:
        given, theirs, original = original, [*result.models.values()], copy(original)
        original.models = {name: each.as_reference_for(theirs) for name, each in given.models.items()}
        ours = [*original.models.values()]
        cache_types = [x.dtype for model in theirs for x in model.interface.inputs if x.state]
        dtype = coarsest_type(ours[0], [*map(coarsest_type, ours), *cache_types])
        modes = [coarsest_accuracy(x.model) for x in ours] + [
            coarsest_accuracy(x.model, x.model) for x in theirs
        ]
        accuracy = coarsest_mode(modes)
        super().__init__(original, result, {_PROMPT, _LATER}, dtype, accuracy)
        self.notes += [UNROUNDED] * (original.models != given.models)
        self._names = _sources(original).keys() & _sources(result).keys()
        self._last_only = any(model.is_marked(LAST_LOGITS) for model in (*ours, *theirs))
        self._skipped = SkippedPadding.of(theirs[0].model)
        padding = PADDINGS.index("right") if original.feeders[original.pair.encoder].can_pad else None
        scripts = [
            original.script(StepSizes(1, 16), 5, _STEPS, Variation(0), bound=False),
            original.script(StepSizes(1, 9), 1, _STEPS, Variation(1), bound=True),
            original.script(StepSizes(2, 11), 3, _STEPS, Variation(2, padding), bound=True),
        ]
        self._find_reference(scripts)
        if result.buffers:
            self.note("the result's cache grows in the first run, and is one shared buffer in the others")

    def _find_reference(self, scripts: list[Script]) -> None:
        """A batch that the original refuses is left out."""
        refusals = []
        for mode, note in max((list(references(x)) for x in self.original.models.values()), key=len):
            for self.feeds in (scripts, scripts[:2]) if not mode.evaluator else ():
                try:
                    self._reference = mode
                    self.outputs(self.original, mode)
                except EngineError as error:
                    refusals.append(error)
                    continue
                self.notes += [note] if note else []
                if self.feeds is not scripts:
                    self.note(f"left out a batch, as for the original {refusals[-1]}")
                return
        raise FuserError(f"{self.original.label} cannot serve as the reference: {refusals[0]}")

    def _rounds(self, side: EncoderDecoder) -> bool:
        return any(coarsest_accuracy(each.model) != "exact" for each in side.models.values())

    def _run_all(self, side: EncoderDecoder, mode: RunMode) -> list[Arrays]:
        scripts = [replace(x, bound=x.bound and side is self.result) for x in self.feeds]
        runs = generate(side, [side.calls(script, JUNK) for script in scripts], mode)
        return [self._comparable(side, *each) for each in zip(scripts, runs, strict=True)]

    def _comparable(self, side: EncoderDecoder, script: Script, outputs: list[Arrays]) -> Arrays:
        first, step = (side.models[name].interface for name in (side.pair.first, side.pair.step))
        prompt, later = ((x.logits or x.flow.graph.outputs[0]).name or "" for x in (first, step))
        source = self.result.encoding(script.source).arrays
        outputs = [
            without_padding(outputs[0], source, self._skipped, is_original=side is self.original),
            *outputs[1:],
        ]
        found = {
            _PROMPT: outputs[1][prompt][:, -1:] if self._last_only else outputs[1][prompt],
            _LATER: np.concatenate([each[later] for each in outputs[2:]], 1),
        }
        found |= {
            name: outputs[number][name] for name, number in _sources(side).items() if name in self._names
        }
        if self._skipped:  # the decoder hides the keys and values that it makes of the encoder's padding
            cross = (side.pair.started.get(x.name, "") for x in step.inputs if x.is_cross)
            mark = replace(self._skipped, outputs={x: (0, [found[x].ndim - 2]) for x in cross if x in found})
            found = without_padding(found, source, replace(mark, ends=[]), is_original=True)
        for each in (x for x in buffers_of(step) if x.present in found):
            length = min(found[each.present].shape[each.axis], script.total)
            found[each.present] = found[each.present].take(range(length), each.axis)
        return {name: array.astype(np.float32, copy=False) for name, array in found.items()}


def _sources(side: EncoderDecoder) -> dict[str, int]:
    """The outputs that a decoder takes, each with the last call that gives it."""
    pair, step = side.pair, side.models[side.pair.step].interface
    own = {step.presents.get(x.name, ""): -1 for x in step.inputs if x.state and not x.is_cross}
    found = dict.fromkeys(pair.encoded.values(), 0) | dict.fromkeys(pair.started.values(), 1) | own
    return {name: number for name, number in found.items() if name}


def generate(side: EncoderDecoder, runs: Sequence[Sequence[Call]], mode: RunMode) -> list[list[Arrays]]:
    """The outputs of each call of each run. Only one model is in memory at a time."""
    found: list[list[Arrays]] = [[] for _ in runs]
    for name in dict.fromkeys(call.model for call in runs[0]):
        where = ""
        try:
            with load(side.models[name], mode, side.limits) as run:
                for calls, outputs in zip(runs, found, strict=True):
                    for call in (each for each in calls if each.model == name):
                        where = ("", " at the prompt", " at a step")[min(len(outputs), 2)]
                        outputs.append(run(call.feed(outputs), shared=call.shared))
        except (EngineError, Crash) as error:
            raise type(error)(f"in {name}{where}, {error}") from error
    return found


@dataclass(frozen=True)
class Samples:
    """Real values for a decoder's inputs. A trained one is chaotic on encoder states of noise.

    Those are also far too large: flan-t5-small's are about 0.15.
    """

    arrays: Arrays = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, side: EncoderDecoder) -> "Samples":
        """For the decoder of the steps: the encoder's outputs, and the caches that it cannot start itself."""
        pair = side.pair
        notes = [f"the encoder's states are those of {pair.encoder}"]
        if pair.first == pair.step:
            calls = [side.encoding(side.feeders[pair.encoder].feed(_SAMPLE))]
        else:
            calls = side.calls(side.script(_SAMPLE, LONG, 0, Variation(), bound=False))
            notes = [*notes * bool(side.takes(pair.step, 1)), f"the caches are those of {pair.first}"]
        [outputs] = generate(side, [calls], RunMode())
        return cls(Call(pair.step, {}, takes=side.takes(pair.step, len(calls))).feed(outputs), tuple(notes))
