"""How a low-bit product compares with a float one. A profile's costs are for one row only."""

from fuser.targets import Form, Profile

# These follow from the race in docs/benchmarks.md.
_OUR_ROWS = {"exact": 0.85, "int16": 0.55, "int8": 0.33}
# The figures are no finer than this.
_AS_FAST = 1.05


def is_timed(profile: Profile) -> bool:
    """Whether the target is onnxruntime on a CPU, the one whose costs are measured."""
    return profile.runtime == "onnxruntime" and any(cost.measured for cost in profile.matmul.costs)


def cost_of_many_rows(profile: Profile, form: Form) -> float:
    """Where a float product takes 1. Arithmetic limits both, so fewer bits gain nothing."""
    return _OUR_ROWS[form.accuracy] if profile.tiled else 1.0


def beats_float(profile: Profile, form: Form, cost: float, columns: float = 1.0) -> bool:
    """Whether the product is faster than a float one on one row, and no slower on many.

    `cost` is for one row. `columns` is how many the node has for each of the weight's.
    """
    return cost < 1 and cost_of_many_rows(profile, form) * columns <= _AS_FAST
