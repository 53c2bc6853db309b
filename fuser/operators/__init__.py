"""Reads and validates the low-bit operators that a model already has."""

from collections.abc import Callable

import onnx_ir as ir

from fuser.errors import FuserError
from fuser.files import Source
from fuser.files.faults import shown
from fuser.kernels.tiled import DOMAIN
from fuser.operators.checks import Checker, Types
from fuser.operators.gather import read_gather
from fuser.operators.matmul import read_matmul
from fuser.operators.packed import Arrays, Packed
from fuser.operators.tiled import read_tiled_gather, read_tiled_matmul
from matchers.scopes import all_nodes

__all__ = ["Arrays", "Packed", "Types", "is_packed", "read", "read_all"]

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


def read_all(source: Source, types: Types) -> list[tuple[Packed, ...]]:
    """For each low-bit node, in running order. An error names the file too."""
    try:
        return [weights for node in all_nodes(source.model) if (weights := read(node, types))]
    except FuserError as error:
        if source.path is None:
            raise
        raise FuserError(f"{shown(source.path)}: {error}") from None
