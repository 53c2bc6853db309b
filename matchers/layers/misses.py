"""Why something that looks like a layer is left as it is."""

from typing import Literal

import onnx_ir as ir

Code = Literal[
    "other-operator",
    "other-axis",
    "other-function",
    "read-outside",
    "unknown-shape",
    "unsupported-type",
    "too-large",
    "target",
    "cannot-run",
    "check-failed",
]


class Miss(Exception):
    """A reason code, the node at fault, and a sentence."""

    def __init__(self, code: Code, at: ir.Node, message: str) -> None:
        super().__init__(message)
        self.code: Code = code
        self.at = at
        self.message = message
