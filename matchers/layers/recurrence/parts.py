"""What is known of a recurrence, and how it takes in the gates and the norms around it.

The names of its tensors, rows and settings are those of our operator's inputs and attributes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf, isclose, sqrt

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import op_of, operand
from matchers.layers.activation.curves import OPERATORS, Curve
from matchers.layers.named_axes import Atom, Axis, NamedTensor, View, flat, length
from matchers.layers.norm.match import Norm
from matchers.layers.recurrence.paths import Paths, Scaled
from matchers.lazy.expr import Array

_SILU = Curve("silu")
# A gain of 1 / sqrt(size) is rounded to float32.
_ROUNDING = 1e-6


@dataclass
class Parts:
    paths: Paths
    batch: Axis
    keys: Axis
    result: NamedTensor
    heads: Axis = ()
    values: Axis = ()
    tensors: dict[str, NamedTensor] = field(default_factory=dict)
    rows: dict[str, Array] = field(default_factory=dict)
    settings: dict[str, float] = field(default_factory=dict)
    """Those that differ from the plainest recurrence."""
    held: frozenset[str] = frozenset()
    """The inputs that a fused node has already, and keeps as they are."""
    presents: Sequence[NamedTensor] = ()
    """The new state, in each form that it may be read in."""
    negated: set[str] = field(default_factory=set)
    """The tensors that our operator takes with the other sign."""

    def has(self, *names: str) -> bool:
        return not {*self.held, *self.tensors, *self.rows, *self.settings}.isdisjoint(names)

    def multiply(self, name: str, factor: float) -> None:
        if not isclose(factor, 1, rel_tol=_ROUNDING):
            self.settings[name] = self.settings.get(name, 1.0) * factor

    def atoms(self, name: str) -> list[Atom]:
        """Those along which an input may vary."""
        return self.paths.source(self.tensors[name]).atoms if name in self.tensors else []

    def is_row(self, product: Scaled) -> bool:
        """Whether its constants are the same for all tokens."""
        outer = set(flat(self.batch, self.paths.tokens))
        return all(outer.isdisjoint(self.paths.varying(each)) for each in product.constants)

    def view(self, *features: Axis) -> View:
        return self.batch, self.paths.tokens, flat(*features)


@dataclass(frozen=True)
class Decay:
    """The logarithm of the decay is `scale * step`, and the step is `clip(softplus(x + bias))`."""

    scale: Scaled
    step: NamedTensor | None = None
    x: NamedTensor | None = None
    bias: Scaled = Scaled(None)  # noqa: RUF009  # It is immutable.
    settings: dict[str, float] = field(default_factory=dict)
    is_plain: bool = False
    """The scale is the decay itself, and not its logarithm."""

    def atoms(self, paths: Paths) -> set[Atom]:
        constants = (*self.scale.constants, *self.bias.constants)
        return set(paths.source(self.x).atoms if self.x else ()).union(*map(paths.varying, constants))


def read_decay(parts: Parts, logarithm: NamedTensor) -> Decay:
    paths = parts.paths
    if not parts.is_row(scale := paths.scaled(logarithm, rows=True)):
        scale = Scaled(logarithm)
    if (x := scale.tensor) is None:
        return Decay(scale)
    settings: dict[str, float] = {}
    while (node := paths.producer((source := paths.source(x)).value)) and (found := _bounds(paths, node)):
        inner, low, high = found
        outer = settings.get("step_min", -inf), settings.get("step_max", inf)
        if max(low, outer[0]) > min(high, outer[1]) or paths.argument(x, OPERATORS["Softplus"]):
            break
        x = source._replace(value=inner)
        settings |= {"step_min": max(low, outer[0]), "step_max": min(high, outer[1])}
    if (argument := paths.argument(x, OPERATORS["Softplus"])) is not None:
        x, settings["softplus"] = argument, 1
    if (added := paths.with_constant(x, "Add")) and parts.is_row(bias := Scaled(None, 1, added[1:])):
        return Decay(scale, scale.tensor, added[0], bias, settings)
    return Decay(scale, scale.tensor, x, settings=settings)


def _bounds(paths: Paths, node: ir.Node) -> tuple[ir.Value, float, float] | None:
    """The operand of a node that keeps it between two numbers, and those."""
    op, given = op_of(node), [operand(node, index) for index in range(3)]
    if op in ("Max", "Min") and len(node.inputs) == 2:
        x, bound = given[:2] if paths.analysis.scalar(given[0]) is None else given[1::-1]
        given = [x, bound, None] if op == "Max" else [x, None, bound]
    elif op != "Clip":
        return None
    low, high = (
        end if x is None else paths.analysis.scalar(x) for x, end in zip(given[1:], (-inf, inf), strict=True)
    )
    if given[0] is None or low is None or high is None:
        return None
    return (
        (given[0], low, high)
        if paths.analysis.dims(given[0]) == paths.analysis.dims(node.outputs[0])
        else None
    )


def take_decay(parts: Parts, decay: Decay) -> None:
    """Where the step also multiplies the values, as Mamba's does, it is taken off them."""
    paths, keys = parts.paths, set(flat(parts.keys))
    parts.tensors.pop("decay", None)
    parts.settings.pop("channel_decay", None)
    parts.settings |= decay.settings
    by_channel = not keys.isdisjoint(Decay(Scaled(None), x=decay.x, bias=decay.bias).atoms(paths))
    if decay.x is not None:
        parts.tensors["decay"] = decay.x
    if by_channel:
        parts.settings["channel_decay"] = 1
    if decay.bias.constants:
        parts.rows["decay_bias"] = paths.row(decay.bias, parts.heads, parts.keys if by_channel else ())
    if decay.scale.constants or decay.scale.factor != 1:
        inner = () if keys.isdisjoint(Decay(decay.scale).atoms(paths)) else parts.keys
        row = paths.row(decay.scale, parts.heads, inner)
        parts.rows["decay_scale"] = np.log(row) if decay.is_plain else row
    if (
        decay.step is None
        or by_channel
        or parts.has("delta", "stepped", "skip")
        or "value" not in parts.tensors
    ):
        return
    pair = paths.inputs(parts.tensors["value"], "Mul")
    for step, value in (pair, pair[::-1]) if pair else ():
        if paths.same(step, decay.step):
            parts.tensors["value"], parts.settings["stepped"] = value, 1


