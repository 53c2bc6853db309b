"""What the registry holds for one operator."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from fuser.graph.editing import Patch
from fuser.operators.checks import Checker
from fuser.operators.lowbit.expansion.expander import Expander
from fuser.operators.lowbit.packed import Packed
from matchers.shapes.call import Rule

MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Operator:
    """An operator that we know the shapes of. Its module also has `emit`, if we write it."""

    domain: str
    name: str
    infer: Rule | None
    """None where onnx knows."""

    def describes(self, node: ir.Node) -> bool:
        return (node.domain, node.op_type) == (self.domain, self.name)


@dataclass(frozen=True)
class WeightOperator(Operator):
    """It holds low-bit weights."""

    read: Callable[[Checker], tuple[Packed, ...]]
    """Checks the node, and gives one weight for each output. It reads no big tensor."""
    expand: Callable[[Expander, Patch, Packed], ir.Value]
    """Writes that output in standard operators."""
