"""How a low-bit product compares with a float one. A profile's costs are for one row only."""

from math import sqrt

from fuser.targets import Form, Profile

# These follow from the race in docs/benchmarks.md.
_OUR_ROWS = {"exact": 0.85, "int16": 0.55, "int8": 0.33}
# onnxruntime's int8 products on many rows, but for those of 4 bits in blocks of 32 or more.
_SLOW_STOCK_ROWS = 1.4
# The figures are no finer than this.
_AS_FAST = 1.05


def is_timed(profile: Profile) -> bool:
    """Whether the target is onnxruntime on a CPU, the one whose costs are measured."""
    return profile.runtime == "onnxruntime" and any(cost.measured for cost in profile.matmul.costs)


def cost_of_many_rows(profile: Profile, form: Form) -> float:
    """Where a float product takes 1. Arithmetic limits both, so fewer bits gain nothing."""
    if profile.tiled:
        return _OUR_ROWS[form.accuracy]
    is_slow = form.accuracy == "int8" and (form.bits != 4 or form.block_size < 32)
    return _SLOW_STOCK_ROWS if is_slow and is_timed(profile) else 1.0


def with_width(cost: float, bits: int, own_bits: int) -> float:
    """To rank forms by. Costs are measured on cached weights, and wider codes also take bandwidth."""
    return cost * sqrt(max(1, bits / own_bits))


def beats_float(profile: Profile, form: Form, cost: float, columns: float = 1.0) -> bool:
    """Whether the product is faster than a float one on one row, and no slower on many.

    `cost` is for one row. `columns` is how many the node has for each of the weight's.
    """
    return cost < 1 and cost_of_many_rows(profile, form) * columns <= _AS_FAST
