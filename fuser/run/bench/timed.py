"""One of the models that `bench` times, with its process and the inputs of each workload."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from fuser.errors import FuserError
from fuser.results.runs import Load
from fuser.run.bench.worker import Worker
from fuser.run.buffers import buffers_of, can_share, in_buffers, pairs
from fuser.run.engine import Arrays, EngineError, SessionSettings
from fuser.run.inputs.feeds import Feed, Feeder
from fuser.run.inputs.given import ADVICE, Inputs, InputShapes
from fuser.run.inputs.sizing import StepSizes
from fuser.run.measured import MeasuredModel

_SPARE_PLACES = 16

SEQUENCE = 128


@dataclass(frozen=True)
class Workload:
    """Prefill or decode at a depth for a decoder, or else one plain run."""

    kind: str  # "prefill", "decode" or "run"
    depth: int | None  # tokens in the cache
    prompt: int = SEQUENCE  # tokens in a prefill or a plain run, unless the given shapes say


class TimedModel:
    def __init__(
        self,
        measured: MeasuredModel,
        input_shapes: InputShapes | None,
        inputs: Inputs | None,
        share_cache: bool,
        depth: int,
    ) -> None:
        self.label, self._measured = measured.label, measured
        with self.named():
            self.feeder = Feeder(measured, input_shapes, inputs, depth)
        self._buffers = buffers_of(measured.interface) if share_cache and can_share(measured) else []
        self.shared = pairs(self._buffers)

    def start(self, stack: ExitStack, threads: int | None) -> Load:
        """Load the model as it is, or else in the nearest way that onnxruntime accepts."""
        settings = SessionSettings(tiled=self._measured.tiled, threads=threads)
        attempts = [
            (None, False, settings),
            ("loads only without its stale value_info", True, settings),
            ("loads only with session.disable_quant_qdq, so in float", True, replace(settings, qdq=False)),
            ("loads only with graph optimization off", True, replace(settings, optimize=False)),
        ]
        refusals = []
        with self.named():
            for note, cleaned, chosen in attempts:
                self.worker = Worker()  # a failed load leaves memory behind
                stack.callback(self.worker.close)
                try:
                    path = self._measured.copy if cleaned else self._measured.path
                    seconds = self.worker.load(path, chosen, self.feeder.limits)
                    return Load(self.label, seconds, self.worker.rss(), note)
                except EngineError as error:
                    refusals.append(error)
                    self.worker.close()
            raise refusals[0]

    def feed(self, workload: Workload) -> Feed:
        with self.named():
            return feed_for(workload, self.feeder)

    def arrays(self, feed: Feed) -> Arrays:
        """A shared buffer has room to spare, as it has in use."""
        return in_buffers(feed, self._buffers, feed.sizes.total + _SPARE_PLACES, 0.0)

    @contextmanager
    def named(self, feed: Feed | None = None) -> Iterator[None]:
        try:
            yield
        except FuserError as error:
            where = f" on the inputs {feed.describe()} {ADVICE}" if feed else ""
            raise FuserError(f"{self.label}{where}: {error}") from error


def is_stepped(feeder: Feeder, *, depths_given: bool) -> bool:
    """Whether this is a decoder whose past and tokens are ours to choose. --depth overrules a given past."""
    given = feeder.given
    return feeder.interface.is_decoder and not any(
        (spec.name in given.arrays and spec.per_step)
        or (spec.name in given.shapes and spec.state and spec.state.is_cache and not depths_given)
        for spec in feeder.interface.inputs
    )


def feed_for(workload: Workload, feeder: Feeder) -> Feed:
    wanted = StepSizes(batch=1, sequence=workload.prompt)
    if workload.depth is None:
        return feeder.feed(wanted)
    # The given shapes choose the batch and the prompt's length. The rest of each step follows from them.
    prompt = feeder.fit(wanted)
    if workload.kind == "decode":
        # Decoding follows at least one token. With none, a merged decoder would take its prompt branch.
        step = StepSizes(prompt.batch, 1, max(workload.depth, 1), prompt.encoded)
    else:
        step = StepSizes(prompt.batch, prompt.sequence, workload.depth, prompt.encoded)
    feed = feeder.feed(step, given=feeder.given.lasting(feeder.interface))
    if workload.depth and feed.sizes.past != workload.depth:
        raise FuserError(f"its cache has the fixed length {feed.sizes.past}, so --depth does not apply")
    return feed
