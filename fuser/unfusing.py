"""Replaces every fused operator of a model by standard ones, for `unfuse` and for `verify`."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from fuser import io, registry
from fuser.errors import FuserError
from fuser.formats import DOMAIN
from fuser.graph.editing import Editor, constant_initializers, drop_unused_imports, remove_dead, tidy
from fuser.graph.inlining import functions_holding, inline
from fuser.graph.opsets import raise_opset
from fuser.operators.lowbit.expansion.expander import Expander, check_supported, opset_needed
from fuser.operators.operator import MICROSOFT, CompositeOperator, LayerOperator, WeightOperator
from fuser.passes.layers.lowering import expand_layers, separate_composites
from fuser.registry import infer_shapes
from fuser.storage.spool import Spool
from matchers.graph.ops import describe
from matchers.graph.scopes import all_graphs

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
        if node.domain == DOMAIN and registry.operator_of(node) is None:
            raise FuserError(f"cannot unfuse {describe(node)}: this release has no such {DOMAIN} operator")
    inline(model, functions_holding(model, partial(_is_fused, model.opset_imports.get("", 0))))
    separate_composites(model)
    layers = expand_layers(model, foreign=model.opset_imports.get("", 0) >= 11)
    count = _expand_weights(model, style, spool, path)
    tidy(model, registry.OPERATORS)
    drop_unused_imports(model, [MICROSOFT, DOMAIN])
    return count, layers


def _is_fused(opset: int, node: ir.Node) -> bool:
    operator = registry.operator_of(node)
    return isinstance(operator, WeightOperator | CompositeOperator) or (
        isinstance(operator, LayerOperator) and not operator.is_standard(opset)
    )


def _expand_weights(model: ir.Model, style: str, spool: Spool, path: Path | None) -> int:
    types = infer_shapes(model).types
    weights = [packed for of_node in registry.read_all(model, types, path) for packed in of_node]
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
        operator, patch = registry.operator_of(packed.node), editor.at(packed.node)
        assert isinstance(operator, WeightOperator)
        patch.replace(packed.output, operator.expand(expander, patch, packed))
    remove_dead([packed.node for packed in weights])
    return len(weights)
