"""What a run does with float matrices, and which of them `--quantize` spares."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from fuser.report.phrases import counted
from fuser.weights.candidate import NodeKey
from matchers.weights.matrix_kinds import MatrixKind

# A smaller matrix costs nothing to read, and a narrower one would be mostly padding and scales.
_FEWEST_ELEMENTS, _NARROWEST = 1024, 16
_SPARED: dict[MatrixKind, str] = {
    "router": "a router's rounding would choose other experts",
    "factors": "a table of factors, such as rotary positions, is no weight",
    "indices": "a table whose rows are cast to integers is no weight",
    "sinusoids": "a table of sines and cosines, for positions or a Fourier transform, is no weight",
}


def bits_for(role: MatrixKind, quantize: str | None) -> int:
    """Every token passes through the embedding and the head, and 4 bits there cost most."""
    return 4 if quantize == "int4" and role == "projection" else 8


@dataclass(frozen=True)
class FloatPolicy:
    recover: bool = False
    quantize: str | None = None
    keys: Mapping[ir.Node, NodeKey] = field(default_factory=dict)
    """Of all nodes, where each quantized matrix is also to be kept as floats, for a check against it."""
    spared: dict[ir.Node, str] = field(default_factory=dict)
    """Why each node's matrix stays float, though `quantize` is set."""
    untouched: list[tuple[ir.TensorProtocol, int]] = field(default_factory=list)
    """What `quantize` would take if it were set, and in how many bits under int4."""

    def reason_to_spare(self, role: MatrixKind, n: int, k: int) -> str | None:
        tiny = n * k < _FEWEST_ELEMENTS or min(n, k) < _NARROWEST
        return _SPARED.get(role) or ("a tiny matrix would gain nothing" if tiny else None)

    def notes(self) -> Iterator[str]:
        for reason, count in sorted(Counter(self.spared.values()).items()):
            yield f"--quantize left {counted(count, 'weight')} float: {reason}"
