"""Concrete shapes for a model's inputs, such that batch, sequence, cache and mask agree.

Each open axis has a size that its kind suggests. It gets that size unless the graph needs another.
"""

import re
from dataclasses import dataclass, replace

from fuser.errors import FuserError
from fuser.run.inputs.given import Shape
from fuser.run.inputs.solving import Axis, SizeSolver
from matchers.interface.description import Interface
from matchers.interface.inputs import Input, InputKind
from matchers.interface.states import StateKind

_MEANINGS = ("batch", "sequence", "encoded", "past", "total", "capacity")  # in the order of their settling
_STATE_LENGTHS = {StateKind.GROWING: "past", StateKind.STATIC: "capacity", StateKind.CROSS: "encoded"}
_SPARE_PLACES = 3

_IMAGE_SIDE = 224
_SAMPLES = 16000  # a second of sound; a stack of strided convolutions leaves nothing of a short signal
_WHISPER_FRAMES = 3000
_TAIL = 4  # the positions in a convolution's state


@dataclass(frozen=True)
class StepSizes:
    batch: int
    sequence: int
    past: int = 0
    encoded: int = 16
    capacity: int = 0  # the places in a cache that does not grow; 0 for a few more than the tokens

    @property
    def total(self) -> int:
        return self.past + self.sequence


def resolve(
    interface: Interface, solver: SizeSolver, wanted: StepSizes, given: dict[str, Shape]
) -> tuple[StepSizes, dict[str, Shape]]:
    """The sizes nearest to `wanted` that the model and the given shapes allow, and each input's shape."""
    # The tokens say what the batch and the sequence are, and the other inputs follow them.
    specs = sorted(
        (spec for spec in interface.inputs if not spec.optional or spec.name in given),
        key=lambda spec: spec.kind not in (InputKind.TOKENS, InputKind.EMBEDDED),
    )
    known = {(spec.name, axis): size for spec in specs for axis, size in _fixed(spec, given).items()}
    for spec in specs:
        if (state := spec.state) and state.window and state.axis is not None:
            known.setdefault((spec.name, state.axis), state.window + _SPARE_PLACES)
    meanings = {(spec.name, axis): each for spec in specs for axis, each in _axis_meanings(spec).items()}
    sizes = _fitted(wanted, meanings, known, has_past=interface.is_decoder)
    for meaning in _MEANINGS:
        axes = [axis for axis, each in meanings.items() if each == meaning]
        for axis in axes:
            if axis not in known:
                known[axis] = solver.choose([axis], getattr(sizes, meaning), known)
                if axis == axes[0] and meaning != "total":
                    sizes = replace(sizes, **{meaning: known[axis]})
    _settle_the_rest(specs, solver, sizes, known)
    ranks = {spec.name: len(given.get(spec.name, spec.dims or ())) for spec in specs}
    return sizes, {name: tuple(known[name, axis] for axis in range(rank)) for name, rank in ranks.items()}


def _fixed(spec: Input, given: dict[str, Shape]) -> dict[int, int]:
    if spec.name in given:
        return dict(enumerate(given[spec.name]))
    if spec.dims is None:
        raise FuserError(f"input {spec.name!r} declares no shape: give one with --input-shapes or --inputs")
    return {axis: dim for axis, dim in enumerate(spec.dims) if isinstance(dim, int)}


def _fitted(
    wanted: StepSizes, meanings: dict[Axis, str], known: dict[Axis, int], *, has_past: bool
) -> StepSizes:
    fixed: dict[str, int] = {}
    for axis, meaning in meanings.items():
        if axis in known:
            fixed.setdefault(meaning, known[axis])
    if not has_past:
        fixed["past"] = 0
    if (total := fixed.pop("total", None)) is not None:
        new = total - fixed["past"] if "past" in fixed else min(wanted.sequence, total)
        fixed.setdefault("past", max(total - fixed.setdefault("sequence", max(new, 1)), 0))
    sizes = replace(wanted, **fixed)
    return replace(sizes, capacity=sizes.capacity or sizes.total + _SPARE_PLACES)


