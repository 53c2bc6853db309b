"""Short convolutions as exporters spell them."""

import numpy as np

from tests.graphs import Graph

CHANNELS, END = 20, 2**63 - 1
SWAP = {"perm": [0, 2, 1]}


def ints(*values):
    return np.array(values, np.int64)


class Block(Graph):
    """It has the input `x`, of [batch, tokens, width], and perhaps a `state`."""

    def __init__(self, *, width=CHANNELS, tokens="tokens", state=None, dtype=np.float32, opset=21):
        super().__init__(opset)
        self.dtype = np.dtype(dtype)
        self.declare(self.dtype, ["batch", tokens, width], "x")
        if state is not None:
            self.declare(self.dtype, ["batch", *state], "state")

    def stored(self, *shape):
        return self.normal(*shape, dtype=self.dtype)

    def swapped(self, value):
        return self.Transpose(value, **SWAP)

    def cut(self, value, start, end=END, axis=2):
        start, end = (ints(x) if isinstance(x, int) else x for x in (start, end))
        return self.Slice(value, start, end, ints(axis))

    def count(self, value, axis):
        return self.Gather(self.Shape(value), ints(axis))

    def conv(self, value, taps=4, bias=True, **attributes):
        biases = [self.stored(CHANNELS)] * bias
        return self.Conv(value, self.stored(CHANNELS, 1, taps), *biases, group=CHANNELS, **attributes)

    def silu(self, value):
        return self.Mul(value, self.Sigmoid(value))


def narrow_state(taps=4, dilation=1, **options):
    """mobius's: the state is as long as the taps reach, and the bias is an Add."""
    reach = (taps - 1) * dilation
    g = Block(state=[CHANNELS, reach], **options)
    joined = g.Concat("state", g.swapped("x"), axis=2)
    y = g.Add(g.conv(joined, taps, bias=False, dilations=[dilation]), g.stored(1, CHANNELS, 1))
    return g.case(g.swapped(g.silu(y)), g.cut(joined, -reach)).model


def gated(length=3):
    """transformers' LFM2, which cuts its results by the number 3 even if the state's length is open."""
    g = Block(width=3 * CHANNELS, state=[CHANNELS, length])
    before, after, x = g.Split(g.swapped("x"), ints(*[CHANNELS] * 3), axis=1, outputs=3)
    joined, tokens = g.Concat("state", g.Mul(before, x), axis=-1), g.count("x", 1)
    y = g.cut(g.conv(joined, 3, pads=[2, 2]), 0, g.Add(tokens, ints(3)))
    return g.case(g.swapped(g.Mul(after, g.cut(y, g.Neg(tokens)))), g.cut(joined, -3)).model


def open_state():
    return gated("past")


def stateless(opset=21):
    g = Block(width=2 * CHANNELS + 3, opset=opset)
    y = g.cut(g.conv(g.swapped(g.cut("x", 3, 3 + CHANNELS)), pads=[3, 3]), 0, g.count("x", 1))
    return g.case(g.silu(g.swapped(y))).model


def padded():
    g = Block()
    return g.case(g.swapped(g.Relu(g.conv(g.Pad(g.swapped("x"), ints(0, 0, 6, 0, 0, 0)), 7)))).model


def centred(**attributes):
    """A conformer's, between nodes that have channels first."""
    g = Block()
    y = g.conv(g.Tanh(g.swapped("x")), 9, **attributes or {"pads": [4, 4]})
    return g.case(g.Softmax(g.silu(y))).model


def state_in_rows():
    g = Block(state=[4, CHANNELS])
    joined = g.Concat("state", "x", axis=1)
    return g.case(g.swapped(g.conv(g.swapped(joined), 5)), g.cut(joined, -4, axis=1)).model


def _one_token(g, window):
    y = g.ReduceSum(g.Mul(window, g.Squeeze(g.stored(CHANNELS, 1, 4), ints(1))), ints(-1), keepdims=0)
    return g.case(g.silu(g.Add(y, g.stored(CHANNELS))), window).model


def summed():
    g = Block(tokens=1, state=[CHANNELS, 4])
    return _one_token(g, g.Concat(g.cut("state", 1), g.swapped("x"), axis=2))


def rolled(place=-1):
    """`state.roll(-1, -1)[:, :, place] = x[:, 0]`"""
    g = Block(tokens=1, state=[CHANNELS, 4])
    roll = g.Transpose(g.Concat(g.cut("state", 1), g.cut("state", 0, 1), axis=2), perm=[2, 1, 0])
    token = g.Unsqueeze(g.Transpose(g.Gather("x", np.int64(0), axis=1)), ints(0))
    return _one_token(g, g.Transpose(g.ScatterND(roll, ints(place)[None], token), perm=[2, 1, 0]))


def stock(**attributes):
    rows = attributes.get("channels_last")
    reach = 3 * attributes.get("dilation", 1)
    g = Block(state=[reach, CHANNELS] if rows else [CHANNELS, reach])
    inputs = "x" if rows else g.swapped("x"), g.stored(CHANNELS, 1, 4), g.stored(CHANNELS), "state"
    y, present = g.CausalConvWithState(*inputs, domain="com.microsoft", outputs=2, **attributes)
    return g.case(y if rows else g.swapped(y), present).model
