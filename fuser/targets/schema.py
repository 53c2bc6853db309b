"""Version 1 of the profile format: a class for each kind of section, and the forms that its rules test."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

from msgspec import Meta, Struct, field
from msgspec.structs import force_setattr

from fuser.formats import ACCURACIES, ALL_BITS, BITS, ZERO_POINTS, is_block_size
from fuser.targets.versions import VERSION

FORMAT = 1
DTYPES = ("float32", "float16", "bfloat16", "float64")
PARTS = ("b", "scales", "zero_points")
STANDARD_ATTENTION = "Softmax"
"""A profile that lists this operator takes attention in standard operators, with no keys repeated."""

_PART_NAMES = {"b": "packed weights", "scales": "scales", "zero_points": "zero points"}
_ZERO_POINT_PHRASES = {
    "none": "does not take a weight without zero points",
    "packed": "does not take integer zero points",
    "float": "does not take float zero points",
}

if TYPE_CHECKING:  # mypy takes no Literal that is made from a constant.
    Bits = int
    Accuracy = str
    Dtype = str
    Part = str
    ZeroPoint = str
else:
    Bits, Accuracy, Dtype = Literal[ALL_BITS], Literal[ACCURACIES], Literal[DTYPES]
    Part, ZeroPoint = Literal[PARTS], Literal[ZERO_POINTS]

T = TypeVar("T")
OneOrMore = Annotated[tuple[T, ...], Meta(min_length=1)]
Rank = Annotated[int, Meta(ge=1, le=2)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
Words = Annotated[str, Meta(min_length=1)]
Version = Annotated[str, Meta(pattern=f"^{VERSION}$")]


@dataclass(frozen=True)
class Form:
    """Everything about one fused node that a runtime's behaviour depends on.

    A "matmul" is MatMulNBits. A "gather" is GatherBlockQuantized on uint8 rows, blocked along the row.
    """

    op: str
    bits: int
    block_size: int
    dtype: str
    zero_point: str
    accuracy: str = "exact"
    bias: bool = False
    partial_block: bool = False
    g_idx: bool = False
    variable: frozenset[str] = frozenset()
    """The inputs that are not constant: any of PARTS, and "g_idx"."""
    odd_blocks: bool = False
    """A row has an odd number of blocks, so that its 4-bit zero points end inside a byte."""
    row_axis: bool = True
    """False if the index may be a scalar, or the activations one bare vector."""


@dataclass(frozen=True)
class LayerForm:
    """A layer as one operator would compute it. docs/reference/profiles.md says what each trait means."""

    operator: str
    dtype: str
    traits: frozenset[str] = frozenset()


class Section(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """msgspec adds the section's place in the file to a ValueError of `__post_init__`."""


class Condition(Section, frozen=True, kw_only=True):
    """A set of forms: those that meet every test. A test lists the values that a field of Form may have."""

    bits: OneOrMore[Bits] = ()
    block_size: OneOrMore[int] = ()
    dtype: OneOrMore[Dtype] = ()
    zero_point: OneOrMore[ZeroPoint] = ()
    accuracy: OneOrMore[Accuracy] = ()
    bias: OneOrMore[bool] = ()
    partial_block: OneOrMore[bool] = ()
    g_idx: OneOrMore[bool] = ()
    odd_blocks: OneOrMore[bool] = ()
    variable: OneOrMore[Part] = ()
    """Holds if any of these inputs is not constant."""
    constant: OneOrMore[Part] = ()
    """Holds if all of these are."""

    def __post_init__(self) -> None:
        _check_block_sizes("block_size", self.block_size)

    @property
    def tests(self) -> dict[str, tuple[object, ...]]:
        return {key: values for key in Condition.__struct_fields__ if (values := getattr(self, key))}

    def holds(self, form: Form) -> bool:
        tests = self.tests
        variable, constant = tests.pop("variable", None), tests.pop("constant", ())
        if (variable and form.variable.isdisjoint(variable)) or not form.variable.isdisjoint(constant):
            return False
        return all(getattr(form, key) in values for key, values in tests.items())