def _settle_the_rest(
    specs: list[Input], solver: SizeSolver, sizes: StepSizes, known: dict[Axis, int]
) -> None:
    declared = {(spec.name, axis): dim for spec in specs for axis, dim in enumerate(spec.dims or ())}
    by_name = {spec.name: spec for spec in specs}
    names = ((x.name, axis, dim) for x in specs for axis, dim in enumerate(x.value.shape or ()))
    forced = ((getattr(dim, "value", None), declared[name, axis]) for name, axis, dim in names)
    named = {name: size for name, size in forced if name and isinstance(size, int)}
    pending = sorted((axis for axis in declared if axis not in known), key=lambda axis: axis[1] > 0)
    settled = [axis for axis in declared if axis in known]
    while pending:
        for axis in settled:
            if isinstance(name := declared[axis], str):
                named.setdefault(name, known[axis])
        settled = _next_axes(pending, solver, known)
        first = settled[0]
        wish = _hinted(declared[first], named)
        wish = _guess(by_name[first[0]], first[1], sizes.batch, sizes.sequence) if wish is None else wish
        known |= dict.fromkeys(settled, solver.choose(settled, wish, known))
        pending = [axis for axis in pending if axis not in known]


def _next_axes(pending: list[Axis], solver: SizeSolver, known: dict[Axis, int]) -> list[Axis]:
    """One axis, or those of one input that only an equation between them all decides: an image is square."""
    first = pending[0]
    unknowns = solver.unknowns(first, known)
    if first[1] == 0 or {first} in unknowns:
        return [first]
    for axis in pending[1:]:
        if {axis} in solver.unknowns(axis, known):
            return [axis]
    together = (axes for axes in unknowns if all(name == first[0] for name, _ in axes))
    return sorted(next(together, {first}))


def _axis_meanings(spec: Input) -> dict[int, str]:
    """The attribute of StepSizes that each understood axis stands for."""
    dims = spec.dims or ()
    last = len(dims) - 1
    match spec.kind:
        case InputKind.TOKENS if len(dims) <= 2:
            return {0: "batch", 1: "sequence"} if last else {0: "sequence"}
        case InputKind.POSITIONS:
            return {last - 1: "batch", last: "sequence"} if last else {0: "sequence"}
        case InputKind.EMBEDDED:
            return {0: "batch", 1: "sequence"}
        case InputKind.ENCODED:
            return {0: "batch", 1: "encoded"}
        case InputKind.LENGTHS | InputKind.LAST_KEYS if dims:
            return {0: "batch"}
        case InputKind.MASK if len(dims) <= 2 or spec.masking.attends:
            found = {last: "encoded" if spec.masks_encoder else "capacity" if spec.masks_buffer else "total"}
            # A fixed 1 on these axes is broadcast, and says nothing about the batch or the sequence.
            if last >= 1 and dims[0] != 1:
                found[0] = "batch"
            if last >= 2 and dims[-2] != 1:
                found[last - 1] = "sequence"
            return found
        case InputKind.STATE if (state := spec.state) and (length := state.axis) is not None:
            found = {} if state.window else {length: _STATE_LENGTHS[state.kind]}
            batch = int(len(dims) == 5 or length == 0)  # [2, batch, ...] holds both keys and values
            return found if len(dims) == 3 and isinstance(dims[batch], int) else {batch: "batch", **found}
    return {}


def _hinted(declared: int | str | None, named: dict[str, int]) -> int | None:
    """What a name says: it is another axis's too, or a number such as "2", or a sum of those."""
    if not isinstance(declared, str):
        return None
    terms = [declared] if declared in named else re.split(r"\s*\+\s*", declared)
    values = [int(term) if term.isdecimal() else named.get(term) for term in terms]
    return None if None in values else sum(value or 0 for value in values)


def _guess(spec: Input, axis: int, batch: int, sequence: int) -> int:
    """A size for an axis that nothing determines."""
    dims = spec.dims or ()
    if axis == 0 and len(dims) > 1:
        return batch
    if spec.state and spec.state.axis is None:
        return _TAIL
    if axis == len(dims) - 1 and spec.name == "input_features":
        return _WHISPER_FRAMES
    if axis == len(dims) - 1 and (spec.is_signal or spec.name == "input_values"):
        return _SAMPLES
    if len(dims) != 4:
        return sequence
    if spec.kind is InputKind.MASK and axis == 1:
        return 1  # it is broadcast over the heads
    if dims[3] in (1, 3):  # an image with its channels last
        return _IMAGE_SIDE
    if isinstance(dims[3], int):  # a stack of feature vectors, or an image of fixed width
        return 3
    return 3 if axis == 1 else _IMAGE_SIDE
