"""A model to be measured: its graph to look at, and a file for onnxruntime to load."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from fuser import io
from fuser.formats import DOMAIN
from fuser.operators import infer_shapes
from matchers.graph.dag import Types


class Subject:
    """`scratch` is a path where a copy may be written; `label` names a model that is not a file."""

    def __init__(self, model_or_path: Any, label: str, scratch: Path) -> None:
        self._source = io.load(model_or_path)
        self._scratch = scratch
        self.model = self._source.model
        self.is_file = self._source.path is not None
        self.label = os.fspath(model_or_path) if self.is_file else label
        self.tiled = any(node.domain == DOMAIN for node in self.model.graph.all_nodes())

    @property
    def path(self) -> Path:
        """The user's own file where there is one: nothing of ours stands between it and onnxruntime."""
        return self._source.path or self.copy

    @cached_property
    def copy(self) -> Path:
        """The model as we read it, so without any value_info that contradicts its operators."""
        io.save(self.model, self._scratch, source=self._source, external_data=self._source.external)
        return self._scratch

    @cached_property
    def types(self) -> Types:
        return infer_shapes(self.model).types
