"""The tiled weight layout that the native kernels and the ai.fuser operators read.

A tile holds 16 output columns, and is one stream. For each block along K, in order:

    codes        [block_size * bits / 32][16]  MatMulNBits' own little-endian 32-bit words, transposed
    scales       [16]                          float32, float16 or bfloat16
    zero points  [16]                          absent, one byte each, or of the scales' type

The blob is the tiles one after another. Columns that pad the last tile are all zero bytes.

That is version 1. Version 2 has the same bytes, and a codebook: a 4-bit code stands for one of 16 levels.

Version 3 has 3, 5 or 6 bits. There, byte j of a column's words holds codes j, j + 4, j + 8 and so on of a
run, which is 32 codes in 3 or 5 words, or 16 codes in 3 words at 6 bits. Word by word, the bytes take as many
whole codes as fit, lowest bits first. The top bits that are left over, in the same order, hold the rest.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fuser.errors import FuserError
from fuser.formats import ALL_BITS, SPLIT_BITS, ZERO_POINTS, pack_bits, unpack_bits
from matchers.weights.widths import CODEBOOK_LEVELS

LAYOUT_VERSION, CODEBOOK_VERSION, SPLIT_VERSION = 1, 2, 3
TILE_N = 16

_DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
SCALE_TYPES = tuple(_DTYPES)
"""The native library numbers them in this order."""
MAX_BLOCK_SIZE = 2**20
MAX_DIMENSION = 2**31 - 1
LARGEST_LEVEL = 256
CODE_NORM, LARGEST_CODE_NORM = "code_norm", 512
EVEN_CODE_NORM = 181
"""Its square fits 16 bits, so codes of this norm leave the activations as many levels as they have."""


def check_format(k: int, bits: int, block_size: int) -> None:
    """Refuse a depth, width or block size that no kernel takes."""
    for name, value in (("K", k), ("bits", bits), ("block_size", block_size)):
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise FuserError(f"{name} must be an integer, got {value!r}")
    if not 1 <= k <= MAX_DIMENSION:
        raise FuserError(f"K must be from 1 to {MAX_DIMENSION}, got {k}")
    if bits not in ALL_BITS:
        raise FuserError(f"bits must be 2, 3, 4, 5, 6 or 8, got {bits}")
    if not (least := _run(bits)) <= block_size <= MAX_BLOCK_SIZE or block_size & (block_size - 1):
        sizes = f"from {least} to {MAX_BLOCK_SIZE}"
        raise FuserError(f"block_size must be a power of two {sizes}, got {block_size}")


def _run(bits: int) -> int:
    """A number of codes that fills whole words."""
    return 32 if bits % 2 else 16


def checked_codebook(levels: Any, bits: int, zero_point: str) -> tuple[float, ...]:
    """The levels as the float32 numbers that kernels take."""
    if bits != 4 or zero_point != "none":
        raise FuserError("a codebook needs 4 bits and no zero points")
    try:
        wide = np.asarray(levels, np.float64)
    except (TypeError, ValueError):
        raise FuserError(f"codebook must be a list of {CODEBOOK_LEVELS} numbers") from None
    if wide.shape != (CODEBOOK_LEVELS,):
        raise FuserError(f"codebook must have {CODEBOOK_LEVELS} levels, got shape {list(wide.shape)}")
    if not (np.abs(wide) <= LARGEST_LEVEL).all():
        raise FuserError(f"the levels of a codebook must be from -{LARGEST_LEVEL} to {LARGEST_LEVEL}")
    return tuple(wide.astype(np.float32).tolist())


def has_integer_modes(codebook: Sequence[float] | NDArray[Any]) -> bool:
    """Whether each level is an int8. Any other codebook is multiplied exactly."""
    return bool(np.isin(codebook, np.arange(-128, 128)).all())


@dataclass(frozen=True)
class TileLayout:
    """Everything but the number of columns that is needed to read a blob."""

    k: int
    bits: int
    block_size: int
    zero_point: str
    scale_type: str
    codebook: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        check_format(self.k, self.bits, self.block_size)
        for name, allowed in (("zero_point", ZERO_POINTS), ("scale_type", SCALE_TYPES)):
            if (value := getattr(self, name)) not in allowed:
                raise FuserError(f"{name} must be one of {', '.join(allowed)}, got {value!r}")
        if self.codebook is not None:
            object.__setattr__(self, "codebook", checked_codebook(self.codebook, self.bits, self.zero_point))

    @property
    def blocks(self) -> int:
        return -(-self.k // self.block_size)

    @property
    def version(self) -> int:
        if self.bits in SPLIT_BITS:
            return SPLIT_VERSION
        return LAYOUT_VERSION if self.codebook is None else CODEBOOK_VERSION

    def nbytes(self, n: int) -> int:
        """The size of the blob of `n` columns."""
        return -(-n // TILE_N) * self.blocks * self._record().itemsize

    def attributes(self) -> dict[str, int | str | list[int] | list[float]]:
        """The node attributes that describe this layout. `tile_shape` is [along K, along N]."""
        return {
            "K": int(self.k),
            "bits": int(self.bits),
            "block_size": int(self.block_size),
            "zero_point": self.zero_point,
            "scale_type": self.scale_type,
            "tile_shape": [int(self.block_size), TILE_N],
            "layout_version": self.version,
            **({} if self.codebook is None else {"codebook": list(self.codebook)}),
        }

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any]) -> Self:
        """The inverse of `attributes`. Other keys are ignored."""

        def get(name: str) -> Any:
            if name not in attributes:
                raise FuserError(f"attribute {name} is missing")
            value = attributes[name]
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        if (version := get("layout_version")) not in (LAYOUT_VERSION, CODEBOOK_VERSION, SPLIT_VERSION):
            known = f"{LAYOUT_VERSION} to {SPLIT_VERSION}"
            raise FuserError(f"layout_version {version!r} is unknown: this release reads {known}")
        if version != CODEBOOK_VERSION and "codebook" in attributes:
            raise FuserError(f"a codebook needs layout_version {CODEBOOK_VERSION}")
        codebook = get("codebook") if version == CODEBOOK_VERSION else None
        layout = cls(get("K"), get("bits"), get("block_size"), get("zero_point"), get("scale_type"), codebook)
        if version != layout.version:
            raise FuserError(f"{layout.bits} bits need layout_version {layout.version}")
        shape, expected = get("tile_shape"), [layout.block_size, TILE_N]
        if not isinstance(shape, list | tuple) or list(shape) != expected:
            raise FuserError(f"tile_shape must be {expected}, got {shape!r}")
        return layout

    def pack(
        self, b: NDArray[np.uint8], scales: NDArray[Any], zero_points: NDArray[Any] | None = None
    ) -> NDArray[np.uint8]:
        """Tile MatMulNBits' operands. Nothing is rounded: a value that `scale_type` lacks is an error."""
        n = len(b)
        _expect("B", b, (n, self.blocks, self.block_size * self.bits // 8), np.uint8)
        _expect("scales", scales, (n, self.blocks))
        if (zero_points is None) != (self.zero_point == "none"):
            raise FuserError(f"the zero points given do not fit zero_point={self.zero_point!r}")
        if self.bits in SPLIT_BITS:
            b = _split(b, self.bits)
        fields = {
            "codes": np.ascontiguousarray(b).view("<u4"),
            "scales": self._narrow("scales", scales),
        }
        if zero_points is not None and self.zero_point == "packed":
            _expect("zero_points", zero_points, (n, -(-self.blocks * self.bits // 8)), np.uint8)
            fields["zeros"] = unpack_bits(zero_points, self.bits)[:, : self.blocks]
        elif zero_points is not None:
            _expect("zero_points", zero_points, (n, self.blocks))
            fields["zeros"] = self._narrow("zero_points", zero_points)

        blob = _aligned_zeros(self.nbytes(n))
        records = blob.view(self._record()).reshape(-1, self.blocks)
        whole, rest = divmod(n, TILE_N)
        for name, values in fields.items():
            columns = np.moveaxis(records[name], -1, 1)
            columns[:whole] = values[: n - rest].reshape(columns[:whole].shape)
            if rest:
                columns[whole, :rest] = values[n - rest :]
        return blob

    def unpack(
        self, blob: NDArray[np.uint8], n: int
    ) -> tuple[NDArray[np.uint8], NDArray[Any], NDArray[Any] | None]:
        """The inverse of `pack`. The unused bits that end a row of packed zero points come back as 0.

        Bfloat16 comes back as float32, as no operator that reads the result on a CPU takes it.
        """
        _expect("the tiled weight", blob, (self.nbytes(n),), np.uint8)
        records = np.ascontiguousarray(blob).view(self._record()).reshape(-1, self.blocks)

        def field(name: str) -> NDArray[Any]:
            stored = np.moveaxis(records[name], -1, 1)
            columns = stored.astype(np.float32 if stored.dtype == ml_dtypes.bfloat16 else stored.dtype, "C")
            return columns.reshape(-1, *columns.shape[2:])[:n]

        zero_points = None if self.zero_point == "none" else field("zeros")
        if zero_points is not None and self.zero_point == "packed":
            if zero_points.max(initial=0) >= 2**self.bits:
                raise FuserError(f"the tiled weight holds a zero point of more than {self.bits} bits")
            zero_points = pack_bits(zero_points, self.bits)
        b = field("codes").view(np.uint8)
        return _joined(b, self.bits) if self.bits in SPLIT_BITS else b, field("scales"), zero_points

    def retiled(self, blob: NDArray[np.uint8], other: "TileLayout") -> NDArray[np.uint8]:
        """The same tiles in a layout with a wider `scale_type`."""
        return blob if other == self else blob.view(self._record()).astype(other._record()).view(np.uint8)

    def _record(self) -> np.dtype[np.void]:
        """One block of one tile."""
        real = _DTYPES[self.scale_type]
        fields: list[tuple[str, Any, tuple[int, ...]]] = [
            ("codes", "<u4", (self.block_size * self.bits // 32, TILE_N)),
            ("scales", real, (TILE_N,)),
        ]
        if self.zero_point != "none":
            fields.append(("zeros", "u1" if self.zero_point == "packed" else real, (TILE_N,)))
        return np.dtype(fields)

    def _narrow(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        if values.dtype != _DTYPES[self.scale_type] and not holds(self.scale_type, values):
            raise FuserError(f"{name} of type {values.dtype} would be rounded in {self.scale_type}")
        return values.astype(_DTYPES[self.scale_type], copy=False)


def _pieces(bits: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Where a run's codes lie: which four codes and their first bit, which word and its first, and a mask."""
    words, per_byte = _run(bits) * bits // 32, 8 // bits
    for step in range(words * per_byte):
        yield step, 0, step // per_byte, step % per_byte * bits, 0x01010101 * (2**bits - 1)
    spare, done = 8 % bits, 0
    while done < words * spare:
        (step, low), (word, taken) = divmod(done, bits), divmod(done, spare)
        count = min(bits - low, spare - taken)
        yield words * per_byte + step, low, word, 8 - spare + taken, 0x01010101 * (2**count - 1)
        done += count


def _split(b: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """From codes that follow each other bit by bit to the words of version 3."""
    steps = unpack_bits(b, bits).reshape(-1, _run(bits)).view("<u4")
    words = np.zeros((len(steps), _run(bits) * bits // 32), "<u4")
    for step, low, word, place, mask in _pieces(bits):
        words[:, word] |= (steps[:, step] >> low & mask) << place
    return words.view(np.uint8).reshape(b.shape)


def _joined(b: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """The inverse of `_split`."""
    words = b.reshape(-1, _run(bits) * bits // 8).view("<u4")
    steps = np.zeros((len(words), _run(bits) // 4), "<u4")
    for step, low, word, place, mask in _pieces(bits):
        steps[:, step] |= (words[:, word] >> place & mask) << low
    return pack_bits(steps.view(np.uint8), bits).reshape(b.shape)


def half_norms(values: NDArray[Any]) -> NDArray[Any]:
    """Of [32 * groups, columns], as [groups, 2, columns]: the sets of 16 whose products AVX2 sums in 16 bits.

    They are the first two of each four steps, and the last two.
    """
    sets = values.reshape(-1, 8, 2, 2, values.shape[1])
    return np.asarray(np.sqrt(np.einsum("gihjc,gihjc->ghc", sets, sets)))


def code_norm(codes: NDArray[np.uint8]) -> int:
    """The least `code_norm` that 8-bit codes of [n, k] may claim."""
    (n, k), most = codes.shape, 1.0
    for some in (codes[start : start + 256] for start in range(0, n, 256)):
        centred = np.zeros((k + -k % 32, len(some)), np.float32)
        centred[:k] = some.T - np.float32(128)
        most = max(most, half_norms(centred).max())
    return math.ceil(most)


def tile_floats(matrix: NDArray[Any]) -> NDArray[Any]:
    """A float weight of [n, k] as [tiles, k, 16]. Zeros pad both n and k to multiples of 16."""
    if any(size % TILE_N for size in matrix.shape):
        matrix = np.pad(matrix, [(0, -size % TILE_N) for size in matrix.shape])
    return matrix.reshape(-1, TILE_N, matrix.shape[1]).swapaxes(1, 2)


def holds(scale_type: str, values: NDArray[Any]) -> bool:
    """Whether `values` lose nothing in `scale_type`."""
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(_DTYPES[scale_type]).astype(np.float32), values, equal_nan=True)


def narrowest(*arrays: NDArray[Any]) -> str:
    """The smallest scale type that holds all `arrays`. Two-byte scales make a 4-bit blob a tenth smaller."""
    fitting = (name for name in ("float16", "bfloat16") if all(holds(name, values) for values in arrays))
    return next(fitting, "float32")


def _expect(name: str, array: NDArray[Any], shape: tuple[int, ...], dtype: type | None = None) -> None:
    if array.shape != shape:
        raise FuserError(f"{name} must have shape {list(shape)}, got {list(array.shape)}")
    if dtype is not None and array.dtype != dtype:
        raise FuserError(f"{name} must be {np.dtype(dtype)}, got {array.dtype}")


def _aligned_zeros(size: int) -> NDArray[np.uint8]:
    """Start on a cache line, as onnxruntime's tensors do, so that vector loads seldom straddle two."""
    spare = np.zeros(size + 63, np.uint8)
    start = -spare.ctypes.data % 64
    return spare[start : start + size]
