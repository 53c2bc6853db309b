"""A Profile as TOML text, which `load_profile` reads back to an equal one."""

import json
from collections.abc import Iterator, Mapping

from fuser.targets.forms import Condition
from fuser.targets.profile import Profile
from fuser.targets.schema import FORMAT
from fuser.targets.support import OperatorSupport, Support


def to_toml(profile: Profile) -> str:
    top = {
        "format": FORMAT,
        "name": profile.name,
        "runtime": profile.runtime,
        "description": profile.description,
        "evidence": profile.evidence,
        "checked": profile.checked,
        "accuracies": profile.accuracies,
        "preferred_block_size": profile.preferred_block_size,
        "scales_ranks": profile.scales_ranks,
        "zero_point_ranks": profile.zero_point_ranks,
        "fuses_at_load": profile.fuses_at_load,
        "tile_columns": profile.tile_columns,
        "fallback": profile.fallback and profile.fallback.name,
        "oldest_supported": profile.oldest_supported,
    }
    tables = [_keys(top), *_tables("matmul", profile.matmul)]
    if profile.gather:
        tables += _tables("gather", profile.gather)
    tables += [table for name, support in profile.operators.items() for table in _operator(name, support)]
    return "\n".join(tables)


def _operator(name: str, support: OperatorSupport) -> Iterator[str]:
    keys = {
        "dtypes": support.dtypes,
        "needs": support.version,
        "cost": support.cost,
        "measured": support.measured,
        "why": support.why,
    }
    yield f"[operators.{name}]\n{_keys(keys)}"
    for kind, faults in (("wrong", support.wrong), ("unsupported", support.unsupported)):
        for fault in faults:
            keys = {"traits": fault.traits, "dtype": fault.dtypes or None, "why": fault.why}
            yield f"[[operators.{name}.{kind}]]\n{_keys(keys)}"


def _tables(op: str, support: Support) -> Iterator[str]:
    lists = {
        "bits": support.bits,
        "block_sizes": support.block_sizes,
        "dtypes": support.dtypes,
        "zero_points": support.zero_points,
        **({"bias": support.bias, "g_idx": support.g_idx} if op == "matmul" else {}),
        "partial_block": support.partial_block,
        "needs_row_axis": support.needs_row_axis,
        "must_be_constant": support.must_be_constant,
    }
    yield f"[{op}]\n{_keys(lists)}"

    def rule(kind: str, when: Condition, **rest: object) -> str:
        tests = {key: values[0] if len(values) == 1 else values for key, values in when.tests.items()}
        return f"[[{op}.{kind}]]\n{_keys({**tests, **rest})}"

    for kind, faults in (("wrong", support.wrong), ("unsupported", support.unsupported)):
        yield from (rule(kind, fault.when, why=fault.why, fixed_in=fault.fixed_in) for fault in faults)
    for kind, figures in (("cost", support.costs), ("factor", support.factors)):
        for figure in figures:
            yield rule(kind, figure.when, value=figure.value, measured=figure.measured, why=figure.why)
    yield from (rule("version", need.when, needs=need.version) for need in support.versions)


def _keys(values: Mapping[str, object]) -> str:
    return "".join(f"{key} = {_value(value)}\n" for key, value in values.items() if value not in (None, ""))


def _value(value: object) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_value(key)} = {_value(item)}" for key, item in value.items()) + " }"
    # JSON's strings, numbers, booleans and arrays are TOML's too.
    return json.dumps(value, ensure_ascii=False)