def take_beta(parts: Parts) -> None:
    if "beta" in parts.tensors and not parts.has("beta_sigmoid"):
        beta, factor, _ = parts.paths.scaled(parts.tensors["beta"])
        if beta and (x := parts.paths.argument(beta, OPERATORS["Sigmoid"])):
            parts.tensors["beta"], parts.settings["beta_sigmoid"] = x, 1
            parts.multiply("beta_scale", factor)


def take_unit(parts: Parts, name: str) -> None:
    """The factor and the L2 norm of the queries or of the keys."""
    if name not in parts.tensors or parts.has(f"unit_{name}"):
        return
    paths, size = parts.paths, int(length(parts.keys))
    tensor, factor, _ = paths.scaled(parts.tensors[name])
    settings: dict[str, float] = {}
    if tensor and (found := paths.norm_before(tensor)):
        norm, x = found
        gains = {1.0} if norm.gain is None else set(norm.gain.tolist())
        limits = {"unit_epsilon": norm.divisor.epsilon * size, "unit_floor": norm.divisor.floor * sqrt(size)}
        # Queries and keys have one epsilon.
        agrees = all(isclose(parts.settings.get(x, 0), y, rel_tol=_ROUNDING) for x, y in limits.items())
        is_unit = _is_rms(norm) and len(gains) == 1 and flat(x.view[-1]) == flat(parts.keys)
        if is_unit and (agrees or not parts.has("unit_query", "unit_key")):
            tensor, factor, settings = x, factor * gains.pop() * sqrt(size), {f"unit_{name}": 1, **limits}
    # The delta rule reads the state with its keys too, so their factor is more than a rate.
    if tensor and (name == "query" or not parts.has("delta") or isclose(factor, 1, rel_tol=_ROUNDING)):
        parts.tensors[name] = tensor
        parts.settings |= settings
        parts.multiply("scale" if name == "query" else "beta_scale", factor)


def _is_rms(norm: Norm) -> bool:
    return not (norm.divisor.centred or norm.divisor.offset) and norm.bias is None


