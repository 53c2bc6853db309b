"""Attention in the body of a Loop or a Scan, with a cache that grows from turn to turn."""

import numpy as np
import pytest
from onnx import helper

import fuser
from tests.graphs import Graph
from tests.layers.comparing import assert_all_fused, fused_alike
from tests.models.exports import export
from tests.weights.checking import nodes

pytestmark = pytest.mark.slow
END = 2**63 - 1


def untyped(*names):
    return [helper.make_empty_tensor_value_info(name) for name in names]


def assert_holds_its_cache_and_rotary(model, feeds, count):
    layers = fused_alike(model, feeds=feeds, thorough=True)
    assert_all_fused(layers, attention=count)
    assert all("cache" in layer.description for layer in layers if layer.kind == "attention")
    assert not [node for node in nodes(fuser.fuse(model, target="fuser").model) if "Rotary" in node.op_type]


def test_a_whole_decoder_generates_in_a_loop():
    """The tokens, the mask, the positions and the caches all change their shapes after the prompt."""
    decoder = export("optimum_llama")
    g = Graph(decoder.opset_import[0].version)
    step, (_, mask, positions, *_), (logits, *presents) = g.body(), decoder.graph.input, decoder.graph.output

    def last(value):
        return step.Slice(value.name, *map(np.array, ([-1], [END], [1])))

    step.nodes += decoder.graph.node
    go = step.declare(np.int64, []) and step.declare(bool, [])
    tokens, longer = step.ArgMax(last(logits), axis=2, keepdims=0), step.Concat(mask.name, last(mask), axis=1)
    carried = [tokens, longer, step.Add(last(positions), np.array(1)), *(x.name for x in presents)]
    outputs, inputs = untyped(step.Identity(go), *carried), [*step.inputs, *decoder.graph.input]
    body = helper.make_graph(step.nodes, "step", inputs, outputs, step.initializers())
    first = [g.input(g.rng.integers(0, 64, (2, 5)), ["batch", "tokens"])]
    first.append(g.input(np.array([[1] * 8, [0] * 2 + [1] * 6]), ["batch", "total"]))
    first.append(g.input(np.tile(np.arange(3, 8), (2, 1)), ["batch", "tokens"]))
    first += [g.input(g.normal(2, 2, 3, 16), ["batch", 2, "past", 16]) for _ in presents]
    finals = [f"final{place}" for place in range(len(carried))]
    g.Loop(np.array(3), np.array(True), *first, body=body, outputs=finals)
    for name in finals[3:]:
        g.output(name, np.float32)
    model = g.model()
    model.graph.initializer.extend(decoder.graph.initializer)
    assert_holds_its_cache_and_rotary(model, [g.feeds], 2)


def layer(g, x, past_key, past_value, wq, wk, wv, cos, sin):
    def heads(weight):
        return g.Transpose(g.Reshape(g.MatMul(x, weight), np.array([0, 0, 4, 8])), perm=[0, 2, 1, 3])

    def turned(y):
        a, b = (g.Slice(y, *map(np.array, ([start], [start + 4], [3]))) for start in (0, 4))
        return g.Add(g.Mul(y, cos), g.Mul(g.Concat(g.Neg(b), a, axis=3), sin))

    keys, values = g.Concat(past_key, turned(heads(wk)), axis=2), g.Concat(past_value, heads(wv), axis=2)
    mixing = g.Softmax(g.MatMul(turned(heads(wq)), g.Transpose(keys, perm=[0, 1, 3, 2])), axis=-1)
    mixed = g.Reshape(g.Transpose(g.MatMul(mixing, values), perm=[0, 2, 1, 3]), np.array([0, 0, 32]))
    return g.Add(x, mixed), keys, values


@pytest.mark.parametrize("op", ["Scan", "Loop"])
def test_layers_run_over_stacked_weights_and_caches(op):
    g = Graph()
    x, angles = g.input(g.normal(2, 5, 32), ["batch", "tokens", 32]), g.input(g.normal(5, 4), ["tokens", 4])
    tables = [g.node(table, g.Concat(angles, angles, axis=1)) for table in ("Cos", "Sin")]
    stacks = [g.input(g.normal(3, 2, 4, 6, 8), [3, "batch", 4, "past", 8]) for _ in range(2)]
    stacks += [g.constant(g.normal(3, 32, 32) / 8) for _ in range(3)]
    step, names = g.body(), ["y", "keys", "values"]
    if op == "Scan":
        results = layer(step, *(step.declare(np.float32, None) for _ in range(6)), *tables)
    else:
        turn, go, own = step.declare(np.int64, []), step.declare(bool, []), step.declare(np.float32, None)
        results = step.Identity(go), *layer(step, own, *(step.Gather(x, turn) for x in stacks), *tables)
    body = helper.make_graph(step.nodes, "layer", step.inputs, untyped(*results), step.initializers())
    if op == "Scan":
        g.Scan(x, *stacks, body=body, num_scan_inputs=len(stacks), outputs=names)
    else:
        g.Loop(np.array(3), np.array(True), x, body=body, outputs=names)
    for name in names:
        g.output(name, np.float32)
    assert_holds_its_cache_and_rotary(g.model(), [g.feeds], 1)
