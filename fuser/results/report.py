"""The report of a run, on a model or on a folder. Its fields are the JSON form's, so they only ever grow."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from fuser.results.runs import Distance, Verification

FORMAT_VERSION = 1

Status = Literal["fused", "rewritten", "kept", "left"]
"""A chain was fused; an already fused node was rewritten for the target, or kept; a chain was left."""

Proof = Literal["bit-exact", "rounding", "sampled"]

Omission = Literal["checkpoint", "stale-data", "library", "hidden", "link", "replaced"]


class Caution(str):
    """A note that matters for right results, or for calling the model. No summary leaves it out."""


@dataclass(frozen=True)
class Step:
    """One link of a chain and the tensor it gives. A stored tensor's `op` is "Initializer" or "Input"."""

    op: str
    name: str
    dtype: str | None
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class Reason:
    """Why a weight or a layer was left. `node` is the name of the step at fault."""

    code: str
    node: str
    message: str
    advice: str


@dataclass(frozen=True)
class WeightReport:
    """One low-bit weight as one node reads it. What could not be determined is None."""

    name: str
    node: str
    consumer: str
    status: Status
    chain: tuple[Step, ...]
    """From the stored codes to the consumer, before the run."""
    result: tuple[Step, ...] = ()
    """What stands in the chain's place. Empty where nothing changed."""
    k: int | None = None
    n: int | None = None
    bits: int | None = None
    block_size: int | None = None
    zero_point: Literal["none", "integer", "float"] | None = None
    bytes_before: int = 0
    bytes_after: int = 0
    proof: Proof | None = None
    accuracy: str | None = None
    moves: tuple[str, ...] = ()
    """Lossless changes that fitted the weight to the target, as short phrases."""
    reason: Reason | None = None
    warnings: tuple[str, ...] = ()
    shared: bool = False
    """Other nodes read the same stored codes. Each then counts its part of the bytes."""
    from_float: Literal["recovered", "quantized"] | None = None
    """For a matrix that was stored as floats: its codes were found again, or `quantize` made them."""
    error: float | None = None
    """Of a quantized matrix: the norm of its change over its own norm."""
    integer_kernel: bool = False
    """The runtime multiplies the codes as they are, in an operator such as MatMulInteger. It is `kept`."""
    loss_share: float | None = None
    """Of a calibrated matrix: its part of the model's loss, from 0 to 1."""
    values: int = 0
    """How many `bytes_after` holds: k times n, or its part of them if nodes share the result."""


@dataclass(frozen=True)
class LayerReport:
    """One layer, such as an attention or a norm."""

    kind: str
    node: str
    """The name that the input has for the node at its heart, such as an attention's Softmax."""
    status: Status
    """One that is `kept` or `left` has a reason, unless it is ours. So has a rotary outside its attention."""
    description: str = ""
    nodes_before: int = 1
    operator: str | None = None
    """What computes it in the output. None where that is several standard operators."""
    proof: Proof | None = None
    reason: Reason | None = None


@dataclass(frozen=True)
class Storage:
    """Bytes by kind. Each stored tensor counts once, so they add up to the model's."""

    low_bit: int = 0
    """Codes, with their scales and zero points, be they fused or left."""
    float: int = 0
    """Matrices and convolution kernels that are still float."""
    in_operators: int = 0
    """Inside operators that stay as they are, such as QMoE, MatMulInteger and LSTM."""
    other: int = 0
    """Biases, gains, shapes and masks."""


@dataclass(frozen=True)
class Matrix:
    """A stored tensor with at least two axes, which is no part of a low-bit weight."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    readers: tuple[str, ...]
    """The operators that read it, past those that only transpose or convert it."""
    node: str | None
    """The name of one such node."""
    in_operator: bool = False
    reason: str | None = None
    """Why quantizing left it float, where it could have been taken for a weight."""

    @property
    def is_float(self) -> bool:
        return self.dtype in ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class Suggestion:
    """Options that were not given, and that would make this model faster."""

    options: str
    """To add to the command, as they are typed."""
    speedup: None
    """No gain is estimated: `bench` measures it."""
    workload: str
    """What gets faster."""
    caveat: str
    """What it changes besides."""


@dataclass(frozen=True)
class Loss:
    """How far a quantized result is from the float model, on samples that calibration did not use."""

    samples: Literal["self", "text", "inputs", "made-up"]
    """Text that the model wrote, a text file, an .npz file, or inputs made up for want of any."""
    rows: int
    """The tokens, or other rows of the outputs, that it was measured on."""
    distances: tuple[Distance, ...]


@dataclass(frozen=True)
class Report:
    """Every low-bit weight of a model, in graph order, and the model's totals before and after."""

    source: str | None
    output: str | None
    target: str
    accuracy: str | None
    weights: tuple[WeightReport, ...]
    operators_before: Mapping[str, int]
    operators_after: Mapping[str, int]
    bytes_before: int
    """Of all stored tensors."""
    bytes_after: int
    runtime_version: str | None = None
    """The oldest runtime that runs the new nodes, such as "onnxruntime 1.24"."""
    notes: tuple[str, ...] = ()
    layers: tuple[LayerReport, ...] = ()
    quantize: str | None = None
    storage: Storage | None = None
    """`bytes_after`, by kind."""
    matrices: tuple[Matrix, ...] = ()
    """Those of the result that are not in `weights`: still float, or inside an operator."""
    suggestions: tuple[Suggestion, ...] = ()
    library: str | None = None
    """The native library that the result needs, if it has any of our operators."""
    skipped: tuple[str, ...] = ()
    """The passes that `skip` named. `layers` lists none of such a kind."""
    bits: float | None = None
    """The average that `bits` asked for."""
    calibration: Literal["self", "text", "inputs"] | None = None
    """Where the samples that guided quantizing came from. None without any."""
    loss: Loss | None = None
    shared_cache: bool = False
    """Each past of the result and its present may be one buffer."""
    fast: tuple[str, ...] = ()
    """The options that `fast` stood for, as they are typed."""

    def count(self, status: Status) -> int:
        return sum(weight.status == status for weight in self.weights)

    def __repr__(self) -> str:
        sizes = f"{len(self.weights)} weights, {len(self.layers)} layers, {self.bytes_after} bytes"
        return f"<Report of {self.source or 'a model in memory'} for {self.target}: {sizes}>"


@dataclass(frozen=True)
class FolderReport:
    """Every model of a folder and of its subfolders, and the files that went with them."""

    source: str
    output: str | None
    models: tuple[Report, ...]
    """Each one's `source` and `output` are paths inside this report's."""
    copied: tuple[str, ...] = ()
    """The other files of the output, by their paths inside it."""
    notes: tuple[str, ...] = ()
    left_out: Mapping[str, Omission] = field(default_factory=dict, hash=False)
    """Each file or folder of the input that the output lacks, and why."""

    def count(self, status: Status) -> int:
        return sum(model.count(status) for model in self.models)

    def __repr__(self) -> str:
        return f"<FolderReport of {self.source}: {len(self.models)} models>"


@dataclass(frozen=True)
class FolderResult:
    report: FolderReport
    verifications: Mapping[str, Verification]
    """What `check` found, by each model's path inside the folder."""
    wholes: Mapping[str, Verification] = field(default_factory=dict)
    """Likewise for each encoder-decoder, by the paths of its models, joined with " + "."""
