"""Reads and validates the low-bit operators that a model already has."""

from collections.abc import Callable

import onnx_ir as ir

from fuser.kernels.tiled import DOMAIN
from fuser.operators.checks import Checker, Types
from fuser.operators.gather import read_gather
from fuser.operators.matmul import read_matmul
from fuser.operators.packed import Arrays, Packed
from fuser.operators.tiled import read_tiled_gather, read_tiled_matmul

__all__ = ["Arrays", "Packed", "Types", "is_packed", "read"]

_READERS: dict[tuple[str, str], Callable[[Checker], tuple[Packed, ...]]] = {
    ("com.microsoft", "MatMulNBits"): read_matmul,
    ("com.microsoft", "GatherBlockQuantized"): read_gather,
    (DOMAIN, "TiledMatMulNBits"): read_tiled_matmul,
    (DOMAIN, "TiledGather"): read_tiled_gather,
}


def is_packed(node: ir.Node) -> bool:
    return (node.domain, node.op_type) in _READERS


def read(node: ir.Node, types: Types) -> tuple[Packed, ...] | None:
    """One Packed per output of a low-bit operator; None for any other node. Reads no big tensor."""
    reader = _READERS.get((node.domain, node.op_type))
    return None if reader is None else reader(Checker(node, types))
