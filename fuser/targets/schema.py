"""Version 1 of the profile format: a parsed TOML file in, a Profile out."""

from collections.abc import Callable

from fuser.formats import ACCURACIES, BITS, ZERO_POINTS, is_block_size
from fuser.targets.forms import DTYPES, PARTS, TRAITS, Condition
from fuser.targets.profile import Profile
from fuser.targets.support import Fault, Figure, LayerFault, Need, OperatorSupport, Support
from fuser.targets.toml_tables import FLAG, NOTE, POSITIVE, TEXT, Kind, Table, one_of, shown
from fuser.targets.versions import is_version

FORMAT = 1
TILE_COLUMNS = 16

_WHOLE = Kind(f"a whole number, such as {FORMAT}", lambda value: type(value) is int and value > 0)
_BLOCK = Kind("a power of 2 from 16", lambda value: type(value) is int and is_block_size(value))
_RANK = one_of(1, 2)
_VERSION = Kind('a version in quotes, such as "1.24"', is_version)
_TESTS = {
    "bits": one_of(*BITS),
    "block_size": _BLOCK,
    "dtype": one_of(*DTYPES),
    "zero_point": one_of(*ZERO_POINTS),
    "accuracy": one_of(*ACCURACIES),
    "bias": FLAG,
    "partial_block": FLAG,
    "g_idx": FLAG,
    "odd_blocks": FLAG,
    "variable": one_of(*PARTS),
    "constant": one_of(*PARTS),
}
_TOP_KEYS = (
    *("format", "name", "runtime", "description", "evidence", "checked", "accuracies"),
    *("preferred_block_size", "scales_ranks", "zero_point_ranks", "fuses_at_load"),
    *("tile_columns", "fallback", "oldest_supported", "matmul", "gather", "operators"),
)
_GATHER_KEYS = (
    *("bits", "block_sizes", "dtypes", "zero_points", "partial_block", "needs_row_axis", "must_be_constant"),
    *("unsupported", "wrong", "cost", "factor", "version"),
)
_MATMUL_KEYS = (*_GATHER_KEYS, "bias", "g_idx")
_OPERATOR_KEYS = ("dtypes", "needs", "cost", "measured", "why", "wrong", "unsupported")


def parse_profile(top: Table, load_fallback: Callable[[str], Profile]) -> Profile:
    # The format comes first: a later one may have keys that this one does not know.
    if "format" in top.data and (found := top.one("format", _WHOLE)) != FORMAT:
        top.fail(f"this is a format {found} profile, and this onnx-fuser reads format {FORMAT}; upgrade it")
    top.allow(_TOP_KEYS)
    matmul_table, gather_table = top.table("matmul"), top.table("gather")
    if matmul_table is None:
        top.fail("the [matmul] section is missing")
    matmul = _support(matmul_table, _MATMUL_KEYS)
    gather = _support(gather_table, _GATHER_KEYS) if gather_table else None
    top.one("format", _WHOLE)

    tile_columns = top.one("tile_columns", one_of(TILE_COLUMNS), None)
    fallback = top.one("fallback", TEXT, None)
    if (tile_columns is None) != (fallback is None):
        top.fail("tile_columns and fallback go together; give both or neither")
    accuracies = top.many("accuracies", one_of(*ACCURACIES), ("exact",))
    if "exact" not in accuracies:
        top.fail('accuracies must include "exact", which is what new nodes get by default')
    if "int16" in accuracies and tile_columns is None:
        top.fail('accuracies has "int16", which no accuracy_level stands for; only tiled targets have it')
    nearest = min(matmul.block_sizes, key=lambda size: abs(size - 128))
    name = top.one("name", TEXT)
    return Profile(
        name=name,
        runtime=top.one("runtime", TEXT, name),
        description=top.one("description", NOTE, ""),
        evidence=top.one("evidence", one_of("probed", "source", "tested"), "source"),
        checked=top.one("checked", NOTE, ""),
        accuracies=accuracies,
        preferred_block_size=top.one("preferred_block_size", one_of(*matmul.block_sizes), nearest),
        scales_ranks=top.many("scales_ranks", _RANK, (2, 1)),
        zero_point_ranks=top.many("zero_point_ranks", _RANK, (2, 1)),
        fuses_at_load=top.one("fuses_at_load", FLAG, False),
        tile_columns=tile_columns,
        fallback=None if fallback is None else load_fallback(fallback),
        matmul=matmul,
        gather=gather,
        operators=_operators(top.table("operators")),
        oldest_supported=top.one("oldest_supported", _VERSION, None),
    )


