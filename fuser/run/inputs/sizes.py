"""Concrete shapes for a model's inputs, such that batch, sequence, cache and mask agree.

Each open axis has a size that its role suggests. It gets that size unless the graph needs another.
"""

from dataclasses import dataclass, replace

from fuser.errors import FuserError
from fuser.run.inputs.axes import axis_meanings, guess, hinted
from fuser.run.inputs.equations import Axis, Equations
from fuser.run.inputs.given import Shape
from fuser.run.inputs.specs import InputSpec, Role, is_decoder

_MEANINGS = ("batch", "sequence", "encoded", "past", "total", "capacity")  # in the order of their settling
_SPARE_PLACES = 3


@dataclass(frozen=True)
class Sizes:
    batch: int
    sequence: int
    past: int = 0
    encoded: int = 16
    capacity: int = 0  # the places in a cache that does not grow; 0 for a few more than the tokens

    @property
    def total(self) -> int:
        return self.past + self.sequence


def resolve(
    specs: list[InputSpec], equations: Equations, wanted: Sizes, given: dict[str, Shape]
) -> tuple[Sizes, dict[str, Shape]]:
    """The sizes nearest to `wanted` that the model and the given shapes allow, and each input's shape."""
    # The tokens say what the batch and the sequence are, and the other inputs follow them.
    specs = sorted(
        (spec for spec in specs if not spec.optional or spec.name in given),
        key=lambda spec: spec.role not in (Role.TOKENS, Role.EMBEDDED),
    )
    known = {(spec.name, axis): size for spec in specs for axis, size in _fixed(spec, given).items()}
    for spec in specs:
        if spec.cache and spec.cache.window:
            known.setdefault((spec.name, spec.cache.axis), spec.cache.window + _SPARE_PLACES)
    meanings = {(spec.name, axis): each for spec in specs for axis, each in axis_meanings(spec).items()}
    sizes = _fitted(wanted if is_decoder(specs) else replace(wanted, past=0), meanings, known, specs)
    for meaning in _MEANINGS:
        axes = [axis for axis, each in meanings.items() if each == meaning]
        for axis in axes:
            if axis not in known:
                known[axis] = equations.choose([axis], getattr(sizes, meaning), known)
                if axis == axes[0] and meaning != "total":
                    sizes = replace(sizes, **{meaning: known[axis]})
    _settle_the_rest(specs, equations, sizes, known)
    ranks = {spec.name: len(given.get(spec.name, spec.dims or ())) for spec in specs}
    return sizes, {name: tuple(known[name, axis] for axis in range(rank)) for name, rank in ranks.items()}


def _fixed(spec: InputSpec, given: dict[str, Shape]) -> dict[int, int]:
    if spec.name in given:
        return dict(enumerate(given[spec.name]))
    if spec.dims is None:
        raise FuserError(f"input {spec.name!r} declares no shape: give one with --input-shapes or --inputs")
    return {axis: dim for axis, dim in enumerate(spec.dims) if isinstance(dim, int)}


def _fitted(
    wanted: Sizes, meanings: dict[Axis, str], known: dict[Axis, int], specs: list[InputSpec]
) -> Sizes:
    fixed: dict[str, int] = {}
    for axis, meaning in meanings.items():
        if axis in known:
            fixed.setdefault(meaning, known[axis])
    if not is_decoder(specs):
        fixed["past"] = 0
    if (total := fixed.pop("total", None)) is not None:
        new = total - fixed["past"] if "past" in fixed else min(wanted.sequence, total)
        fixed.setdefault("past", max(total - fixed.setdefault("sequence", max(new, 1)), 0))
    sizes = replace(wanted, **fixed)
    return replace(sizes, capacity=sizes.capacity or sizes.total + _SPARE_PLACES)


def _settle_the_rest(
    specs: list[InputSpec], equations: Equations, sizes: Sizes, known: dict[Axis, int]
) -> None:
    declared = {(spec.name, axis): dim for spec in specs for axis, dim in enumerate(spec.dims or ())}
    by_name = {spec.name: spec for spec in specs}
    named = {name: size for spec in specs for name, size in spec.named_sizes}
    pending = sorted((axis for axis in declared if axis not in known), key=lambda axis: axis[1] > 0)
    settled = [axis for axis in declared if axis in known]
    while pending:
        for axis in settled:
            if isinstance(name := declared[axis], str):
                named.setdefault(name, known[axis])
        settled = _next_axes(pending, equations, known)
        first = settled[0]
        wish = hinted(declared[first], named)
        wish = guess(by_name[first[0]], first[1], sizes.batch, sizes.sequence) if wish is None else wish
        known |= dict.fromkeys(settled, equations.choose(settled, wish, known))
        pending = [axis for axis in pending if axis not in known]


def _next_axes(pending: list[Axis], equations: Equations, known: dict[Axis, int]) -> list[Axis]:
    """One axis, or those of one input that only an equation between them all decides: an image is square."""
    first = pending[0]
    unknowns = equations.unknowns(first, known)
    if first[1] == 0 or {first} in unknowns:
        return [first]
    for axis in pending[1:]:
        if {axis} in equations.unknowns(axis, known):
            return [axis]
    together = (axes for axes in unknowns if all(name == first[0] for name, _ in axes))
    return sorted(next(together, {first}))
