"""Concrete shapes for a model's inputs, such that batch, sequence, cache and mask agree."""

from dataclasses import dataclass, replace

from fuser.errors import FuserError
from fuser.runtime.inputs.given import Shape
from fuser.runtime.inputs.roles import InputSpec, Role

_IMAGE_SIDE = 224
# Lengths that models insist on although their exports declare them free: whisper's 30 s, wav2vec2's 1 s.
_USUAL_LENGTHS = {"input_features": 3000, "input_values": 16000}


@dataclass(frozen=True)
class Sizes:
    batch: int
    sequence: int
    past: int = 0
    encoded: int = 16

    @property
    def total(self) -> int:
        return self.past + self.sequence


def resolve(specs: list[InputSpec], wanted: Sizes, given: dict[str, Shape]) -> tuple[Sizes, dict[str, Shape]]:
    """The sizes nearest to `wanted` that the model and the given shapes allow, and each input's shape."""
    specs = [spec for spec in specs if not spec.optional or spec.name in given]
    symbols = _bound_symbols(specs, given)
    known = {spec.name: _known_sizes(spec, given, symbols) for spec in specs}
    sizes = _fitted(wanted, specs, known)

    shapes = {}
    # Inputs whose axes we understand go first, and the others follow them through shared symbols.
    for spec in sorted(specs, key=lambda spec: spec.role is Role.OTHER):
        meanings = _meanings(spec)
        shape = list(known[spec.name])
        for axis, dim in enumerate(spec.dims or ()):
            if shape[axis] is not None:
                continue
            size = getattr(sizes, meanings[axis]) if axis in meanings else _guess(spec, axis, sizes)
            bound = symbols.setdefault(dim, size) if isinstance(dim, str) else size
            # Exporters give a mask the symbol of the tokens even where it covers the past too.
            shape[axis] = size if axis in meanings else bound
        shapes[spec.name] = tuple(size or 0 for size in shape)
    return sizes, shapes


def _bound_symbols(specs: list[InputSpec], given: dict[str, Shape]) -> dict[str, int]:
    return {
        dim: size
        for spec in specs
        for dim, size in zip(spec.dims or (), given.get(spec.name, ()), strict=False)
        if isinstance(dim, str)
    }


def _known_sizes(spec: InputSpec, given: dict[str, Shape], symbols: dict[str, int]) -> list[int | None]:
    if spec.name in given:
        return list(given[spec.name])
    if spec.dims is None:
        raise FuserError(f"input {spec.name!r} declares no shape: give one with --input-shapes or --inputs")
    meanings = _meanings(spec)
    return [
        dim if isinstance(dim, int) else None if axis in meanings else symbols.get(dim or "")
        for axis, dim in enumerate(spec.dims)
    ]


def _fitted(wanted: Sizes, specs: list[InputSpec], known: dict[str, list[int | None]]) -> Sizes:
    fixed: dict[str, int] = {}
    for spec in specs:
        for axis, meaning in _meanings(spec).items():
            if (size := known[spec.name][axis]) is not None:
                fixed.setdefault(meaning, size)
    if not any(spec.role is Role.CACHE for spec in specs):
        fixed["past"] = 0
    if (total := fixed.pop("total", None)) is not None:
        new = total - fixed["past"] if "past" in fixed else min(wanted.sequence, total)
        fixed.setdefault("past", max(total - fixed.setdefault("sequence", max(new, 1)), 0))
    return replace(wanted, **fixed)


def _meanings(spec: InputSpec) -> dict[int, str]:
    """The attribute of Sizes that each understood axis stands for."""
    dims = spec.dims or ()
    last = len(dims) - 1
    match spec.role:
        case Role.TOKENS | Role.POSITIONS if len(dims) == 2:
            return {0: "batch", 1: "sequence"}
        case Role.POSITIONS:
            return {last: "sequence"}
        case Role.MASK if len(dims) == 2:
            return {0: "batch", 1: "total"}
        case Role.MASK if len(dims) == 4:
            return {0: "batch", 2: "sequence", 3: "total"}
        case Role.CACHE | Role.ENCODER_CACHE:
            # [batch, heads, length, width] as a rule; [2, batch, ...] and transposed keys occur too.
            batch = 1 if len(dims) == 5 else 0
            free = [axis for axis in (last - 1, last, last - 2) if not isinstance(dims[axis], int)]
            length = next((axis for axis in free if axis != batch), last - 1)
            return {batch: "batch", length: "past" if spec.role is Role.CACHE else "encoded"}
        case Role.ENCODED:
            return {0: "batch", 1: "encoded"}
    if len(dims) == 3 and spec.name.endswith("embeds"):
        return {0: "batch", 1: "sequence"}
    return {}


def _guess(spec: InputSpec, axis: int, sizes: Sizes) -> int:
    """A size for an axis that nothing determines."""
    dims = spec.dims or ()
    if axis == 0 and len(dims) > 1:
        return sizes.batch
    if len(dims) != 4:
        return _USUAL_LENGTHS.get(spec.name, sizes.sequence) if axis == len(dims) - 1 else sizes.sequence
    if spec.role is Role.MASK:
        return 1  # it is broadcast over the heads
    if dims[3] in (1, 3):  # an image with its channels last
        return _IMAGE_SIDE
    if isinstance(dims[3], int):  # a stack of feature vectors, or an image of fixed width
        return 3
    return 3 if axis == 1 else _IMAGE_SIDE