def _operators(section: Table | None) -> dict[str, OperatorSupport]:
    if section is None:
        return {}
    for name in section.data:
        if not (name.isascii() and name.isidentifier()):
            section.fail(f"{shown(name)} is not an operator type, such as GroupQueryAttention")
    return {name: _operator(table) for name in section.data if (table := section.table(name))}


def _operator(table: Table) -> OperatorSupport:
    table.allow(_OPERATOR_KEYS, misplaced=_TOP_KEYS)
    return OperatorSupport(
        dtypes=table.many("dtypes", _TESTS["dtype"]),
        version=table.one("needs", _VERSION, None),
        cost=float(table.one("cost", POSITIVE, 1)),
        measured=table.one("measured", FLAG, False),
        why=table.one("why", NOTE, ""),
        wrong=tuple(map(_layer_fault, table.tables("wrong"))),
        unsupported=tuple(map(_layer_fault, table.tables("unsupported"))),
    )


def _layer_fault(rule: Table) -> LayerFault:
    rule.allow(("traits", "dtype", "why"), misplaced=_TOP_KEYS)
    traits, dtypes = rule.many("traits", one_of(*TRAITS)), rule.many("dtype", _TESTS["dtype"], ())
    return LayerFault(traits, dtypes, rule.one("why", TEXT))


def _support(table: Table, keys: tuple[str, ...]) -> Support:
    table.allow(keys, misplaced=_TOP_KEYS)
    return Support(
        bits=table.many("bits", _TESTS["bits"]),
        block_sizes=tuple(sorted(table.many("block_sizes", _BLOCK))),
        dtypes=table.many("dtypes", _TESTS["dtype"]),
        zero_points=table.many("zero_points", _TESTS["zero_point"]),
        bias=table.one("bias", FLAG, False),
        partial_block=table.one("partial_block", FLAG, False),
        g_idx=table.one("g_idx", FLAG, False),
        needs_row_axis=table.one("needs_row_axis", FLAG, False),
        must_be_constant=table.many("must_be_constant", one_of(*PARTS), PARTS, empty=True),
        unsupported=tuple(map(_fault, table.tables("unsupported"))),
        wrong=tuple(map(_fault, table.tables("wrong"))),
        costs=tuple(map(_figure, table.tables("cost"))),
        factors=tuple(map(_figure, table.tables("factor"))),
        versions=tuple(map(_need, table.tables("version"))),
    )


def _condition(rule: Table, *other_keys: str) -> Condition:
    rule.allow((*_TESTS, *other_keys), misplaced=_TOP_KEYS)
    return Condition({key: rule.many(key, kind) for key, kind in _TESTS.items() if key in rule.data})


def _fault(rule: Table) -> Fault:
    when = _condition(rule, "why", "fixed_in")
    if not when.tests:
        rule.fail("the rule has no condition, so it would forbid every form")
    return Fault(when, rule.one("why", TEXT), rule.one("fixed_in", _VERSION, None))


def _figure(rule: Table) -> Figure:
    when = _condition(rule, "value", "measured", "why")
    value = float(rule.one("value", POSITIVE))
    return Figure(when, value, rule.one("measured", FLAG, False), rule.one("why", NOTE, ""))


def _need(rule: Table) -> Need:
    return Need(_condition(rule, "needs"), rule.one("needs", _VERSION))
