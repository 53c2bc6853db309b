"""load -> inline -> read -> raise the opset if need be -> write the chains -> save."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir

from fuser import io, operators
from fuser.errors import FuserError
from fuser.formats import DOMAIN
from fuser.graph.editing import Editor, constant_initializers, remove_dead
from fuser.graph.inlining import functions_holding, inline
from fuser.graph.opsets import raise_opset
from fuser.operators import infer_shapes
from fuser.operators.lowbit.expansion.expander import Expander, check_supported, opset_needed
from fuser.operators.operator import WeightOperator
from fuser.storage.spool import Spool
from fuser.storage.tensors import every_graph
from matchers.graph.naming import describe
from matchers.graph.scopes import all_nodes

STYLES = ("qdq", "unpack")


@dataclass(frozen=True)
class UnfuseResult:
    count: int
    """How many weights were written out as chains."""
    _build: Callable[[], Any] = field(repr=False, compare=False)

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
    """Replace MatMulNBits, GatherBlockQuantized and the ai.fuser operators by standard ones.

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
        count = _rewrite(source, style, Spool(near=path))
    if path is not None:
        io.save(source.model, path, source=source, external_data=save_as_external_data)
    return UnfuseResult(count, lambda: source.as_given(source.model, path))


def _rewrite(source: io.Source, style: str, spool: Spool) -> int:
    model = source.model
    for node in (node for graph in every_graph(model) for node in graph):
        if node.domain == DOMAIN and operators.operator_of(node) is None:
            raise FuserError(f"cannot unfuse {describe(node)}: this release has no such {DOMAIN} operator")
    inline(model, functions_holding(model, operators.is_packed))
    types = infer_shapes(model).types
    weights = [packed for of_node in operators.read_all(model, types, source.path) for packed in of_node]
    if not weights:
        return 0
    for packed in weights:
        check_supported(packed, types)

    needed = max(opset_needed(packed, types, style) for packed in weights)
    if needed > model.opset_imports.get("", 0):
        # A function has to share the model's opset, and its attributes are known only where it is called.
        inline(model, set(model.functions))
        raise_opset(model, needed, advice="; --style unpack keeps any opset from 11" * (style == "qdq"))

    editor = Editor(model)
    expander = Expander(editor, spool, types, style)
    for packed in weights:
        operator, patch = operators.operator_of(packed.node), editor.at(packed.node)
        assert isinstance(operator, WeightOperator)
        patch.replace(packed.output, operator.expand(expander, patch, packed))
    remove_dead([packed.node for packed in weights])
    _drop_unused_imports(model)
    return len(weights)


def _drop_unused_imports(model: ir.Model) -> None:
    bodies = [node for function in model.functions.values() for node in function.all_nodes()]
    used = {node.domain for node in (*all_nodes(model), *bodies)}
    for domain in {"com.microsoft", DOMAIN} - used:
        model.opset_imports.pop(domain, None)
        for function in model.functions.values():
            function.opset_imports.pop(domain, None)
