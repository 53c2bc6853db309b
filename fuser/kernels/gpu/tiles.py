"""The shapes of work that a program can take: the shipped ones, and those that tuning tries.

Tiles are stated for 4 bits and 16-bit floats. `fit` adapts one to another format and to a GPU's memory.
"""

from dataclasses import dataclass, replace

from fuser.kernels.gpu.devices import Device

# Up to this many rows, reading the weight takes longer than multiplying by it.
FEW_ROWS = 32
MAX_SPLITS = 2**16 - 1  # the limit on a grid's second axis


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int  # of one step along K
    warps: int
    stages: int  # of the pipeline that loads steps ahead

    def programs(self, m: int, n: int) -> int:
        return -(-m // self.rows) * -(-n // self.columns)

    def steps(self, k: int) -> int:
        return -(-k // self.depth)


def bucket(m: int) -> int:
    """Rows are tuned by the next power of two, up to 1024."""
    return min(1 << (max(m, 1) - 1).bit_length(), 1024)


def default_algorithm(m: int) -> str:
    return "gemv" if m <= 1 else "splitk" if m <= FEW_ROWS else "gemm"


def candidates(algorithm: str, m: int, device: Device) -> list[Tile]:
    """The tiles worth timing. The first is the shipped one."""
    if algorithm == "gemv":
        return [
            Tile(1, 16, 1024, 4, 3),
            Tile(1, 16, 1024, 4, 1),
            Tile(1, 16, 2048, 8, 2),
            Tile(1, 32, 512, 4, 4),
        ]
    if algorithm != "gemm":
        rows = min(max(bucket(m), 8 if device.nvidia else 16), FEW_ROWS)
        shapes = [(64, 256, 4, 4), (64, 128, 4, 5), (128, 128, 4, 4), (32, 256, 2, 5), (16, 256, 1, 6)]
        if not device.nvidia:
            # There the decoded tile passes through shared memory, which favours a short step.
            shapes = [(64, 128, 4, 2), (64, 256, 4, 2), (128, 128, 4, 2), (32, 128, 2, 2)]
        elif rows > 16 and device.arch != "sm_90":
            # With 64 columns, mma.sync's warps would share out the rows and each decode the same weights.
            shapes = [(128, 128, 4, 4), (64, 256, 2, 4), (64, 128, 2, 5), (32, 256, 1, 4)]
        return [Tile(rows, *shape) for shape in shapes]
    small = [Tile(64, 128, 64, 4, 4), Tile(64, 64, 128, 4, 3)]
    if m <= 64:
        return small
    # wgmma spreads warps over columns alone, so a taller tile spreads one decoding over more rows. mma.sync
    # does best with 64 x 64 results per warp, which fill its registers.
    if device.arch == "sm_90":
        large = [Tile(128, 128, 64, 8, 4), Tile(256, 128, 64, 8, 4), Tile(128, 256, 64, 8, 4)]
        return [large[1], large[0], large[2], *small] if m > 256 else large + small
    if device.nvidia:
        large = [Tile(64, 256, 64, 4, 4), Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 8, 4)]
        return large + small if m > 256 else small + large
    return [Tile(128, 128, 64, 4, 2), Tile(128, 256, 64, 8, 2), *small]


def fit(tile: Tile, device: Device, *, n: int, bits: int, block_size: int, dtype: str, wide: bool) -> Tile:
    """Adapt `tile` to a format. `wide` says that weights are decoded in float32, in twice the registers."""
    if tile.rows > 1 and wide:
        rows = min(tile.rows, 32 if dtype == "float32" else 64)
        tile = Tile(rows, 64, 64, 4, 3)
    if n % 16 and tile.rows * tile.columns > 128 * 128:
        # Unaligned results are stored one by one, each through an address that takes two registers.
        tile = replace(tile, rows=128, columns=128, warps=8)
    if tile.depth < 256 // bits:
        # A step is a whole chunk of the layout: 128 at 2 bits. A smaller tile makes room for it.
        tile = Tile(min(tile.rows, 16 if dtype == "float32" else 64), 64, 256 // bits, 4, 3)
    activations = tile.rows * tile.depth * (4 if dtype == "float32" else 2)
    tables = 2 * 4 * tile.columns * -(-tile.depth // block_size)
    stage = activations + tile.columns * tile.depth * bits // 8 + tables
    most = tile.stages if device.nvidia else 2  # AMD's pipeline is made for two stages
    return replace(tile, stages=max(1, min(tile.stages, most, device.shared_bytes // stage)))


def default_split(algorithm: str, tile: Tile, m: int, n: int, k: int, device: Device) -> int:
    """Split K until every multiprocessor has work, while each part keeps two steps to overlap."""
    # Waiting for memory is hidden by several programs on each multiprocessor.
    wanted = device.multiprocessors * (3 if algorithm in ("splitk", "atomic") else 1)
    return max(1, min(wanted // max(tile.programs(m, n), 1), tile.steps(k) // 2))
