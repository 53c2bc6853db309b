"""What `bench` times: a model, or an encoder-decoder, with its inputs and its process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from fuser.errors import FuserError
from fuser.results.runs import Load
from fuser.run.bench.worker import Stopwatch
from fuser.run.calls import Call
from fuser.run.engine import EngineError, SessionSettings
from fuser.run.generation import EncoderDecoder
from fuser.run.inputs.feeds import Feed, Feeder, Variation, in_buffers, pairs, shareable
from fuser.run.inputs.given import ADVICE
from fuser.run.inputs.sizing import StepSizes
from fuser.run.isolation import Child, Limits
from fuser.run.measured import MeasuredModel
from matchers.interface.inputs import InputKind

GENERATED = 32  # the tokens of a whole sequence
_SPARE_PLACES = 16
_STEPS = "decode", "prefill"

Workload = tuple[str, int | None]
"""The kind and the depth of a Measurement."""


@dataclass(frozen=True)
class Work:
    inputs: str
    tokens: int | None
    before: Sequence[Call]
    """They compute what the timed calls take."""
    timed: Sequence[Call]


class Timed(ABC):
    limits: Limits

    def __init__(self, label: str, models: Mapping[str, MeasuredModel], *, shares_cache: bool) -> None:
        """A lone model has an empty name."""
        self.label, self._models, self.shares_cache = label, models, shares_cache

    @abstractmethod
    def workloads(self, depths: list[int]) -> list[Workload]: ...

    @abstractmethod
    def work(self, kind: str, depth: int | None, prompt: int) -> Work: ...

    def start(self, stack: ExitStack, threads: int | None) -> Load:
        """Load it as it is, or else in the nearest way that onnxruntime accepts."""
        plain = SessionSettings(tiled=any(each.tiled for each in self._models.values()), threads=threads)
        attempts = {
            None: plain,
            "loads only without its stale value_info": plain,
            "loads only with session.disable_quant_qdq, so in float": replace(plain, qdq=False),
            "loads only with graph optimization off": replace(plain, optimize=False),
        }
        refusals = []
        with self.named():
            for note, settings in attempts.items():
                self.child = Child()  # a failed load leaves memory behind
                stack.callback(self.child.close)
                self.child.limits = self.limits
                self.child.hold(Stopwatch)
                try:
                    paths = {name: each.copy if note else each.path for name, each in self._models.items()}
                    seconds = self.child.call("load", paths, settings)
                    return Load(self.label, seconds, self.child.rss(), note, tuple(filter(None, paths)))
                except EngineError as error:
                    refusals.append(error)
                    self.child.close()
            raise refusals[0]

    def call(self, method: str, *arguments: object, work: Work | None = None) -> Any:
        """A method of its Stopwatch."""
        with self.named(work):
            return self.child.call(method, *((work.before, work.timed) if work else ()), *arguments)

    @contextmanager
    def named(self, work: Work | None = None) -> Iterator[None]:
        try:
            yield
        except FuserError as error:
            where = f" on the inputs {work.inputs} {ADVICE}" if work else ""
            raise FuserError(f"{self.label}{where}: {error}") from error


class TimedModel(Timed):
    def __init__(
        self, measured: MeasuredModel, feeder: Callable[[MeasuredModel], Feeder], *, share_cache: bool
    ) -> None:
        self._buffers = shareable(measured) if share_cache else []
        super().__init__(measured.label, {"": measured}, shares_cache=bool(self._buffers))
        with self.named():
            self._feeder = feeder(measured)
        self.limits = self._feeder.limits

    def workloads(self, depths: list[int]) -> list[Workload]:
        """A decoder has steps if its past and tokens are ours to choose. --depth overrules a given past."""
        given, interface = self._feeder.given, self._feeder.interface
        if interface.is_decoder and not any(
            (spec.name in given.arrays and spec.per_step)
            or (spec.name in given.shapes and spec.state and spec.state.is_cache and depths == [0])
            for spec in interface.inputs
        ):
            # Whisper's decoder for genai takes several tokens only at a buffer's start.
            later = ("decode",) if self._buffers and interface.of_kind(InputKind.BEAMS) else _STEPS
            return [(kind, depth) for depth in depths for kind in (later if depth else _STEPS)]
        if depths != [0]:
            raise FuserError(f"--depth needs a KV cache that bench may fill, and {self.label} has none")
        return [("run", None)]

    def work(self, kind: str, depth: int | None, prompt: int) -> Work:
        """A shared buffer has room to spare, as it has in use."""
        with self.named():
            feed = self._feed(kind, depth, prompt)
        arrays = in_buffers(feed, self._buffers, feed.sizes.total + _SPARE_PLACES, 0.0)
        call = Call(
            "", (self._feeder.lengths(feed.sizes) if self._buffers else {}) | arrays, pairs(self._buffers)
        )
        return Work(
            feed.describe(), None if depth is None else feed.sizes.batch * feed.sizes.sequence, (), [call]
        )

    def _feed(self, kind: str, depth: int | None, prompt: int) -> Feed:
        feeder, wanted = self._feeder, StepSizes(batch=1, sequence=prompt)
        if depth is None:
            return feeder.feed(wanted)
        # The given shapes choose the batch and the prompt's length. The rest follows from them.
        fitted = feeder.fit(wanted)
        # Decoding follows at least one token. With none, a merged decoder would take its prompt branch.
        new, past = (1, max(depth, 1)) if kind == "decode" else (fitted.sequence, depth)
        feed = feeder.feed(StepSizes(fitted.batch, new, past, fitted.encoded), given=feeder.lasting)
        if depth and feed.sizes.past != depth:
            raise FuserError(f"its cache has the fixed length {feed.sizes.past}, so --depth does not apply")
        return feed


class TimedFolder(Timed):
    def __init__(self, models: EncoderDecoder, *, share_cache: bool) -> None:
        super().__init__(models.label, models.models, shares_cache=share_cache and bool(models.buffers))
        self._whole, self.limits = models, models.limits

    def workloads(self, depths: list[int]) -> list[Workload]:
        return [("encode", None), *(("decode", depth) for depth in depths), ("sequence", None)]

    def work(self, kind: str, depth: int | None, prompt: int) -> Work:
        """`prompt` is the length of the encoder's text. A step's past is the decoder's own prompt."""
        past, steps = max(depth or 0, 1), GENERATED - 1 if kind == "sequence" else 1
        with self.named():
            script = self._whole.script(
                StepSizes(1, prompt), past, steps, Variation(), bound=self.shares_cache
            )
            calls, source, batch = self._whole.calls(script), script.source.describe(), len(script.tokens[0])
        if kind == "encode":
            return Work(source, None, (), calls[:1])
        if kind == "decode":
            return Work(source, batch, calls[:-1], calls[-1:])
        return Work(f"{source}, and {GENERATED} tokens", batch * GENERATED, (), calls)
