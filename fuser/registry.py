"""The kinds of layer, and every fused operator that we read or write."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from fuser.errors import FuserError, did_you_mean, shown
from fuser.layers import product, windows
from fuser.layers.activation.kind import ActivationKind
from fuser.layers.attention.kind import AttentionKind
from fuser.layers.convolution.kind import ConvolutionKind
from fuser.layers.experts.kind import ExpertsKind
from fuser.layers.kind import LayerKind
from fuser.layers.norm.kind import NormKind
from fuser.layers.recurrence.kind import RecurrenceKind
from fuser.layers.recurrence.stock import GATE
from fuser.layers.rotary.kind import RotaryKind
from fuser.operators import foreign
from fuser.operators.checks import NodeValidator
from fuser.operators.lowbit import gather_block_quantized, matmul_bnb4, matmul_nbits, tiled
from fuser.operators.lowbit.packed import Packed
from fuser.operators.operator import MICROSOFT, LayerOperator, Operator, WeightOperator
from fuser.targets import Profile
from matchers.graph.dag import Dag, Types
from matchers.graph.scopes import all_nodes
from matchers.interface.description import Interface, describe_interface
from matchers.layers.analysis import Analysis
from matchers.shapes import inference
from matchers.shapes.inference import Shapes
from matchers.shapes.sizes import Size

KINDS: tuple[LayerKind, ...] = (
    AttentionKind(),
    ConvolutionKind(),
    RecurrenceKind(),
    RotaryKind(),
    NormKind(),
    ActivationKind(),
    ExpertsKind(),
)
"""In the order in which a report lists them, and in which those of one stage are matched."""
TRAITS = tuple(dict.fromkeys(trait for kind in KINDS for trait in kind.probe.vocabulary))
"""What a profile's rules may say of a layer."""

OPERATORS: Mapping[tuple[str, str], Operator] = {
    (operator.domain, operator.name): operator
    for operator in (
        matmul_nbits.OPERATOR,
        matmul_bnb4.OPERATOR,
        gather_block_quantized.OPERATOR,
        tiled.MATMUL,
        tiled.GATHER,
        tiled.STACK,
        product.OPERATOR,
        windows.CONV,
        windows.WINDOWS,
        GATE,
        *(operator for kind in KINDS for operator in (kind.operator, *kind.stock)),
        *foreign.OPERATORS,
    )
}
_KIND_OF = {(each.domain, each.name): kind for kind in KINDS for each in (kind.operator, *kind.stock)}
_RULES = {**foreign.RULES, **{key: each.infer for key, each in OPERATORS.items() if each.infer is not None}}
_PORTS = {**foreign.PORTS, **{key: each.ports for key, each in OPERATORS.items()}}


def operator_of(node: ir.Node) -> Operator | None:
    return OPERATORS.get((node.domain, node.op_type))


def infer_shapes(model: ir.Model, given: Mapping[Any, Size] | None = None) -> Shapes:
    """Inference that sees through every operator of the registry."""
    return inference.infer_shapes(model, _RULES, given)


def ordinary_shapes(model: ir.Model) -> Shapes:
    return inference.ordinary_shapes(model, _RULES)


def analyse(model: ir.Model) -> Analysis:
    return Analysis(dag_of(model), infer_shapes(model), ordinary_shapes(model))


def interface_of(model: ir.Model) -> Interface:
    return describe_interface(model, infer_shapes(model), _PORTS)


def dag_of(model: ir.Model) -> Dag:
    return Dag(model, infer_shapes(model).types)


def is_layer(node: ir.Node) -> bool:
    return isinstance(operator_of(node), LayerOperator)


def expandable_nodes(model: ir.Model) -> dict[ir.Node, LayerOperator]:
    """The layers, and the small pieces that belong to no kind, such as a GatedAdd."""
    return {node: each for node in all_nodes(model) if isinstance(each := operator_of(node), LayerOperator)}


def layer_nodes(model: ir.Model) -> dict[ir.Node, LayerOperator]:
    return {
        node: each for node, each in expandable_nodes(model).items() if (each.domain, each.name) in _KIND_OF
    }


def kind_of(operator: LayerOperator) -> LayerKind:
    return _KIND_OF[operator.domain, operator.name]


def unread_layers(model: ir.Model) -> dict[ir.Node, LayerKind]:
    """The nodes that compute a layer in an operator that we cannot convert."""
    nodes = (node for node in all_nodes(model) if node.domain == MICROSOFT)
    return {node: kind for node in nodes for kind in KINDS if node.op_type in kind.unread}


def check_traits(profile: Profile) -> None:
    """A rule with a misspelled trait would never hold, and so let a wrong layer through."""
    for name, support in profile.operators.items():
        for trait in (x for fault in (*support.wrong, *support.unsupported) for x in fault.traits):
            if trait not in TRAITS:
                fault = f"a rule of {name} has the unknown trait {trait!r}{did_you_mean(trait, TRAITS)}"
                raise FuserError(f"profile {profile.name}: {fault}")


def release_needed(node: ir.Node) -> str | None:
    """The oldest release of the runtime that takes the node's attributes, if any release is too old."""
    operator = operator_of(node)
    return operator.release(node) if isinstance(operator, LayerOperator) else None


def is_product(node: ir.Node) -> bool:
    """Whether it multiplies its first input by a low-bit weight."""
    return operator_of(node) in (matmul_nbits.OPERATOR, tiled.MATMUL)


def is_packed(node: ir.Node) -> bool:
    return isinstance(operator_of(node), WeightOperator)


def read(node: ir.Node, types: Types) -> tuple[Packed, ...] | None:
    """One Packed per output of a low-bit operator; None for any other node. Reads no big tensor."""
    operator = operator_of(node)
    return operator.read(NodeValidator(node, types)) if isinstance(operator, WeightOperator) else None


def read_all(model: ir.Model, types: Types, path: Path | None) -> list[tuple[Packed, ...]]:
    """For each low-bit node, in running order. An error names the file too."""
    try:
        return [weights for node in all_nodes(model) if (weights := read(node, types))]
    except FuserError as error:
        if path is None:
            raise
        raise FuserError(f"{shown(path)}: {error}") from None
