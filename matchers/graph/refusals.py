"""Why a weight or a layer is left as it is."""

from typing import Literal

import onnx_ir as ir

WeightCode = Literal[
    "overridable",
    "non-linear",
    "float-delta",
    "codebook",
    "float-codes",
    "scales-along-n",
    "irregular-scales",
    "too-wide",
    "not-finite",
    "batched",
    "unknown-rank",
    "unsupported-consumer",
    "unsupported-type",
    "cannot-evaluate",
    "too-large",
    "input-layout",
    "target",
    "proof-failed",
]
LayerCode = Literal[
    "other-operator",
    "other-axis",
    "other-function",
    "read-outside",
    "unknown-shape",
    "unsupported-type",
    "too-large",
    "target",
    "unread-operator",
    "old-opset",
    "one-node",
    "chunked",
    "float-weights",
    "wrong-on-target",
    "cannot-run",
    "check-failed",
]
Code = WeightCode | LayerCode


class Refusal(Exception):
    """A reason code, the node (or stored value) at fault, and a sentence. Raised, then kept as data."""

    def __init__(self, code: Code, at: ir.Node | ir.Value | None, message: str) -> None:
        super().__init__(message)
        self.code: Code = code
        self.at = at
        self.message = message

    def detached(self) -> "Refusal":
        """A copy without the traceback, whose frames would keep whole weights alive."""
        return Refusal(self.code, self.at, self.message)
