"""Turns findings about layers into a profile's `[operators]` tables, which reject all that failed."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from fuser.probing.cases import Finding
from fuser.probing.layer_cases import base_layer
from fuser.targets import LayerForm, OperatorSupport
from fuser.targets.forms import TRAITS
from fuser.targets.schema import LayerFault

_UNTIMED = OperatorSupport(dtypes=(), why="it passed the probe, and was not timed")


def operators_from(
    findings: Mapping[LayerForm, Finding], shipped: Mapping[str, OperatorSupport]
) -> dict[str, OperatorSupport]:
    """Costs come from the shipped tables, and so do the operators that we never write."""
    tried = dict.fromkeys(form.operator for form in findings)
    operators = {name: support for name, support in shipped.items() if name not in tried}
    for name in tried:
        own = {form: finding for form, finding in findings.items() if form.operator == name}
        good = [form for form, finding in own.items() if finding.verdict == "ok"]
        if dtypes := tuple(dict.fromkeys(form.dtype for form in good)):
            wrong, unsupported = (
                _faults({k: v for k, v in own.items() if v.verdict in kinds and k.dtype in dtypes}, good)
                for kinds in (("wrong",), ("refused", "crashed"))
            )
            known = shipped.get(name, _UNTIMED)
            operators[name] = replace(known, dtypes=dtypes, wrong=wrong, unsupported=unsupported)
    return operators


def _faults(bad: Mapping[LayerForm, Finding], good: Sequence[LayerForm]) -> tuple[LayerFault, ...]:
    faults: list[LayerFault] = []
    for form in sorted(bad, key=lambda form: len(form.traits)):
        if not any(fault.holds(form) for fault in faults):
            faults.append(_widest(form, bad[form].detail, good))
    return tuple(faults)


def _widest(form: LayerForm, why: str, good: Sequence[LayerForm]) -> LayerFault:
    """Describe the layer in full, then drop each test that no working layer needs."""
    unusual = form.traits - base_layer(form.operator, form.dtype).traits
    fault = LayerFault(
        traits=tuple(trait for trait in TRAITS if trait in unusual), dtypes=(form.dtype,), why=why
    )
    for trait in fault.traits:
        fewer = replace(fault, traits=tuple(other for other in fault.traits if other != trait))
        fault = fault if any(map(fewer.holds, good)) else fewer
    anywhere = replace(fault, dtypes=())
    return fault if any(map(anywhere.holds, good)) else anywhere
