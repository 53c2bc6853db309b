"""What quantizing did, in words that the terminal and the page share: the widths, and the loss."""

import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Sequence

from fuser.report import grouping, phrases
from fuser.results.report import FolderReport, Loss, Report, WeightReport
from fuser.results.runs import Distance

_GRADES = ("tiny", "small", "noticeable", "large")
# Where each grade but the last ends: in KL, and in what the cosine lacks of 1.
_KL_ENDS, _COSINE_ENDS = (0.01, 0.05, 0.2), (0.001, 0.01, 0.05)
_SAMPLES = {
    "self": "its own text",
    "text": "your text",
    "inputs": "your inputs",
    "made-up": "made-up inputs",
}
_KL_MEANING = "top-1 is how often it picks the float model's token; KL 0 is exact"
_COSINE_MEANING = "a cosine of 1 would be the float model's own output"
_NUMBERED = re.compile(r"(onnx::\w+|val)_\d+")


def quantized(report: Report) -> list[WeightReport]:
    return [weight for weight in report.weights if phrases.outcome(weight) == "quantized"]


def average_bits(weights: Sequence[WeightReport]) -> float:
    """With their scales."""
    return 8 * sum(weight.bytes_after for weight in weights) / (sum(weight.values for weight in weights) or 1)


def widths(report: Report) -> str:
    """Such as `5.3 bits a weight: 12 at 3 bits, 200 at 6`. Empty where nothing was quantized."""
    if not (weights := quantized(report)):
        return ""
    (bits, count), *wider = sorted(Counter(weight.bits or 0 for weight in weights).items())
    average = f"{average_bits(weights):.1f}"
    if not wider:
        return f"{bits} bits, or {average} a weight with the scales"
    others = ", ".join(f"{count:,} at {bits}" for bits, count in wider)
    return f"{average} bits a weight: {count:,} at {bits} bits, {others}"


def _severity(distance: Distance) -> tuple[int, bool, float]:
    """Its place among the grades, whether it is of logits, and the figure that gives it that place."""
    if distance.kl is not None:
        return bisect(_KL_ENDS, distance.kl), True, distance.kl
    lack = 1 - (distance.cosine or 0)
    return bisect(_COSINE_ENDS, lack), False, lack


def grade(distance: Distance) -> str:
    return _GRADES[_severity(distance)[0]]


def figures(distance: Distance) -> str:
    if distance.kl is None:
        return "no figure" if distance.cosine is None else f"cosine {min(distance.cosine, 0.99999):.5f}"
    top = None if distance.top1_agreement is None else f"top-1 {distance.top1_agreement:.0%}"
    return phrases.listed(f"KL {distance.kl:#.2g}" if distance.kl >= 1e-4 else "KL under 0.0001", top)


def worst(report: Report | FolderReport) -> tuple[Report, Loss, Distance] | None:
    """The output that lost most, with its model and its measurement. Of a model, logits count first."""
    found = [
        (model, model.loss, max(model.loss.distances, key=lambda x: _severity(x)[1:]))
        for model in grouping.models(report)
        if model.loss and model.loss.distances
    ]
    return max(found, key=lambda x: _severity(x[2]), default=None)


def sentences(report: Report | FolderReport) -> Iterator[str]:
    """The loss, and what it means. There are none where nothing was quantized."""
    if (found := worst(report)) is None:
        if weights := quantized(grouping.total(report)):
            yield f"not measured; quantizing is lossy, and the weights {phrases.error(weights)}"
        return
    model, loss, distance = found
    rows = phrases.counted(loss.rows, "token" if loss.samples in ("self", "text") else "row")
    yield f"{grade(distance)}: {figures(distance)}, on {rows} of {_SAMPLES[loss.samples]}"
    if isinstance(report, FolderReport) and len(report.models) > 1:
        yield f"in {phrases.name_in(report, model)}, which loses most"
    yield _COSINE_MEANING if distance.kl is None else _KL_MEANING


def rounding(report: Report) -> str:
    """The widths, and what guided them. Empty where nothing was quantized."""
    guide = f"calibrated on {_SAMPLES[report.calibration]}" if report.calibration else "not calibrated"
    return (found := widths(report)) and f"{found}; {guide}"


def by_share(report: Report) -> list[tuple[str, WeightReport]]:
    """The weights with a share of the loss, the worst first, each with a name that `--keep-float` takes.

    Where an exporter only numbered a matrix, the name of its node says more.
    """
    weights = sorted(
        (x for x in report.weights if x.loss_share is not None), key=lambda x: -(x.loss_share or 0)
    )
    return [(x.node if x.node and _NUMBERED.fullmatch(x.name) else x.name, x) for x in weights]
