"""What a profile says about one operator."""

from dataclasses import dataclass

from fuser.targets.forms import Condition, Form, LayerForm

STANDARD_ATTENTION = "Softmax"
"""A profile that lists this operator takes attention in standard operators, with no keys repeated."""

_PART_NAMES = {"b": "packed weights", "scales": "scales", "zero_points": "zero points"}
_ZERO_POINT_PHRASES = {
    "none": "does not take a weight without zero points",
    "packed": "does not take integer zero points",
    "float": "does not take float zero points",
}


@dataclass(frozen=True)
class Fault:
    """Forms that the runtime refuses, or computes wrongly."""

    when: Condition
    why: str
    fixed_in: str | None = None
    """The first release without the fault, if there is one."""


@dataclass(frozen=True)
class Figure:
    """A cost, or a factor on it. `measured` is False for an estimate."""

    when: Condition
    value: float
    measured: bool
    why: str


@dataclass(frozen=True)
class Need:
    when: Condition
    version: str


@dataclass(frozen=True)
class Support:
    """A low-bit operator on one runtime: any mix of the listed values works, but for the faults."""

    bits: tuple[int, ...]
    block_sizes: tuple[int, ...]
    dtypes: tuple[str, ...]
    zero_points: tuple[str, ...]
    bias: bool
    partial_block: bool
    g_idx: bool
    must_be_constant: tuple[str, ...]
    unsupported: tuple[Fault, ...]
    wrong: tuple[Fault, ...]
    costs: tuple[Figure, ...]
    factors: tuple[Figure, ...]
    versions: tuple[Need, ...]
    needs_row_axis: bool = False

    def lack(self, form: Form) -> str | None:
        """The first thing in the form that is not listed, as the end of a sentence."""
        if form.bits not in self.bits:
            return f"does not take {form.bits}-bit weights"
        if form.block_size not in self.block_sizes:
            return f"does not take blocks of {form.block_size}"
        if form.dtype not in self.dtypes:
            return f"does not take {form.dtype}"
        if form.zero_point not in self.zero_points:
            return _ZERO_POINT_PHRASES[form.zero_point]
        if form.bias and not self.bias:
            return "does not take a bias input"
        if form.partial_block and not self.partial_block:
            return "does not take a partial last block"
        if form.g_idx and not self.g_idx:
            return "does not take g_idx"
        if self.needs_row_axis and not form.row_axis:
            return f"does not take {'a scalar index' if form.op == 'gather' else 'activations of rank 1'}"
        for part in self.must_be_constant:
            if part in form.variable:
                return f"needs constant {_PART_NAMES[part]}"
        return None


@dataclass(frozen=True)
class LayerFault:
    """Layers that an operator refuses, or computes wrongly: those of these types with all these traits."""

    traits: tuple[str, ...]
    dtypes: tuple[str, ...]
    """Empty for every type."""
    why: str

    def holds(self, form: LayerForm) -> bool:
        return form.traits.issuperset(self.traits) and (not self.dtypes or form.dtype in self.dtypes)


@dataclass(frozen=True)
class OperatorSupport:
    """An operator without low-bit weights, such as GroupQueryAttention, on one runtime."""

    dtypes: tuple[str, ...]
    version: str | None
    """The oldest release that has the operator, where the profile names one."""
    cost: float
    """Its time over that of the standard operators that it replaces."""
    measured: bool
    why: str
    wrong: tuple[LayerFault, ...] = ()
    unsupported: tuple[LayerFault, ...] = ()