class Fault(Condition, frozen=True, kw_only=True):
    """Forms that the runtime refuses, or computes wrongly."""

    why: Words
    fixed_in: Version | None = None
    """The first release without the fault, if there is one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.tests:
            raise ValueError("the rule has no condition, so it would forbid every form")


class Cost(Condition, frozen=True, kw_only=True):
    """A time, or a factor on it. `measured` is False for an estimate."""

    value: Positive
    measured: bool = False
    why: str = ""


class Requirement(Condition, frozen=True, kw_only=True):
    """The oldest release that runs these forms."""

    version: Version = field(name="needs")


class LowBitSupport(Section, frozen=True, kw_only=True):
    """A low-bit operator on one runtime: any mix of the listed values works, but for the faults."""

    bits: OneOrMore[Bits]
    block_sizes: OneOrMore[int]
    dtypes: OneOrMore[Dtype]
    zero_points: OneOrMore[ZeroPoint]
    bias: bool = False
    partial_block: bool = False
    g_idx: bool = False
    needs_row_axis: bool = False
    must_be_constant: tuple[Part, ...] = PARTS
    wrong: tuple[Fault, ...] = ()
    unsupported: tuple[Fault, ...] = ()
    costs: tuple[Cost, ...] = field(default=(), name="cost")
    factors: tuple[Cost, ...] = field(default=(), name="factor")
    versions: tuple[Requirement, ...] = field(default=(), name="version")

    def __post_init__(self) -> None:
        _check_block_sizes("block_sizes", self.block_sizes)
        force_setattr(self, "block_sizes", tuple(sorted(self.block_sizes)))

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


class LayerFault(Section, frozen=True, kw_only=True):
    """Layers that an operator refuses, or computes wrongly: those of these types with all these traits."""

    traits: OneOrMore[str]
    dtypes: OneOrMore[Dtype] = field(default=(), name="dtype")
    """Empty for every type."""
    why: Words

    def holds(self, form: LayerForm) -> bool:
        return form.traits.issuperset(self.traits) and (not self.dtypes or form.dtype in self.dtypes)


class OperatorSupport(Section, frozen=True, kw_only=True):
    """An operator without low-bit weights, such as GroupQueryAttention, on one runtime."""

    dtypes: OneOrMore[Dtype]
    version: Version | None = field(default=None, name="needs")
    """The oldest release that has the operator, where the profile names one."""
    cost: Positive = 1.0
    """Its time over that of the standard operators that it replaces."""
    measured: bool = False
    why: str = ""
    wrong: tuple[LayerFault, ...] = ()
    unsupported: tuple[LayerFault, ...] = ()


class ProfileFile(Section, frozen=True, kw_only=True):
    format: int
    name: Words
    runtime: Words = ""
    """The name, by default."""
    description: str = ""
    evidence: Literal["probed", "source", "tested"] = "source"
    """How the facts were learnt: by running it, from its source, or by our own tests."""
    checked: str = ""
    """The build that was run, or the source that was read."""
    accuracies: OneOrMore[Accuracy] = ("exact",)
    preferred_block_size: Annotated[int, Meta(gt=0)] = 0
    """The nearest to 128, by default."""
    scales_ranks: OneOrMore[Rank] = (2, 1)
    zero_point_ranks: OneOrMore[Rank] = (2, 1)
    fuses_at_load: bool = False
    tile_columns: Literal[16] | None = None
    fallback_name: str | None = field(default=None, name="fallback")
    oldest_supported: Version | None = None
    """Where no release is named, only the operators of this one are written."""
    matmul: LowBitSupport
    gather: LowBitSupport | None = None
    operators: dict[str, OperatorSupport] = field(default_factory=dict)
    """By operator type. One that is not listed is never written."""

    def __post_init__(self) -> None:
        sizes = self.matmul.block_sizes
        nearest = min(sizes, key=lambda size: abs(size - 128))
        force_setattr(self, "runtime", self.runtime or self.name)
        force_setattr(self, "preferred_block_size", self.preferred_block_size or nearest)
        if self.preferred_block_size not in sizes:
            raise ValueError(
                f"preferred_block_size has {self.preferred_block_size}, not one of {list(sizes)}"
            )
        if (self.tile_columns is None) != (self.fallback_name is None):
            raise ValueError("tile_columns and fallback go together; give both or neither")
        if "exact" not in self.accuracies:
            raise ValueError('accuracies must include "exact", which is what new nodes get by default')
        if "int16" in self.accuracies and self.tile_columns is None:
            raise ValueError(
                'accuracies has "int16", which no accuracy_level stands for; only tiled targets have it'
            )
        widths = {*self.matmul.bits, *(self.gather.bits if self.gather else ())}
        if (split := widths.difference(BITS)) and self.tile_columns is None:
            raise ValueError(f"bits has {min(split)}, which no stock operator takes; only tiled targets do")
        if self.gather and (self.gather.bias or self.gather.g_idx):
            raise ValueError("[gather] takes neither bias nor g_idx")
        for name in self.operators:
            if not (name.isascii() and name.isidentifier()):
                raise ValueError(f"operators: {name!r} is not an operator type, such as GroupQueryAttention")


def _check_block_sizes(key: str, sizes: Iterable[int]) -> None:
    for size in sizes:
        if not is_block_size(size):
            raise ValueError(f"{key} has {size}; expected a power of 2 from 16")
