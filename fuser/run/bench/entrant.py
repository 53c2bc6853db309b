"""One of the models that `bench` times, with its inputs and its process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from fuser.errors import FuserError
from fuser.results.bench import Load
from fuser.run.bench.worker import Worker
from fuser.run.bench.workloads import Workload, feed_for
from fuser.run.engine import Arrays, EngineError, Settings
from fuser.run.inputs.feeds import Feed, Feeder
from fuser.run.inputs.given import ADVICE, Inputs, InputShapes
from fuser.run.sharing import buffers_of, can_share, in_buffers, pairs
from fuser.run.subjects import Subject

_SPARE_PLACES = 16


class Entrant:
    def __init__(
        self,
        subject: Subject,
        input_shapes: InputShapes | None,
        inputs: Inputs | None,
        share_cache: bool,
        depth: int,
    ) -> None:
        self.label, self._subject = subject.label, subject
        with self.named():
            self.feeder = Feeder(subject, input_shapes, inputs, depth)
        specs = self.feeder.specs
        self._buffers = buffers_of(specs) if share_cache and can_share(subject, specs) else []
        self.shared = pairs(self._buffers)

    def start(self, stack: ExitStack, threads: int | None) -> Load:
        """Load the model as it is, or else in the nearest way that onnxruntime accepts."""
        settings = Settings(tiled=self._subject.tiled, threads=threads)
        ways = [
            (None, False, settings),
            ("loads only without its stale value_info", True, settings),
            ("loads only with session.disable_quant_qdq, so in float", True, replace(settings, qdq=False)),
            ("loads only with graph optimization off", True, replace(settings, optimize=False)),
        ]
        refusals = []
        with self.named():
            for note, cleaned, way in ways:
                self.worker = Worker()  # a failed load leaves memory behind
                stack.callback(self.worker.close)
                try:
                    path = self._subject.copy if cleaned else self._subject.path
                    seconds = self.worker.load(path, way, self.feeder.limits)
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