def take_ending(parts: Parts) -> None:
    """The skip, the gate and the norm, for as long as nothing else reads what lies between them."""
    paths, tensor = parts.paths, parts.result
    while True:
        value, readers = tensor.value, paths.readers(tensor.value)
        later, is_inner = None, not value.is_graph_output()
        if is_inner and (norm := paths.norm_after(value)):
            later = _after_norm(parts, tensor, norm)
        elif is_inner and len(readers) == 1 and readers[0].graph is value.graph:
            later = _after_node(parts, tensor, readers[0])
        if later is not None:
            parts.result = tensor = later
            continue
        moved = list(paths.onward(tensor))
        if len(moved) != 1 or len(readers) != is_inner:
            return
        tensor = moved[0]
        if parts.result.value.graph is not paths.graph or _fit(parts, tensor) >= _fit(parts, parts.result):
            parts.result = tensor


def _fit(parts: Parts, tensor: NamedTensor) -> int:
    """How little it takes to bring a fused node's result into that form."""
    own = parts.view(parts.heads, parts.values)
    return (tensor.atoms == flat(*own)) + (list(map(flat, tensor.view)) == list(map(flat, own)))


def _after_norm(parts: Parts, tensor: NamedTensor, norm: Norm) -> NamedTensor | None:
    run, features = flat(tensor.view[-1]), flat(parts.heads, parts.values)
    size = int(length(run))
    is_whole = run == features[-len(run) :] and len(run) >= len(flat(parts.values))
    if parts.has("norm_size", "gain") or not (_is_rms(norm) and is_whole) or norm.divisor.floor:
        return None
    spanned = size if norm.gain is None else norm.gain.size
    if spanned != size and (tensor.atoms[-len(features) :] != features or length(features) % spanned):
        return None
    parts.settings |= {"norm_size": size, "epsilon": norm.divisor.epsilon}
    parts.settings["gate_first"] = int(parts.has("gate"))
    if norm.gain is not None:
        parts.rows["gain"] = np.resize(norm.gain, int(length(features))).astype(np.float32)
    return tensor._replace(value=norm.region.outputs[0])


def _after_node(parts: Parts, tensor: NamedTensor, node: ir.Node) -> NamedTensor | None:
    paths, later, op = parts.paths, tensor._replace(value=node.outputs[0]), op_of(node)
    is_gated = len(node.inputs) == 2 and node.inputs[1] is tensor.value and paths.fused.curve(node) == _SILU
    if not (is_gated or op in ("Add", "Mul")) or paths.analysis.dims(later.value) != paths.analysis.dims(
        tensor.value
    ):
        return None
    others = [each for each in paths.named(node, later) if each.value is not tensor.value]
    if len(others) != 1:
        return None
    paths.passed.add(node)
    if is_gated:
        return later if _take_gate(parts, others[0]) else None
    product = paths.scaled(others[0], rows=True)
    if op == "Mul" and product.tensor is not None:
        is_taken = _take_gate(parts, paths.argument(others[0], _SILU.__call__)) or _take_gate(
            parts, paths.argument(others[0], OPERATORS["Sigmoid"]), gate_sigmoid=1
        )
        return later if is_taken else None
    if not parts.is_row(product):
        return None
    row, is_bare = (
        paths.row(product, parts.heads, parts.values),
        not parts.has("skip", "gate", "norm_size", "gain"),
    )
    value = parts.tensors.get("value")
    if (
        op == "Add"
        and is_bare
        and not parts.has("mask")
        and value
        and product.tensor
        and paths.same(product.tensor, value)
    ):
        parts.rows["skip"] = row
    elif op == "Mul" and is_bare and len(set(row)) == 1:
        parts.multiply("scale", float(row[0]))
    elif op == "Mul" and parts.has("norm_size") and "gain" not in parts.held:
        parts.rows["gain"] = row * parts.rows.get("gain", 1)
    else:
        return None
    return later


def _take_gate(parts: Parts, gate: NamedTensor | None, **settings: float) -> bool:
    if gate is None or parts.has("gate") or not set(flat(parts.heads, parts.values)) <= set(gate.atoms):
        return False
    parts.tensors["gate"] = gate
    parts.settings |= settings
    return True
