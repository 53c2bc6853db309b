"""Replaces fused operators by standard ones: for `unfuse`, for `verify`, and where a target has none."""

import os
import warnings
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from fuser import io
from fuser.errors import FuserError
from fuser.formats import DOMAIN
from fuser.graph.editing import Editor, constant_initializers, drop_unused_imports, remove_dead, tidy
from fuser.graph.inlining import functions_holding, inline
from fuser.graph.opsets import raise_opset
from fuser.operators.layer import Layer, Results, Unreadable, replace_layers
from fuser.operators.lowbit.expander import Expander, check_supported, opset_needed
from fuser.operators.operator import MICROSOFT, CompositeOperator, LayerOperator, WeightOperator
from fuser.operators.row_products import open_row_products
from fuser.registry import OPERATORS, expandable_nodes, infer_shapes, operator_of, ordinary_shapes, read_all
from fuser.storage.spool import Spool
from matchers.graph.ops import describe
from matchers.graph.scopes import all_graphs, all_nodes

STYLES = ("qdq", "unpack")


@dataclass(frozen=True)
class UnfuseResult:
    count: int
    """How many weights were written out as chains."""
    _build: Callable[[], Any] = field(repr=False, compare=False)
    layers: int = 0
    """How many attentions, rotaries, norms and activations were written out."""

    @cached_property
    def model(self) -> Any:
        """The standard model, of the kind that was passed in: a ModelProto for a path."""
        return self._build()


def unfuse(
    model_or_path: io.Loadable,
    output: str | os.PathLike[str] | None = None,
    *,
    style: str = "qdq",
    save_as_external_data: bool = False,
) -> UnfuseResult:
    """Replace the low-bit and layer operators of onnxruntime, and all of ours, by standard ones.

    "qdq" writes opset 21's blocked DequantizeLinear, on signed codes where the weight is symmetric.
    "unpack" writes an explicit unpack and broadcast chain, and keeps any opset from 11 on.
    A model passed in is not changed.
    """
    if style not in STYLES:
        raise FuserError(f"unknown style {style!r}: give qdq or unpack")
    path = None if output is None else Path(output)
    if path is not None:
        io.check_output(path)
    source = io.load(model_or_path)
    with constant_initializers(source.model):
        count, layers = expand_all(source.model, style, Spool(near=path), source.path)
    if path is not None:
        io.save(source.model, path, source=source, external_data=save_as_external_data)
    return UnfuseResult(count, lambda: source.as_given(source.model, path), layers)


def expand_all(model: ir.Model, style: str, spool: Spool, path: Path | None) -> tuple[int, int]:
    """Gives the numbers of weights and of layer nodes. `path` names the model in errors."""
    for node in (node for graph in all_graphs(model, functions=True) for node in graph):
        if node.domain == DOMAIN and operator_of(node) is None:
            raise FuserError(f"cannot unfuse {describe(node)}: this release has no such {DOMAIN} operator")
    inline(model, functions_holding(model, partial(_is_fused, model.opset_imports.get("", 0))))
    separate_composites(model)
    open_row_products(model, spool)
    layers = expand_layers(model, foreign=model.opset_imports.get("", 0) >= 11)
    count = _expand_weights(model, style, spool, path)
    tidy(model, OPERATORS)
    drop_unused_imports(model, [MICROSOFT, DOMAIN])
    return count, layers


def _is_fused(opset: int, node: ir.Node) -> bool:
    operator = operator_of(node)
    return isinstance(operator, WeightOperator | CompositeOperator) or (
        isinstance(operator, LayerOperator) and not operator.is_standard(opset)
    )


def expand_layers(model: ir.Model, *, foreign: bool, only: Container[ir.Node] | None = None) -> int:
    """Writes our layer nodes in standard operators, and with `foreign` onnxruntime's too. Gives their number.

    One of onnxruntime's that uses what is not covered stays. One of ours that does is an error.
    """
    count, opset = (
        sum(node.domain == DOMAIN for node in expandable_nodes(model)),
        model.opset_imports.get("", 0),
    )
    for ours in (False, True)[not foreign :]:
        nodes = {
            node: operator
            for node, operator in expandable_nodes(model).items()
            if (node.domain == DOMAIN) == ours and not operator.is_standard(opset)
            if only is None or node in only
        }
        if not nodes:
            continue
        editor, shapes = Editor(model), ordinary_shapes(model)
        layers = [Layer(node, editor.at(node), shapes) for node in nodes]
        written = [(layer, expanded(layer, nodes[layer.node])) for layer in layers]
        count += sum(results is not None for _, results in written if not ours)
        replace_layers(editor, written, OPERATORS)
    return count


def expanded(layer: Layer, operator: LayerOperator) -> Results | None:
    try:
        return operator.expand(layer)
    except Unreadable as error:
        if operator.domain != DOMAIN:
            return None
        raise FuserError(f"cannot write {describe(layer.node)} in standard operators: {error}") from None


def separate_composites(model: ir.Model) -> dict[ir.Node, str]:
    """Gives each new node, with the operator that it was a part of."""
    found = {
        node: operator
        for node in all_nodes(model)
        if isinstance(operator := operator_of(node), CompositeOperator)
    }
    if not found:
        return {}
    editor, shapes, parts = Editor(model), infer_shapes(model), {}
    for node, operator in found.items():
        layer = Layer(node, editor.at(node), shapes)
        try:
            results = operator.separate(layer)
        except Unreadable as error:
            raise FuserError(f"{describe(node)}: {error}") from None
        for old, new in zip(node.outputs, filter(None, results), strict=True):
            layer.patch.replace(old, new)
        parts.update(dict.fromkeys(layer.patch.nodes, node.op_type))
    remove_dead(found)
    return parts


def _expand_weights(model: ir.Model, style: str, spool: Spool, path: Path | None) -> int:
    types = infer_shapes(model).types
    weights = [packed for of_node in read_all(model, types, path) for packed in of_node]
    if not weights:
        return 0
    for packed in weights:
        check_supported(packed, types)
        if packed.repair:
            warnings.warn(f"{describe(packed.node)}: {packed.repair.note}", stacklevel=2)

    needed = max(opset_needed(packed, types, style) for packed in weights)
    if needed > model.opset_imports.get("", 0):
        # A function has to share the model's opset, and its attributes are known only where it is called.
        inline(model, set(model.functions))
        raise_opset(model, needed, advice="; --style unpack keeps any opset from 11" * (style == "qdq"))

    editor = Editor(model)
    expander = Expander(editor, spool, types, style)
    for packed in weights:
        operator, patch = operator_of(packed.node), editor.at(packed.node)
        assert isinstance(operator, WeightOperator)
        patch.replace(packed.output, operator.expand(expander, patch, packed))
    remove_dead([packed.node for packed in weights])
    return len(weights)
