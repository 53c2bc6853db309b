"""What `bench` measured. Its fields are the JSON form's, so they only ever grow."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OperatorTime:
    op_type: str
    calls: int  # in one run
    seconds: float  # in one run
    share: float


@dataclass(frozen=True)
class Load:
    model: str
    seconds: float
    rss_bytes: int
    note: str | None  # what it took to load a model that onnxruntime refuses as it is


@dataclass(frozen=True)
class Timing:
    model: str
    inputs: str
    median_seconds: float
    spread: float  # the interquartile range of the rounds, over their median
    speedup: float  # the median, over the rounds, of the first model's time over this one's
    tokens_per_second: float | None
    rss_bytes: int  # after these runs and those before them
    operators: tuple[OperatorTime, ...] = ()
    shared_cache: bool = False  # one buffer was both the past and the present


@dataclass(frozen=True)
class Measurement:
    kind: str  # "prefill", "decode" or "run"
    depth: int | None
    timings: tuple[Timing, ...]  # one for each model, in order


@dataclass(frozen=True)
class Bench:
    threads: int | None
    rounds: int
    loads: tuple[Load, ...]
    measurements: tuple[Measurement, ...]
