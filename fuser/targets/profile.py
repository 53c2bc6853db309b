"""A target's profile, and the questions that fitting asks of it."""

import math
from dataclasses import dataclass, replace

from fuser.targets.forms import Condition, Form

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
    """One operator on one runtime: any mix of the listed values works, but for the faults."""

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
        for part in self.must_be_constant:
            if part in form.variable:
                return f"needs constant {_PART_NAMES[part]}"
        return None


@dataclass(frozen=True)
class Profile:
    name: str
    runtime: str
    description: str
    evidence: str
    """How the facts were learnt: "probed" by running it, read from its "source", or "tested" as our own."""
    checked: str
    """The build that was run, or the source that was read."""
    accuracies: tuple[str, ...]
    preferred_block_size: int
    scales_ranks: tuple[int, ...]
    zero_point_ranks: tuple[int, ...]
    fuses_at_load: bool
    tile_columns: int | None
    fallback: "Profile | None"
    matmul: Support
    gather: Support | None

    @property
    def tiled(self) -> bool:
        return self.tile_columns is not None

    @property
    def block_sizes(self) -> tuple[int, ...]:
        return self.matmul.block_sizes

    def rejects(self, form: Form) -> str | None:
        """Why the form must not be written: it is unsupported, or known to give wrong results."""
        form, support = self._look_up(form)
        if support is None:
            return f"{self.name} has no low-bit embedding operator"
        subject = self.name if form.op == "matmul" else f"on an embedding, {self.name}"
        for fault in support.wrong:
            if fault.when.holds(form):
                return f"{subject} gives wrong results: {fault.why}"
        if form.op == "matmul" and form.accuracy not in self.accuracies:
            return f"{subject} has no {form.accuracy} mode"
        if lack := support.lack(form):
            return f"{subject} {lack}"
        for fault in support.unsupported:
            if fault.when.holds(form):
                return f"{subject} does not support this: {fault.why}"
        return None

    def cost(self, form: Form) -> float:
        """Time at one row, where the float32 operator of the same shape takes 1 on the same runtime."""
        return math.prod((figure.value for figure in self.figures(form)), start=1.0)

    def figures(self, form: Form) -> tuple[Figure, ...]:
        """What the cost is the product of: the first cost that holds, and every factor that does."""
        form, support = self._look_up(form)
        if support is None:
            return ()
        costs = [figure for figure in support.costs if figure.when.holds(form)]
        return (*costs[:1], *(figure for figure in support.factors if figure.when.holds(form)))

    def version_needed(self, form: Form) -> str | None:
        """The oldest version of the runtime known to run the form, such as "1.24"."""
        form, support = self._look_up(form)
        needs = [need.version for need in support.versions if need.when.holds(form)] if support else []
        return max(needs, key=version_key, default=None)

    def _look_up(self, form: Form) -> tuple[Form, Support | None]:
        if form.zero_point == "none" and "zero_points" in form.variable:
            form = replace(form, variable=form.variable - {"zero_points"})
        return form, self.matmul if form.op == "matmul" else self.gather


def version_key(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split("."))
