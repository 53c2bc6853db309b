"""One of our layer nodes with given traits, written as `fuse` would write it, and in standard operators."""

from collections.abc import Iterator
from math import inf
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper

from fuser.formats import DOMAIN
from fuser.graph.editing import Editor, drop_unused_imports
from fuser.layers.activation import operator as activation
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Settings
from fuser.layers.expanding import rewrite
from fuser.layers.norm import operator as norm
from fuser.layers.rotary import operator as rotary
from fuser.layers.traits import FEW_QUERIES
from fuser.operators.layer import Layer, Unreadable
from fuser.operators.operator import LayerOperator
from fuser.probing.layer_cases import WRITTEN, kind_of
from fuser.probing.model_builder import ModelBuilder, value_info
from fuser.probing.samples import Arrays
from fuser.registry import operator_of, ordinary_shapes
from fuser.targets import LayerForm
from matchers.layers.activation.curves import NAMES

_OPSET = 21
# Batch, tokens and past. Kernels differ for one token, for a chunk after a past, and for a long prompt.
_SHORT = ((3, 1, 70), (2, 5, 0), (1, FEW_QUERIES // 2, 9))
_LONG = (*_SHORT, (2, 70, 0))


class LayerSample(ModelBuilder):
    """A model of one node of ours, with a feed for each of the sizes."""

    def __init__(self, form: LayerForm) -> None:
        operator = WRITTEN.get(form.operator)
        super().__init__(max(_OPSET, (operator and operator.since) or 0))
        self.form, self.rng = form, np.random.default_rng(0)
        self.unsettled: list[NDArray[np.bool_]] = []
        """For each feed, the [batch, tokens] of the first output at which any finite value will do."""
        triples = _LONG if self.has("many_queries") else _SHORT
        self.sizes = [
            {"batch": batch, "tokens": new, "past": past, "keys": past + new} for batch, new, past in triples
        ]
        self.feeds: list[Arrays] = [{} for _ in triples]

    def has(self, trait: str) -> bool:
        return trait in self.form.traits

    def noise(self, name: str, *dims: int | str, scale: float = 1, dtype: str | None = None) -> str:
        shapes = ([dim if isinstance(dim, int) else sizes[dim] for dim in dims] for sizes in self.sizes)
        arrays = [(self.rng.normal(size=shape) * scale).astype(dtype or self.form.dtype) for shape in shapes]
        return self.give(name, dims, arrays)

    def give(self, name: str, dims: tuple[int | str, ...], arrays: list[NDArray[Any]]) -> str:
        self.declare(arrays[0].dtype, dims, name)
        for feed, array in zip(self.feeds, arrays, strict=True):
            feed[name] = array
        return name

    def row(self, name: str, size: int) -> str:
        return self.constant(self.rng.normal(size=size).astype(np.float32), name)

    def ours(self) -> ir.Model:
        self.outputs = [value_info(name, self.form.dtype, None) for name in self.nodes[0].output]
        return ir.serde.deserialize_model(self.model())

    def written(self, operator: LayerOperator | None) -> ir.Model:
        """As that operator, or in standard ones. Raises Unreadable if `fuse` would not write it so."""
        model = self.ours()
        node, editor = model.graph[0], Editor(model)
        own, layer = operator_of(node), Layer(node, editor.at(node), ordinary_shapes(model))
        assert isinstance(own, LayerOperator)
        if operator is not None and not operator.takes(node, layer.dtype):
            raise Unreadable("the operator has no such form")
        rewrite(editor, [(layer, ((operator and operator.emit) or own.expand)(layer))])
        drop_unused_imports(model, [DOMAIN])
        return model


def bookkeeping(model: ir.Model) -> list[str]:
    """The nodes that compute sizes, positions and masks from them, which onnxruntime may keep on the CPU."""
    data = {x for x in model.graph.inputs if x.dtype != ir.DataType.INT64}
    names = []
    for node in model.graph:
        if node.op_type != "Shape" and not data.isdisjoint(node.inputs):
            data.update(node.outputs)
        else:
            names.append(node.name or "")
    return names


def layer_sample(form: LayerForm) -> LayerSample:
    sample = LayerSample(form)
    builders = {"attention": _attention, "rotary": _rotary, "norm": _norm, "activation": _activation}
    operator, dtype = WRITTEN.get(form.operator), ir.DataType.from_numpy(np.dtype(form.dtype))
    for node in builders[kind_of(form.operator)](sample):
        sample.nodes = [node]
        if operator is None or operator.takes(sample.ours().graph[0], dtype):
            break
    return sample


def _node(operator: LayerOperator, inputs: list[str], outputs: int = 1, **attrs: Any) -> onnx.NodeProto:
    while not inputs[-1]:
        inputs = inputs[:-1]
    names = ["y", "present_key", "present_value"][:outputs]
    return helper.make_node(operator.name, inputs, names, "layer", domain=DOMAIN, **attrs)


# Each builder gives the nodes of its kind, of which an operator takes one.


def _activation(sample: LayerSample) -> Iterator[onnx.NodeProto]:
    x = sample.noise("x", "batch", "tokens", 37, scale=4)
    # Far out, a curve that is computed from exponentials may overflow.
    sample.feeds[0][x][0, 0, :2] = -60, -1000
    sample.feeds[-1][x][0, 0, :3] = 60, 120, 1000
    return (_node(activation.OPERATOR, [x], function=name) for name in NAMES)


def _norm(sample: LayerSample) -> Iterator[onnx.NodeProto]:
    size = 35 if sample.has("odd_size") else 64
    inputs = [sample.noise("x", "batch", "tokens", size), sample.row("gain", size)]
    inputs.append(sample.row("bias", size) if sample.has("bias") else "")
    # Trained models have outliers whose squares pass float16, and rows so small that the epsilon counts.
    sample.feeds[0]["x"][0, 0, 0] = 2000
    sample.feeds[1]["x"] *= 0.01
    return (_node(norm.OPERATOR, inputs, centred=centred, epsilon=1e-4) for centred in (0, 1))


def _head(sample: LayerSample) -> tuple[int, rotary.Turn]:
    size = 10 if sample.has("odd_size") else 16
    return size, rotary.Turn(4 if sample.has("partial") else size, sample.has("interleaved"))


def _rotary(sample: LayerSample) -> Iterator[onnx.NodeProto]:
    size, turn = _head(sample)
    tables = [sample.noise(name, "batch", 1, "tokens", turn.width // 2) for name in ("cos", "sin")]
    x = sample.noise("x", "batch", 3, "tokens", size)
    yield _node(rotary.OPERATOR, [x, *tables], width=turn.width, interleaved=int(turn.interleaved))


def _attention(sample: LayerSample) -> Iterator[onnx.NodeProto]:
    has, (size, turn) = sample.has, _head(sample)
    heads, kv_heads, value_size = 4, 2 if has("grouped") else 4, size + 8 * has("two_sizes")
    # Without a cache there are more keys than queries, unless the two share their positions.
    cross = not (has("cache") or has("rotary") or has("causal"))
    new, keys = "keys" if cross else "tokens", "keys" if cross or has("cache") else "tokens"
    inputs = {In.QUERY: sample.noise("query", "batch", "tokens", heads * size)}
    for index, past, width in ((In.KEY, In.PAST_KEY, size), (In.VALUE, In.PAST_VALUE, value_size)):
        dims = (kv_heads, new, width) if has("by_heads") else (new, kv_heads * width)
        inputs[index] = sample.noise(index.name, "batch", *dims)
        if has("cache"):
            inputs[past] = sample.noise(past.name, "batch", kv_heads, "past", width)
    if has("shared_cache"):
        for index, name in ((In.PAST_LENGTHS, "past"), (In.TOTAL_LENGTH, "keys")):
            lengths = [np.array([sizes[name]], np.int64) for sizes in sample.sizes]
            inputs[index] = sample.give(index.name, (1,), lengths)
    for index in (In.COS, In.SIN) if has("rotary") else ():
        inputs[index] = sample.noise(index.name, "batch", "tokens", turn.width // 2, scale=0.7)
    if has("sinks"):
        inputs[In.SINKS] = sample.row("sinks", heads)
    fill = -inf if has("guard") or sample.form.dtype == "float16" else float(np.finfo(np.float32).min)
    inputs |= _masks(sample, heads, keys, empty_rows=has("guard") or not has("keep") or fill > -inf)
    settings = Settings(
        heads,
        kv_heads,
        scale=0.3,
        softcap=1.5 * has("softcap"),
        fill=fill if has("keep") else -inf,
        causal=int(has("causal")),
        window=3 * has("window"),
        guard=int(has("guard")),
        rotary_width=turn.width * has("rotary"),
        interleaved=int(turn.interleaved),
    )
    listed = [inputs.get(index, "") for index in In]
    yield _node(attention.OPERATOR, listed, 3 if has("cache") else 1, **settings.attributes())


def _masks(sample: LayerSample, heads: int, keys: str, *, empty_rows: bool) -> dict[In, str]:
    """A decoder's mask. The batch's last row is padded on the left, so its first queries see no key."""
    seen = []
    for sizes in sample.sizes:
        places = np.arange(sizes[keys])
        mask = np.tile(places <= places[-sizes["tokens"] :, None], (sizes["batch"], 1, 1, 1))
        mask[-1, ..., int(not empty_rows) : 2] = False
        if not empty_rows:
            mask[..., -sizes["tokens"] :] |= np.eye(sizes["tokens"], dtype=bool)
        seen.append(mask)
    inputs = {}
    if sample.has("keep"):
        inputs[In.KEEP] = sample.give("keep", ("batch", 1, "tokens", keys), seen)
    if sample.has("bias"):
        inputs[In.BIAS] = sample.noise(
            "bias", "batch", heads if sample.has("head_bias") else 1, "tokens", keys
        )
        for feed, mask in zip(sample.feeds, seen, strict=True) if not sample.has("keep") else ():
            feed["bias"] = np.where(mask, feed["bias"], np.finfo(feed["bias"].dtype).min)
    # docs/layers.md has both exceptions: a shared cache, and a float16 mask that is added.
    if inputs and (sample.has("shared_cache") or (sample.form.dtype == "float16" and not sample.has("keep"))):
        sample.unsettled = [np.asarray(~mask[:, 0].any(-1)) for mask in seen]
    return inputs
