"""Walks over a ModelProto, and the placeholders that stand in it for what is kept elsewhere."""

import os
from collections.abc import Iterator
from typing import Generic, TypeVar

import onnx

Scope = onnx.GraphProto | onnx.FunctionProto
T = TypeVar("T")


class Placeholders(Generic[T]):
    """Swaps an item for a few bytes that can travel as a tensor's raw_data."""

    def __init__(self) -> None:
        # Random, so that no tensor of a model can pass for a placeholder.
        self._mark = os.urandom(16)
        self._items: list[T] = []

    def __len__(self) -> int:
        return len(self._items)

    def add(self, item: T) -> bytes:
        self._items.append(item)
        return self._mark + (len(self._items) - 1).to_bytes(8)

    def appears_in(self, data: bytes) -> bool:
        return self._mark in data

    def get(self, data: bytes) -> T | None:
        return self._items[int.from_bytes(data[16:])] if data.startswith(self._mark) else None


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attr in node.attribute:
        if attr.HasField("g"):
            yield attr.g
        yield from attr.graphs


def scopes_within(root: Scope) -> list[Scope]:
    scopes = [root]
    for scope in scopes:
        scopes.extend(graph for node in scope.node for graph in subgraphs(node))
    return scopes


def every_scope(model: onnx.ModelProto) -> list[Scope]:
    roots: list[Scope] = [model.graph, *model.functions]
    return [scope for root in roots for scope in scopes_within(root)]


def named_tensors(scope: Scope) -> Iterator[tuple[str, onnx.TensorProto]]:
    """The dense tensors of one scope, each with the name that a user knows it by."""
    if isinstance(scope, onnx.GraphProto):
        for tensor in scope.initializer:
            yield tensor.name, tensor
    else:
        for attr in scope.attribute_proto:
            for tensor in _tensors_of(attr):
                yield attr.name, tensor
    for node in scope.node:
        for attr in node.attribute:
            for tensor in _tensors_of(attr):
                yield next(iter(node.output), node.name), tensor


def _tensors_of(attr: onnx.AttributeProto) -> Iterator[onnx.TensorProto]:
    if attr.HasField("t"):
        yield attr.t
    yield from attr.tensors


def describe(node: onnx.NodeProto) -> str:
    op = node.op_type if node.op_type.isidentifier() else repr(node.op_type)
    if node.name:
        return f"{op} node {node.name!r}"
    return f"the {op} node that writes {next(iter(node.output), '')!r}"
