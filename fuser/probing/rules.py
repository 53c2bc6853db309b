"""Turns findings into the lists and rules of a profile. Every form that failed ends up rejected."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from fuser.formats import ACCURACIES, ZERO_POINTS
from fuser.probing.layer_cases import base_layer
from fuser.probing.trials import Finding
from fuser.registry import TRAITS
from fuser.targets import LayerForm, OperatorSupport
from fuser.targets.schema import DTYPES, PARTS, Condition, Fault, Form, LayerFault, LowBitSupport

_FIELDS = (
    "dtype",
    "block_size",
    "bias",
    "partial_block",
    "odd_blocks",
    "g_idx",
    "bits",
    "zero_point",
    "accuracy",
)
_USUAL = Form("matmul", 4, 32, "float32", "none")
_WORDS = (*DTYPES, *ZERO_POINTS, *ACCURACIES, *PARTS)
_UNTIMED = OperatorSupport(dtypes=(), why="it passed the probe, and was not timed")


def support_from(findings: Mapping[Form, Finding]) -> LowBitSupport | None:
    """The findings of one operator; None if no form of it works."""
    good = [form for form, finding in findings.items() if finding.verdict == "ok"]
    if not good:
        return None

    def seen(field: str) -> tuple[Any, ...]:
        return _ordered([getattr(form, field) for form in good])

    listed = LowBitSupport(
        bits=seen("bits"),
        block_sizes=seen("block_size"),
        dtypes=seen("dtype"),
        zero_points=seen("zero_point"),
        bias=True in seen("bias"),
        partial_block=True in seen("partial_block"),
        g_idx=True in seen("g_idx"),
        must_be_constant=tuple(part for part in PARTS if not any(part in form.variable for form in good)),
    )
    wrong = {form: finding for form, finding in findings.items() if finding.verdict == "wrong"}
    failed = {
        form: finding
        for form, finding in findings.items()
        if finding.verdict not in ("ok", "wrong")
        and form.accuracy in seen("accuracy")
        and not listed.lack(form)
    }
    return replace(listed, wrong=_faults(wrong, good), unsupported=_faults(failed, good))


def _faults(bad: Mapping[Form, Finding], good: Sequence[Form]) -> tuple[Fault, ...]:
    faults: list[Fault] = []
    for form in sorted(bad, key=lambda form: len(_unusual(form)) + len(form.variable)):
        if not any(fault.holds(form) for fault in faults):
            faults.append(Fault(**_widest(form, good), why=bad[form].detail))
    return _merged(faults)


def _unusual(form: Form) -> list[str]:
    return [field for field in _FIELDS if getattr(form, field) != getattr(_USUAL, field)]


def _widest(form: Form, good: Sequence[Form]) -> dict[str, Any]:
    """Describe the form in full, then drop each test that no working form needs, the least telling first."""

    def spares(tests: Mapping[str, Any]) -> bool:
        return not any(map(Condition(**tests).holds, good))

    tests: dict[str, tuple[object, ...]] = {field: (getattr(form, field),) for field in _FIELDS}
    if constant := tuple(part for part in PARTS if part not in form.variable):
        tests["constant"] = constant
    if form.variable:
        options = [{**tests, "variable": (part,)} for part in PARTS if part in form.variable]
        tests = next(filter(spares, options), options[0])
    for part in constant:
        fewer = {**tests, "constant": tuple(other for other in tests["constant"] if other != part)}
        tests = fewer if spares(fewer) else tests
    unusual = _unusual(form)
    for key in (*sorted(_FIELDS, key=unusual.__contains__), "variable"):
        fewer = {other: values for other, values in tests.items() if other != key}
        tests = fewer if spares(fewer) else tests
    return tests


def _merged(faults: Sequence[Fault]) -> tuple[Fault, ...]:
    """Join rules that differ in the values of one test."""
    merged: list[Fault] = []
    for fault in faults:
        for place, earlier in enumerate(merged):
            ours, theirs = fault.tests, earlier.tests
            differing = [key for key in ours if ours[key] != theirs.get(key)]
            # The earlier rule's words have to fit both, so only reasons that start alike are joined.
            alike = fault.why.split()[:4] == earlier.why.split()[:4]
            if alike and ours.keys() == theirs.keys() and len(differing) == 1 and differing != ["constant"]:
                key = differing[0]
                merged[place] = replace(earlier, **{key: _ordered([*theirs[key], *ours[key]])})
                break
        else:
            merged.append(fault)
    return tuple(merged)


def _ordered(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(sorted(set(values), key=lambda value: _WORDS.index(value) if value in _WORDS else value))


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
                _layer_faults(
                    {k: v for k, v in own.items() if v.verdict in kinds and k.dtype in dtypes}, good
                )
                for kinds in (("wrong",), ("refused", "crashed"))
            )
            known = shipped.get(name, _UNTIMED)
            operators[name] = replace(known, dtypes=dtypes, wrong=wrong, unsupported=unsupported)
    return operators


def _layer_faults(bad: Mapping[LayerForm, Finding], good: Sequence[LayerForm]) -> tuple[LayerFault, ...]:
    faults: list[LayerFault] = []
    for form in sorted(bad, key=lambda form: len(form.traits)):
        if not any(fault.holds(form) for fault in faults):
            faults.append(_widest_layer_fault(form, bad[form].detail, good))
    return tuple(faults)


def _widest_layer_fault(form: LayerForm, why: str, good: Sequence[LayerForm]) -> LayerFault:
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
