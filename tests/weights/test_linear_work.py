"""The work grows with the nodes, and not with their square. It is counted in calls, and never timed."""

import sys
import threading

import numpy as np
import pytest

import fuser
from tests.graphs import Graph
from tests.run.builders import parsed
from tests.weights.checking import fused, outcomes
from tests.weights.spellings import K, qdq, weight


def read_at_every_step(start, step, read):
    def build(g, count):
        constant, y = start(g), g.x(3, K)
        for _ in range(count):
            constant = step(g, constant)
            y = g.Tanh(read(g, y, constant))
        return g.case(y)

    return build


def chain(step):
    def build(g, count):
        y = g.x(3, K)
        for _ in range(count):
            y = step(g, y)
        return g.case(y)

    return build


def wide_split(g, count, uneven=False):
    sizes = [np.full(count, 16)] * uneven
    attributes = {} if uneven else {"num_outputs": count}
    pieces = g.Split(qdq(g, weight(g, n=16 * count)), *sizes, axis=1, outputs=count, **attributes)
    x = g.x(3, K)
    return g.case(*(g.MatMul(x, piece) for piece in pieces))


def vector(g):
    return g.normal(K)


def matrix(g):
    return g.normal(K, K)


def shrink(g, constant):
    return g.Mul(constant, np.float32(0.99))


def shuffle(g, constant):
    return g.Reshape(g.Gather(constant, g.rng.permutation(K)), [K, K])


def add(g, y, constant):
    return g.Add(y, constant)


def multiply(g, y, constant):
    return g.MatMul(y, constant)


MODELS = {
    "vector": read_at_every_step(vector, shrink, add),
    "quantized vector": read_at_every_step(
        lambda g: g.DequantizeLinear(np.arange(K, dtype=np.int8), np.float32(0.1)), shrink, add
    ),
    "bias": read_at_every_step(vector, shrink, lambda g, y, c: g.Add(g.MatMul(y, qdq(g, weight(g, n=K))), c)),
    "float matrix": read_at_every_step(matrix, shrink, multiply),
    "moved matrix": read_at_every_step(matrix, shuffle, multiply),
    "input": read_at_every_step(lambda g: g.x(K, K), shrink, multiply),
    "low-bit matrix": read_at_every_step(lambda g: qdq(g, weight(g, n=K)), shrink, multiply),
    "elementwise steps": chain(lambda g, y: g.Add(y, g.Mul(g.Tanh(y), np.float32(0.1)))),
    "activations": chain(lambda g, y: g.Mul(y, g.Sigmoid(y))),
    "layout steps": chain(lambda g, y: g.Reshape(g.Transpose(y), [3, K])),
    "split": wide_split,
    "split by sizes": lambda g, count: wide_split(g, count, uneven=True),
}


def calls(model, **options):
    count = 0

    def tally(frame, event, argument):
        nonlocal count
        count += event == "call"

    threading.setprofile(tally)
    sys.setprofile(tally)
    try:
        fuser.fuse(model, **options)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return count


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_each_further_step_costs_the_same(name):
    _, small, middle, large = (calls(MODELS[name](Graph(), count).model) for count in (2, 10, 40, 70))
    assert large - middle < 1.05 * (middle - small)


@pytest.mark.slow
def test_each_further_layer_costs_the_same(g):
    def attentions(g, count):
        y = g.x(2, 5, 8)
        for _ in range(count):
            scores = g.MatMul(y, g.Transpose(y, perm=[0, 2, 1]))
            y = g.Tanh(g.MatMul(g.Softmax(scores), y))
        return g.case(y).model

    assert [layer.kind for layer in fuser.explain(attentions(g, 1)).layers] == ["attention"]
    _, small, middle, large = (calls(attentions(Graph(), count)) for count in (2, 10, 40, 70))
    assert large - middle < 1.05 * (middle - small)


def decoder(layers):
    """As in torch's exports, each layer takes its batch from its own past, which the residual then meets."""
    b = f"batch{layers}"  # No model profits from the sizes that are remembered of another.
    pasts = "".join(f", float[{b},2,p,4] key{i}, float[{b},2,p,4] value{i}" for i in range(layers))
    presents = "".join(f", float[{b},2,t,4] keys{i}, float[{b},2,t,4] values{i}" for i in range(layers))
    body = "".join(
        f"""rows{i} = Shape<end=1>(value{i})  heads{i} = Concat<axis=0>(rows{i}, tokens, rest, four)
        split{i} = Reshape<allowzero=1>(x{i}, heads{i})  q{i} = Transpose<perm=[0,2,1,3]>(split{i})
        keys{i} = Concat<axis=2>(key{i}, q{i})  values{i} = Concat<axis=2>(value{i}, q{i})
        turned{i} = Transpose<perm=[0,1,3,2]>(keys{i})  scores{i} = MatMul(q{i}, turned{i})
        masked{i} = Add(scores{i}, mask)  weights{i} = Softmax(masked{i})
        mixed{i} = MatMul(weights{i}, values{i})  back{i} = Transpose<perm=[0,2,1,3]>(mixed{i})
        to{i} = Concat<axis=0>(rows{i}, tokens, rest)  joined{i} = Reshape<allowzero=1>(back{i}, to{i})
        out{i} = MatMul(joined{i}, w)  x{i + 1} = Add(x{i}, out{i})
        """
        for i in range(layers)
    )
    return parsed(
        f"""(float[{b},s,8] x0, float[{b},1,s,t] mask, float[8,8] w {pasts})
        => (float[{b},s,8] x{layers} {presents})
        <int64[1] rest = {{-1}}, int64[1] four = {{4}}>
        {{ tokens = Shape<start=1, end=2>(x0)  {body} }}"""
    )


@pytest.mark.slow
def test_each_further_layer_of_a_decoder_costs_the_same():
    _, small, middle, large = (calls(decoder(count), target="fuser") for count in (2, 6, 18, 30))
    assert large - middle < 1.05 * (middle - small)


@pytest.mark.slow
def test_every_attention_of_a_deep_decoder_is_fused():
    layers = fuser.explain(decoder(100), target="fuser").layers
    assert [(layer.kind, layer.status) for layer in layers] == [("attention", "fused")] * 100


def test_the_readers_of_a_split_get_their_own_columns(g):
    fused(wide_split(g, 5, uneven=True), 5)


def test_each_step_of_a_chain_is_folded_with_its_own_value(g):
    assert all("bias folded in" in report.moves for report in fused(MODELS["bias"](g, 4), 4).report.weights)


def test_the_far_end_of_a_chain_of_weights_is_left(g):
    assert outcomes(MODELS["low-bit matrix"](g, 11), tolerance=0.02) == ["fused"] * 9 + ["too-large"] * 2
