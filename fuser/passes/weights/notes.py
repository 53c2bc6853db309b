"""Says so if the fused weights will be slower than the original's."""

from collections.abc import Sequence

from fuser.passes.weights.decision import Decision
from fuser.targets import Profile

# The profiles' costs are rough. Under this ratio the note would be noise.
_NOTICEABLE = 1.2


def speed_notes(decisions: Sequence[Decision], profile: Profile) -> list[str]:
    """Only for onnxruntime on a CPU, the one runtime whose treatment of the unfused chain is known."""
    if profile.runtime != "onnxruntime" or profile.evidence == "source":
        return []
    before = after = 0.0
    for decision in decisions:
        if decision.costs is not None:
            size = (decision.report.k or 0) * (decision.report.n or 0)
            before, after = before + size * decision.costs[0], after + size * decision.costs[1]
    if after <= _NOTICEABLE * before:
        return []
    slower = f"at one row, these products will take about {after / before:.1f}x as long as in the original"
    cause = "which onnxruntime runs with int8 activations or as float weights"
    if not any(decision.costs and decision.report.accuracy == "exact" for decision in decisions):
        remedy = "--accuracy int8" if profile.tiled else "--target fuser"
    elif profile.tiled:
        remedy = "--accuracy int16 (nearly exact) or --accuracy int8"
    else:
        remedy = "--accuracy int8 (rounds the activations) or --target fuser"
    return [f"{slower}, {cause}; for speed, use {remedy}"]
