"""A model to be measured: its graph to look at, and a file for onnxruntime to load."""

import filecmp
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir

from fuser import io
from fuser.errors import FuserError
from fuser.formats import DOMAIN, FLOAT_ACTIVATIONS, LAST_SHOWN
from fuser.graph.editing import constant_initializers, unlist_initializers
from fuser.graph.inlining import inline
from fuser.operators.integers import dequantize_activations
from fuser.registry import dag_of, infer_shapes, interface_of
from fuser.storage.spool import Spool
from fuser.unfusing import expand_all
from matchers.graph.constants import stored_tensor
from matchers.graph.scopes import all_graphs, all_nodes
from matchers.interface.description import Interface
from matchers.shapes.inference import Shapes


class MeasuredModel:
    """`scratch` is a path where a copy may be written; `label` names a model that is not a file."""

    def __init__(self, model_or_path: Any, label: str, scratch: Path) -> None:
        self._given, self._scratch = model_or_path, scratch
        self._source = io.load(model_or_path)
        # onnxruntime inlines functions too, and only then does each node have its types and attributes.
        self.had_functions = bool(self._source.model.functions)
        try:
            inline(self._source.model, set(self._source.model.functions))
        except FuserError:  # it can be run all the same
            self._source = io.load(model_or_path)
        self.model = self._source.model
        self.label = label if self._source.path is None else os.fspath(model_or_path)
        graphs = all_graphs(self.model, functions=True)
        self.tiled = any(node.domain == DOMAIN for graph in graphs for node in graph)

    @property
    def path(self) -> Path:
        """The user's own file where there is one: nothing of ours stands between it and onnxruntime."""
        return self._source.path or self.copy

    @cached_property
    def copy(self) -> Path:
        """The model as we read it, so without any value_info that contradicts its operators."""
        return self._saved(self._source, self._scratch)

    @cached_property
    def unfused(self) -> Path:
        """The model with standard operators in place of the fused ones."""
        source, path = io.load(self._given), self._scratch.with_suffix(".unfused.onnx")
        with constant_initializers(source.model):
            inline(source.model, set(source.model.functions))
            expand_all(source.model, "unpack", Spool(near=path), source.path)
        return self._saved(source, path)

    def as_reference_for(self, results: Sequence["MeasuredModel"]) -> "MeasuredModel":
        """Itself, or a copy with float activations where the results lost its own rounding of them."""
        if self.is_marked(FLOAT_ACTIVATIONS) or not any(x.is_marked(FLOAT_ACTIVATIONS) for x in results):
            return self
        source, path = io.load(self._given), self._scratch.with_suffix(".floats.onnx")
        with constant_initializers(source.model):
            inline(source.model, set(source.model.functions))
            if not any(x.is_initializer() for each in results for x in each.model.graph.inputs):
                unlist_initializers(source.model)  # they were frozen, if there are any
            if dequantize_activations(source.model, dag_of) is None:
                return self
        measured = MeasuredModel(self._saved(source, path), "", path.with_suffix(".copy.onnx"))
        measured.label = self.label
        return measured

    @cached_property
    def shapes(self) -> Shapes:
        return infer_shapes(self.model)

    @cached_property
    def interface(self) -> Interface:
        return interface_of(self.model)

    @property
    def size(self) -> int:
        """The bytes of its stored tensors."""
        read = {value for node in all_nodes(self.model) for value in node.inputs if value is not None}
        return sum(tensor.nbytes for tensor in map(stored_tensor, read) if tensor is not None)

    def is_marked(self, key: str) -> bool:
        return self.model.metadata_props.get(key) in ("1", LAST_SHOWN)

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self.shapes.fact(value).dtype or value.dtype

    def is_same_as(self, other: "MeasuredModel") -> bool:
        """Whether the two are equal byte for byte."""
        ours, theirs = ([each.path, *sorted(each._source.data_files)] for each in (self, other))
        return len(ours) == len(theirs) and all(
            filecmp.cmp(*pair, shallow=False) for pair in zip(ours, theirs, strict=True)
        )

    @staticmethod
    def _saved(source: io.Source, path: Path) -> Path:
        io.save(source.model, path, source=source, external_data=source.external)
        return path
