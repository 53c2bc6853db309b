"""What the inputs of the fused attention operators are for, by their position."""

from dataclasses import dataclass, field

import onnx_ir as ir


@dataclass(frozen=True)
class Slots:
    masks: tuple[int, ...] = ()
    pasts: dict[int, int] = field(default_factory=dict)  # each with the output that continues it
    last_key: int | None = None  # the index of each row's last key
    lengths: int | None = None  # the number of each row's keys
    start: int | None = None  # where each row's new keys are written
    total: int | None = None  # the number of keys
    positions: int | None = None


_SLOTS = {
    ("", "Attention"): Slots((3,), {4: 1, 5: 2}, lengths=6),
    ("", "RotaryEmbedding"): Slots(positions=3),
    ("", "TensorScatter"): Slots(pasts={0: 0}, start=2),
    ("com.microsoft", "Attention"): Slots((3, 5), {4: 1}),
    ("com.microsoft", "QAttention"): Slots((5,), {8: 1}),
    ("com.microsoft", "MultiHeadAttention"): Slots((4, 5), {6: 1, 7: 2}),
    ("com.microsoft", "GroupQueryAttention"): Slots((5, 10), {3: 1, 4: 2}, last_key=5, total=6, positions=9),
    ("com.microsoft", "RotaryEmbedding"): Slots(positions=1),
    ("com.microsoft", "EmbedLayerNormalization"): Slots((7,), positions=8),
    ("ai.fuser", "TiledAttention"): Slots((3, 4), {5: 1, 6: 2}),
}


def slots(node: ir.Node) -> Slots:
    return _SLOTS.get((node.domain, node.op_type), Slots())
