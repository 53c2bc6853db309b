"""Runs a rewired pair beside the decoder that took the prompt in the original."""

from collections.abc import Mapping
from dataclasses import replace

from fuser.errors import FuserError
from fuser.run.engine import Arrays
from fuser.run.inputs.feeds import Feeder
from fuser.run.inputs.sizing import StepSizes
from fuser.run.measured import MeasuredModel
from fuser.run.verify.comparing import choose_tolerance, coarsest_type, compare
from fuser.run.verify.modes import RunMode, load
from matchers.interface.inputs import InputKind
from matchers.interface.pairs import Pair

_BATCH, _SOURCE, _PROMPT = 2, 11, 7
_PIECES = (3, 3, 1)
_MODE = RunMode(exact=True)


class Reference:
    """The original's logits for a prompt. The new encoder still gives all that the old one did."""

    def __init__(self, encoder: MeasuredModel, first: MeasuredModel, pair: Pair) -> None:
        feeder = Feeder(encoder)
        feed = feeder.feed(StepSizes(_BATCH, _SOURCE))
        with load(encoder, _MODE, feeder.limits) as run:
            self._encoded = run(feed.arrays)
        self._lasting = {name: self._encoded[output] for name, output in pair.encoded.items()}
        batch, length, *_ = next(iter(self._lasting.values())).shape
        self._lasting |= {name: feed.arrays[mask] for name, mask in pair.masks.items()}
        feeder = Feeder(first)
        prompt = feeder.feed(StepSizes(batch, _PROMPT, encoded=length))
        self._sizes, self._prompt = prompt.sizes, prompt.arrays
        with load(first, _MODE, feeder.limits) as run:
            self._logits = run(prompt.arrays | self._lasting)[_logits(first)]

    def fault(self, decoder: MeasuredModel, cross: Mapping[str, str], *, in_pieces: bool) -> str | None:
        """Why the decoder cannot stand in, if so. `cross` has the encoder's output for each new input."""
        feeder, found = Feeder(decoder), decoder.interface
        lasting = self._lasting | {name: self._encoded[output] for name, output in cross.items()}
        tokens = [each.name for each in found.of_kind(InputKind.TOKENS, InputKind.EMBEDDED)]
        # Codes whose scale comes from all the tokens of a run differ when the prompt is cut.
        rounds = any(node.op_type.startswith("DynamicQuantize") for node in decoder.model.graph.all_nodes())
        tolerance = choose_tolerance(coarsest_type(decoder), "exact", None, None)
        try:
            with load(decoder, _MODE, feeder.limits) as run:
                for pieces in [(self._sizes.sequence,), _PIECES][: 1 + (in_pieces and not rounds)]:
                    past, caches = 0, Arrays()
                    for count in pieces:
                        part = slice(past, past + count)
                        feed = feeder.feed(replace(self._sizes, sequence=count, past=past)).arrays
                        feed |= {name: self._prompt[name][:, part] for name in tokens if name in self._prompt}
                        outputs = run(feed | lasting | caches)
                        logits = outputs[_logits(decoder)]
                        if not compare("", self._logits[:, part], logits, tolerance).passed:
                            return f"it gives other logits for {count} tokens after a past of {past}"
                        caches = {name: outputs[present] for name, present in found.presents.items()}
                        past += count
        except FuserError as error:
            return str(error)
        return None


def _logits(decoder: MeasuredModel) -> str:
    return (decoder.interface.logits or decoder.model.graph.outputs[0]).name or ""
