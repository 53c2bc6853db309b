"""One small model for each operator that multiplies integers. The activations are as large as they get."""

import numpy as np

from tests.graphs import Graph

K, N = 16, 16
MS = {"domain": "com.microsoft"}
ONE = np.float32(1)


def codes(pattern, dtype):
    """[K, N]. Only `neighbours` has two large codes of one sign in rows 2i and 2i + 1."""
    rows, values = {
        "neighbours": ((2, 3), (65, 64)),
        "negative neighbours": ((2, 3), (-65, -64)),
        "at the limit": ((2, 3), (64, 64)),
        "opposite signs": ((2, 3), (127, -127)),
        "in different pairs": ((1, 2), (127, 127)),
    }[pattern]
    matrix = np.zeros((K, N), np.int64)
    matrix[list(rows)] = np.array(values)[:, None]
    return (matrix + (128 if dtype == np.uint8 else 0)).astype(dtype)


def zero(dtype):
    return dtype.type(128 if dtype == np.uint8 else 0)


def _integers(g, dtype, *shape):
    return g.input(np.full(shape, np.iinfo(dtype).max, dtype))


def _floats(g, *shape):
    return g.input(np.ones(shape, np.float32))


def _kernel(w):
    """[N, 4, 2, 2], in which the channels of one place are neighbours along K."""
    return np.ascontiguousarray(w.T.reshape(N, 2, 2, 4).transpose(0, 3, 1, 2))


def _requantized(g, a, w, op, x, weight, **attributes):
    step = np.float32(32830 / 109.5)  # An exact sum and a saturated one round to different steps.
    return g.node(op, x, ONE, a(0), weight, ONE, zero(w.dtype), step, zero(np.dtype(a)), **attributes)


def matmul_integer(g, a, w):
    return g.MatMulInteger(_integers(g, a, 3, K), w, a(0), zero(w.dtype))


def matmul_integer_to_float(g, a, w):
    return g.MatMulIntegerToFloat(_integers(g, a, 3, K), w, ONE, ONE, a(0), zero(w.dtype), **MS)


def qlinear_matmul(g, a, w):
    return _requantized(g, a, w, "QLinearMatMul", _integers(g, a, 3, K), w)


def qgemm(g, a, w):
    return g.QGemm(_integers(g, a, 3, K), ONE, a(0), w.T, ONE, zero(w.dtype), transB=1, **MS)


def dynamic_matmul(g, a, w):
    return g.DynamicQuantizeMatMul(_floats(g, 3, K), w, ONE, zero(w.dtype), **MS)


def conv_integer(g, a, w):
    return g.ConvInteger(_integers(g, a, 1, 4, 3, 3), w.T.reshape(N, 4, 2, 2), a(0), zero(w.dtype))


def weight_on_the_left(g, a, w):
    return g.MatMulInteger(w.T, _integers(g, a, K, 3), zero(w.dtype), a(0))


def qlinear_conv(g, a, w):
    return _requantized(g, a, w, "QLinearConv", _integers(g, a, 1, 4, 3, 3), _kernel(w))


def depthwise_conv(g, a, w):
    return _requantized(g, a, w, "QLinearConv", _integers(g, a, 1, N, 5, 5), w.T.reshape(N, 1, 4, 4), group=N)


def qdq_conv(g, a, w):
    step = np.float32(1 / 255)
    lowest = a(np.iinfo(a).min)
    x = g.DequantizeLinear(g.QuantizeLinear(_floats(g, 1, 4, 3, 3), step, lowest), step, lowest)
    y = g.Conv(x, g.DequantizeLinear(_kernel(w), ONE, zero(w.dtype)))
    step, middle = np.float32(128.75 / 126.5), zero(np.dtype(a))
    return g.DequantizeLinear(g.QuantizeLinear(y, step, middle), step, middle)


def attention(g, a, w):
    inputs = np.tile(w, 3), np.zeros(3 * N, np.float32), np.float32(1e-4), ONE, "", a(0), zero(w.dtype)
    return g.QAttention(_integers(g, a, 1, 3, K), *inputs, num_heads=2, **MS)


def lstm(g, a, w):
    grid = np.array([4e-3], np.float32), np.array([zero(w.dtype)])
    weights = w[None], np.full((1, N // 4, N), zero(w.dtype))
    return g.DynamicQuantizeLSTM(_floats(g, 1, 1, K), *weights, *[""] * 5, *grid, *grid, hidden_size=4, **MS)


PRODUCTS = (
    *(matmul_integer, weight_on_the_left, matmul_integer_to_float, qlinear_matmul, qgemm, dynamic_matmul),
    *(conv_integer, qlinear_conv, depthwise_conv, qdq_conv, attention, lstm),
)


def case(product, activations=np.uint8, weights=np.int8, pattern="neighbours"):
    g = Graph()
    return g.case(product(g, activations, codes(pattern, weights)))
