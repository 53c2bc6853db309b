"""Reads and validates the low-bit operators that a model already has."""

from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from fuser.errors import FuserError
from fuser.formats import DOMAIN
from fuser.operators.checks import Checker
from fuser.operators.lowbit.gather_block_quantized import read_gather
from fuser.operators.lowbit.matmul_nbits import read_matmul
from fuser.operators.lowbit.packed import Arrays, Packed
from fuser.operators.lowbit.tiled import read_tiled_gather, read_tiled_matmul
from fuser.storage.faults import shown
from matchers.graph.dag import Types
from matchers.graph.scopes import all_nodes

__all__ = ["Arrays", "Packed", "is_packed", "read", "read_all"]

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


def read_all(model: ir.Model, types: Types, path: Path | None) -> list[tuple[Packed, ...]]:
    """For each low-bit node, in running order. An error names the file too."""
    try:
        return [weights for node in all_nodes(model) if (weights := read(node, types))]
    except FuserError as error:
        if path is None:
            raise
        raise FuserError(f"{shown(path)}: {error}") from None
