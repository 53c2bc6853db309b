"""Says so if the fused weights will be slower than the original's."""

from collections.abc import Sequence

from fuser.passes.weights.decision import Decision
from fuser.passes.weights.fitting.packing import Packing
from fuser.targets import Profile

# The profiles' costs are rough. Under this ratio the note would be noise.
_NOTICEABLE = 1.2


def speed_notes(decisions: Sequence[Decision], profile: Profile) -> list[str]:
    """Only for onnxruntime on a CPU, the one runtime whose treatment of the unfused chain is known."""
    if profile.runtime != "onnxruntime" or profile.evidence == "source":
        return []
    before = after = 0.0
    exact = False
    for plan in (decision.plan for decision in decisions if decision.plan):
        if plan.cost_before is not None and isinstance(packing := plan.weight, Packing):
            size = packing.k * packing.n
            before, after = before + size * plan.cost_before, after + size * packing.cost
            exact |= plan.form.accuracy == "exact"
    if after <= _NOTICEABLE * before:
        return []
    slower = f"at one row, these products will take about {after / before:.1f}x as long as in the original"
    cause = "which onnxruntime runs with int8 activations or as float weights"
    if not exact:
        remedy = "--accuracy int8" if profile.tiled else "--target fuser"
    elif profile.tiled:
        remedy = "--accuracy int16 (nearly exact) or --accuracy int8"
    else:
        remedy = "--accuracy int8 (rounds the activations) or --target fuser"
    return [f"{slower}, {cause}; for speed, use {remedy}"]
