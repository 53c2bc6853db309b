"""What `verify` and `bench` found. Users read these fields, so they only ever grow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Tolerance:
    """An output passes where |a - b| <= atol + rtol * s. The size s is about max|a|, without its outliers."""

    rtol: float
    atol: float
    accuracy: str
    dtype: str
    spare_rows: float = 0.0  # the share of an output's rows that may be further off


@dataclass(frozen=True)
class Comparison:
    """The errors are None where there are no two numbers to subtract; `problem` then says why."""

    name: str
    largest_error: float | None = None
    relative_error: float | None = None  # the largest error over the size that the tolerance applies to
    top1_agreement: float | None = None  # for logits: the share of rows that pick the same entry
    problem: str | None = None

    @property
    def passed(self) -> bool:
        return self.problem is None


@dataclass(frozen=True)
class Divergence:
    node: str
    op_type: str
    value: Comparison  # the value that both models have, at or just after the node
    input_differs: bool  # so the fault lies before the node


@dataclass(frozen=True)
class Distance:
    """Of a quantized model's output from the float model's: means over the rows of the last axis."""

    name: str
    kl: float | None = None  # for logits, in nats
    top1_agreement: float | None = None
    cosine: float | None = None  # for any other output


@dataclass(frozen=True)
class Verification:
    """Each output's figures are those of its worst run."""

    passed: bool
    summary: str
    outputs: tuple[Comparison, ...]
    tolerance: Tolerance
    runs: tuple[str, ...]  # the input shapes of each
    # A model that rounds its activations is run again without: there a wrong weight cannot hide.
    outputs_at_exact: tuple[Comparison, ...] = ()
    tolerance_at_exact: Tolerance | None = None
    first_divergence: Divergence | None = None
    notes: tuple[str, ...] = ()
    # The runs decide nothing: the original is as far from itself, or its outputs are constant.
    inconclusive: bool = False
    # With float activations, and each fused node given the original's inputs. None where it was not needed.
    matches_node_by_node: bool | None = None
    # Only where the result holds quantized weights in place of the original's floats.
    distances: tuple[Distance, ...] = ()


def worst(comparisons: Sequence[Comparison]) -> Comparison:
    """Several runs of one output as one: the failed or least accurate run, and the lowest agreement."""
    chosen = max(comparisons, key=lambda each: (not each.passed, each.relative_error or 0.0))
    agreements = [each.top1_agreement for each in comparisons if each.top1_agreement is not None]
    return replace(chosen, top1_agreement=min(agreements, default=None))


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
    files: tuple[str, ...] = ()  # of a folder, those that were run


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
    kind: str  # "prefill", "decode" or "run"; for folders, "encode", "decode" or "sequence"
    depth: int | None
    timings: tuple[Timing, ...]  # one for each model, in order


@dataclass(frozen=True)
class Bench:
    threads: int | None
    rounds: int
    loads: tuple[Load, ...]
    measurements: tuple[Measurement, ...]
