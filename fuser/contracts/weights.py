"""How a backend stores low-bit weights, and writes the nodes that read them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.graph.editing import Patch
from fuser.operators.lowbit.packed import Arrays, Packed
from fuser.storage.spool import Spool
from fuser.targets import Form, Profile
from matchers.lazy.expr import Array, Window
from matchers.weights.consumers.use import Stack, Use
from matchers.weights.weight import Floats, Match, Weight

Codebook = tuple[float, ...]
ByteGrid = Literal["blocks", "long sums", "columns"]
"""How 8-bit codes are scaled: in the usual blocks, in long ones of a small norm, or by mixed columns."""

_FACTOR = "a factor per input channel moved off the weight"
# A ratio of times is no finer than this.
_AS_FAST = 1.05


@dataclass(frozen=True, eq=False)
class Packing:
    """A packed weight. It holds no large array: the tensors are in the spool."""

    form: Form
    n: int
    k: int
    """Of the weight."""
    columns: NDArray[np.int64]
    """For each column of one plane of the node, the weight's column. `k` marks padding."""
    planes: bool
    stride: int
    cost: float
    moves: tuple[str, ...]
    storage: "Storage"
    correction: ir.TensorProtocol | None = None
    """[groups, n], float32: what each group of `stride` columns adds to each of its weights."""
    codebook: Codebook | None = None
    level: int = 0
    """The `accuracy_level` of the node that is replaced."""
    factor: Floats | None = None
    """[k]: what the activations, or an embedding's rows, are multiplied by."""

    def with_factor(self, factor: Floats | None) -> "Packing":
        """Readers with different factors can share the tensors."""
        moves = [move for move in self.moves if move != _FACTOR] + [_FACTOR] * (factor is not None)
        return replace(self, factor=factor, moves=tuple(moves))

    @property
    def arrangement(self) -> tuple[bytes, bytes]:
        """Equal for two weights that need the same done to their activations."""
        return self.columns.tobytes(), b"" if self.factor is None else self.factor.tobytes()

    @property
    def node_k(self) -> int:
        return len(self.columns) * (1 + self.planes)

    @property
    def blocks(self) -> int:
        return -(-self.node_k // self.form.block_size)

    @property
    def tensors(self) -> list[ir.TensorProtocol]:
        return [*self.storage.tensors, *([] if self.correction is None else [self.correction])]


@dataclass(frozen=True, eq=False)
class Storage(ABC):
    """A weight's codes, scales and zero points, in the layout that some operators read.

    Each method that writes is given activations that are arranged, and of the form's type.
    """

    tensors: Sequence[ir.TensorProtocol]

    @abstractmethod
    def reader(self, packing: Packing) -> Callable[[Window], Arrays]:
        """Gives some of the N rows back from the tensors alone, for the proof."""

    @abstractmethod
    def serves(self, own: Form, wanted: Form) -> bool:
        """Whether a second node, of the wanted operator and type, can read the same tensors."""

    @abstractmethod
    def multiply(self, patch: Patch, a: ir.Value, packing: Packing, bias: ir.Value | None) -> ir.Node:
        """[..., K] -> [..., N]."""

    @abstractmethod
    def multiply_stack(
        self, patch: Patch, x: ir.Value, rank: int | None, packing: Packing, stack: Stack
    ) -> ir.Value:
        """[..., M, K] -> [..., M, N], with the packing's planes and correction."""

    @abstractmethod
    def look_up(self, patch: Patch, indices: ir.Value, packing: Packing) -> tuple[ir.Node, int]:
        """The node that gives the rows, and their length with any padding."""


@dataclass(frozen=True)
class WeightBackend(ABC):
    profile: Profile

    codebook_in_whole_blocks: ClassVar[bool]
    """Whether the rows of a weight with a codebook must be padded to whole blocks."""

    @abstractmethod
    def owns(self, packed: Packed) -> bool:
        """Whether an existing node is one of the operators that this backend writes."""

    @abstractmethod
    def keeps_exactly(self, values: Array, dtype: str) -> bool:
        """Whether scales or zero points are stored unrounded beside activations of that type."""

    @abstractmethod
    def respell_codebook(self, match: Match, wanted: Form) -> Weight:
        """The same weight, as integers or with levels that can be stored. Else raises a Refusal."""

    @abstractmethod
    def codebook_form(self, wanted: Form, levels: Codebook | Floats) -> Form:
        """The type, accuracy and bias nearest to the wanted ones that such a weight can have."""

    @abstractmethod
    def describe_codebook(self, form: Form) -> str:
        """For the report."""

    @abstractmethod
    def fit_stack(self, stack: Stack, weight: Weight, opset: int, *, required: bool) -> str:
        """How it is written, for the report. Refuses one that cannot be or, unless `required`, is slower."""

    @abstractmethod
    def store(self, arrays: Arrays, form: Form, k: int, codebook: Codebook | None, spool: Spool) -> Storage:
        """`k` counts the node's columns."""

    @abstractmethod
    def fastest_grid(self, use: Use, n: int, k: int, dtype: ir.DataType, *, decodes: bool) -> ByteGrid:
        """For a projection with int8 activations. A model that `decodes` mostly runs on one row."""

    @abstractmethod
    def cost_of_many_rows(self, form: Form) -> float:
        """Where a float product takes 1. Arithmetic limits both, so fewer bits gain nothing."""

    @property
    def is_timed(self) -> bool:
        """Whether the target is onnxruntime on a CPU, the one whose costs are measured."""
        profile = self.profile
        return profile.runtime == "onnxruntime" and any(cost.measured for cost in profile.matmul.costs)

    def beats_float(self, form: Form, cost: float, columns: float = 1.0) -> bool:
        """Whether the product is faster than a float one on one row, and no slower on many.

        `cost` is for one row. `columns` is how many the node has for each of the weight's.
        """
        return cost < 1 and self.cost_of_many_rows(form) * columns <= _AS_FAST
