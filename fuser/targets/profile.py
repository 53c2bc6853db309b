"""A target's profile, and the questions that the passes ask of it."""

import dataclasses
import math
import re
from collections.abc import Iterable

from msgspec import field
from msgspec.structs import replace

from fuser.errors import FuserError
from fuser.targets.schema import (
    Fault,
    Form,
    LayerFault,
    LayerForm,
    LowBitSupport,
    OperatorSupport,
    ProfileFile,
)
from fuser.targets.versions import VERSION, is_newer, newest


class Profile(ProfileFile, frozen=True, kw_only=True):
    fallback: "Profile | None" = field(default=None, name="loaded_fallback")
    """The target that `fallback_name` names, for weights that the tiled operators cannot hold."""
    release: str | None = None
    """The oldest release that the output must run on, if the user named one."""

    @property
    def block_sizes(self) -> tuple[int, ...]:
        return self.matmul.block_sizes

    def for_release(self, version: str) -> "Profile":
        """The same target, limited to what that release of its runtime has and computes correctly."""
        if not (isinstance(version, str) and re.fullmatch(VERSION, version) and "." in version):
            raise FuserError(
                f"--runtime-version: {version!r} is not a release of {self.runtime}; "
                f'give its number as text, such as "{self.oldest_supported or "1.24"}"'
            )
        return replace(self, release=version, fallback=self.fallback and self.fallback.for_release(version))

    def operator(self, name: str, dtype: str) -> OperatorSupport | None:
        """The operator's entry, if it may be written in that type."""
        support = self.operators.get(name)
        if support is None or dtype not in support.dtypes:
            return None
        # An entry that names no release says nothing about those that are no longer supported.
        needed = support.version or self.oldest_supported
        return None if is_newer(needed, self.release or self.oldest_supported) else support

    def allows(self, form: LayerForm) -> bool:
        """Whether the operator may be written for such a layer."""
        return self.operator(form.operator, form.dtype) is not None and self.fault(form) is None

    def fault(self, form: LayerForm) -> LayerFault | None:
        """The first rule against it."""
        support = self.operators.get(form.operator)
        faults = (*support.wrong, *support.unsupported) if support else ()
        return next((fault for fault in faults if fault.holds(form)), None)

    def rejects(self, form: Form) -> str | None:
        """Why the form must not be written: it is unsupported, or known to give wrong results."""
        form, support = self._look_up(form)
        if support is None:
            return f"{self.name} has no low-bit {'embedding' if form.op == 'gather' else form.op} operator"
        subject = self.name if form.op == "matmul" else f"on an embedding, {self.name}"
        if wrong := self.wrong_results(form):
            return f"{subject} gives wrong results: {wrong[0]}"
        if form.op == "matmul" and form.accuracy not in self.accuracies:
            return f"{subject} has no {form.accuracy} mode"
        if lack := support.lack(form):
            return f"{subject} {lack}"
        if unsupported := self._faults(support.unsupported, form):
            return f"{subject} does not support this: {unsupported[0]}"
        if is_newer(needed := self.version_needed(form), self.release):
            return f"{subject} needs {self.runtime} {needed} for this, and {self.release} was asked for"
        return None

    def wrong_results(self, form: Form) -> list[str]:
        """Each way in which the runtime is known to miscompute the form."""
        form, support = self._look_up(form)
        return self._faults(support.wrong, form) if support else []

    def cost(self, form: Form) -> float:
        """Time at one row, where the float32 operator of the same shape takes 1 on the same runtime."""
        form, support = self._look_up(form)
        if support is None:
            return 1.0
        # The first cost that holds, times every factor that does.
        cost = next((each.value for each in support.costs if each.holds(form)), 1.0)
        return math.prod((each.value for each in support.factors if each.holds(form)), start=cost)

    def version_needed(self, form: Form) -> str | None:
        """The oldest version of the runtime known to run the form, such as "1.24"."""
        form, support = self._look_up(form)
        if support is None:
            return None
        fixes = [fault.fixed_in for fault in (*support.wrong, *support.unsupported) if fault.holds(form)]
        return newest([*fixes, *(need.version for need in support.versions if need.holds(form))])

    def _faults(self, faults: Iterable[Fault], form: Form) -> list[str]:
        """A fault that has been fixed counts until the user names a release that has the fix."""
        return [
            fault.why
            for fault in faults
            if fault.holds(form)
            and not (fault.fixed_in and self.release and not is_newer(fault.fixed_in, self.release))
        ]

    def _look_up(self, form: Form) -> tuple[Form, LowBitSupport | None]:
        if form.zero_point == "none" and "zero_points" in form.variable:
            form = dataclasses.replace(form, variable=form.variable - {"zero_points"})
        return form, {"matmul": self.matmul, "gather": self.gather}.get(form.op)
