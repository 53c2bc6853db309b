"""--skip-padding: the real tokens keep their results, the padded ones get zeros, and a leak is refused."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import fuser
import onnx_models
from tests.graphs import Graph
from tests.running import assert_close, native_library, run
from tests.weights.checking import operators

MODELS = Path(onnx_models.__file__).parent
BERT = MODELS / "layers/optimum_bert.onnx"
WIDTH, HEADS, LONGEST = 32, 2, 80
ONE, LOWEST = np.float32(1), np.finfo(np.float32).min
# Full, right, left, holes, nothing but padding, one token, and two rows alike.
ROWS = ["1111111", "1111000", "0001111", "1001101", "0000000", "0010000", "0111110", "0111110"]
MASKS = [
    np.array([[int(x) for x in row] for row in ROWS]),
    np.arange(70) < np.arange(1, 71, 4)[:, None],
    np.ones((2, 3)),
    np.zeros((2, 3)),
    np.ones((0, 3)),
]


class Encoder(Graph):
    def __init__(self, opset=18, shape=("batch", "tokens")):
        super().__init__(opset)
        self.ids, self.mask = (self.declare(np.int64, shape, name) for name in ("ids", "mask"))
        self.real = self.cast(self.mask, np.float32)
        self.places = self.Range(0, self.Gather(self.Shape(self.ids), 1), 1)
        self.distance = self.Sub(self.Unsqueeze(self.places, [1]), self.places)

    def embedded(self):
        return self.Add(
            self.Gather(self.normal(50, WIDTH), self.ids),
            self.Gather(self.normal(LONGEST, WIDTH), self.places),
        )

    def linear(self, x, width=WIDTH):
        return self.Add(self.MatMul(x, self.normal(WIDTH, width) / 6), self.normal(width))

    def bias(self, low=LOWEST):
        return self.Unsqueeze(self.Mul(self.Sub(ONE, self.real), np.float32(low)), [1, 2])

    def turned(self, x):
        angles = self.Mul(self.Unsqueeze(self.cast(self.places, np.float32), [1]), np.tile(self.normal(8), 2))
        first, second = self.Split(x, [8, 8], axis=-1, outputs=2)
        swapped = self.Concat(self.Neg(second), first, axis=-1)
        return self.Add(self.Mul(x, self.Cos(angles)), self.Mul(swapped, self.Sin(angles)))

    def layer(self, x, bias, rotary=False):
        q, k, v = (
            self.Transpose(self.Reshape(self.linear(x), [0, 0, HEADS, WIDTH // HEADS]), perm=[0, 2, 1, 3])
            for _ in range(3)
        )
        q, k = (self.turned(q), self.turned(k)) if rotary else (q, k)
        scores = self.Mul(self.MatMul(q, self.Transpose(k, perm=[0, 1, 3, 2])), np.float32(0.25))
        weights = self.Softmax(self.Add(scores, bias) if bias else scores, axis=-1)
        y = self.Reshape(self.Transpose(self.MatMul(weights, v), perm=[0, 2, 1, 3]), [0, 0, WIDTH])
        x = self.LayerNormalization(self.Add(x, self.linear(y)), self.normal(WIDTH), self.normal(WIDTH))
        return self.Add(x, self.linear(self.Relu(self.linear(x))))

    def encoded(self, bias=..., **options):
        bias = self.bias() if bias is ... else bias
        return self.layer(self.embedded(), bias, **options)

    def column(self):
        return self.Unsqueeze(self.real, [2])


def feed_of(mask, ids=None):
    ids = np.random.default_rng(0).integers(3, 50, ids or mask.shape)
    return {"ids": ids, "mask": mask.astype(np.int64)}


def assert_skips(original, result, masks=MASKS):
    """An output of three axes has tokens. Any other is pooled, and needs a real token in its row."""
    for mask in masks:
        feed, real = feed_of(mask), mask > 0
        for want, got in zip(run(original, feed), run(result, feed), strict=True):
            assert got.shape == want.shape
            assert np.isfinite(got).all()
            if got.ndim == 3:
                assert not got[~real].any()
            kept = real if got.ndim == 3 else real.any(1)
            assert_close(got[kept], want[kept], 2e-5)


def window(g):
    return g.Where(g.Greater(g.Abs(g.distance), 2), LOWEST, g.bias())


ENCODERS = {
    "plain": lambda g: g.encoded(),
    "finite mask": lambda g: g.encoded(g.bias(-1e4)),
    "relative bias": lambda g: g.encoded(
        g.Add(g.bias(), g.Gather(g.normal(HEADS, 2 * LONGEST), g.distance, axis=1))
    ),
    "window": lambda g: g.encoded(window(g)),
    "causal": lambda g: g.encoded(g.Where(g.Less(g.distance, 0), LOWEST, g.bias())),
    "rotary": lambda g: g.encoded(rotary=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ENCODERS)
def test_real_tokens_keep_their_results(name, target):
    g = Encoder()
    model = g.case(ENCODERS[name](g)).model
    result = fuser.fuse(model, target=target, skip_padding=True).model
    assert_skips(model, result)
    if target == "fuser":
        assert operators(result)["ScatterND"] == 1
        assert_skips(model, fuser.unfuse(result).model, MASKS[:1])


def masked_mean(g, x):
    total = g.ReduceSum(g.Mul(x, g.Expand(g.column(), g.Shape(x))), [1], keepdims=0)
    return g.Div(total, g.Max(g.ReduceSum(g.real, [1]), np.float32(1e-9)))


def weighted(g, x):
    scores = g.Add(g.linear(x, 1), g.Mul(g.Sub(ONE, g.column()), np.float32(-1e9)))
    return g.ReduceSum(g.Mul(g.Softmax(scores, axis=1), x), [1], keepdims=0)


POOLERS = {
    "masked mean": masked_mean,
    "first": lambda g, x: g.Tanh(g.linear(g.Gather(x, 0, axis=1))),
    "last": lambda g, x: g.Squeeze(g.Slice(x, [-1], [LONGEST], [1]), [1]),
    "masked max": lambda g, x: g.ReduceMax(
        g.Where(g.cast(g.column(), bool), x, np.float32(-1e9)), [1], keepdims=0
    ),
    "product with the mask": lambda g, x: g.Squeeze(g.MatMul(g.Unsqueeze(g.real, [1]), x), [1]),
    "einsum": lambda g, x: g.Einsum(x, g.real, equation="btc,bt->bc"),
    "masked convolution": lambda g, x: g.ReduceSum(
        g.Conv(g.Transpose(g.Mul(x, g.column()), perm=[0, 2, 1]), g.normal(4, WIDTH, 3), pads=[1, 1]),
        [2],
        keepdims=0,
    ),
    "weighted": weighted,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", POOLERS)
def test_a_pooler_that_leaves_the_padding_out_keeps_its_result(name):
    native_library()
    g = Encoder()
    x = g.layer(g.embedded(), g.bias())
    model = g.case(x, POOLERS[name](g, x)).model
    assert_skips(model, fuser.fuse(model, target="fuser", skip_padding=True).model, MASKS[:4])


LEAKS = {
    "mean": (lambda g: g.ReduceMean(g.encoded(), [1]), "ReduceMean node .* mixes the padding"),
    "max": (lambda g: g.ReduceMax(g.encoded(), [1]), "ReduceMax node .* mixes the padding"),
    "second position": (lambda g: g.Gather(g.encoded(), 1, axis=1), "Gather node .* mixes the padding"),
    "inverted mean": (lambda g: g.ReduceSum(g.Mul(g.encoded(), g.Sub(ONE, g.column())), [1]), "ReduceSum"),
    "another row's mask": (
        lambda g: g.ReduceSum(g.Mul(g.encoded(), g.Slice(g.column(), [0], [1], [0])), [1]),
        "ReduceSum",
    ),
    "bias after the mask": (
        lambda g: g.ReduceSum(g.linear(g.Mul(g.encoded(), g.column())), [1]),
        "ReduceSum",
    ),
    "convolution": (
        lambda g: g.Conv(g.Transpose(g.encoded(), perm=[0, 2, 1]), g.normal(4, WIDTH, 3)),
        "Conv node .* mixes the padding",
    ),
    "unmasked attention": (lambda g: g.layer(g.encoded(), None), "not proved to hide the padding"),
    "weak mask": (lambda g: g.layer(g.encoded(), g.bias(-20)), "not proved to hide the padding"),
    "scale of the tensor": (
        lambda g: g.DynamicQuantizeLinear(g.encoded(), outputs=3)[1],
        "scale from the padding",
    ),
}


@pytest.mark.parametrize("name", LEAKS)
def test_padding_that_could_reach_an_output_is_refused(name):
    g, (build, reason) = Encoder(), LEAKS[name]
    with pytest.raises(fuser.FuserError, match=f"--skip-padding cannot be applied: .*{reason}"):
        fuser.fuse(g.case(build(g)).model, skip_padding=True)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("layers/optimum_llama", "is a decoder"), ("pairs/optimum_whisper/encoder_model", "no mask")],
)
def test_other_models_are_refused(name, reason):
    with pytest.raises(fuser.FuserError, match=reason):
        fuser.fuse(MODELS / f"{name}.onnx", skip_padding=True)


@pytest.mark.slow
def test_an_attention_that_is_spelled_out_is_followed():
    g = Encoder()
    model = g.case(g.encoded()).model
    assert_skips(model, fuser.fuse(model, skip="attention", skip_padding=True).model)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 7), (8, 7)])
def test_fixed_sizes(shape, target):
    g = Encoder(shape=shape)
    model = g.case(g.encoded()).model
    masks = np.split(MASKS[0], 8 // shape[0])
    assert_skips(model, fuser.fuse(model, target=target, skip_padding=True).model, masks)


@pytest.mark.slow
def test_a_mask_that_is_picked_by_stored_indices():
    g = Encoder(shape=(8, 7))
    g.real = g.GatherND(g.real, np.moveaxis(np.indices((8, 7)), 0, -1))
    model = g.case(g.encoded()).model
    assert_skips(model, fuser.fuse(model, skip_padding=True).model, MASKS[:1])


@pytest.mark.slow
def test_inputs_of_one_row_are_broadcast(target):
    g = Encoder()
    model = g.case(g.encoded()).model
    result = fuser.fuse(model, target=target, skip_padding=True).model
    for feed in (feed_of(MASKS[0][1:2], (3, 7)), feed_of(MASKS[0][:3], (1, 7))):
        assert_close(run(result, feed), [run(model, feed)[0] * (feed["mask"][..., None] > 0)], 2e-5)


@pytest.mark.slow
def test_a_result_is_checked_and_can_be_fused_again(target):
    found = fuser.fuse(BERT, target=target, skip_padding=True, quantize="int8", check=True)
    assert found.verification.passed
    assert any("will hold zeros there" in note for note in found.report.notes)
    assert fuser.fuse(found.model, skip_padding=True, check=True).verification.passed


@pytest.mark.slow
def test_verify_demands_the_zeros():
    model = onnx.load(BERT)
    model.metadata_props.extend(fuser.fuse(BERT, skip_padding=True).model.metadata_props)
    assert not fuser.verify(BERT, model).passed


@pytest.mark.slow
def test_the_report_advises_it_where_it_would_work():
    def advises(model, **options):
        return "--skip-padding" in [x.options for x in fuser.explain(model, **options).suggestions]

    g = Encoder()
    assert advises(BERT)
    assert not advises(BERT, skip_padding=True)
    assert not advises(g.case(g.ReduceMean(g.encoded(), [1])).model)


@pytest.mark.slow
def test_in_a_folder_it_is_for_the_encoder(tmp_path):
    fuser.fuse(MODELS / "pairs/optimum_t5", tmp_path / "out", skip_padding=True, check=True)
    marked = [
        path.name
        for path in (tmp_path / "out").glob("*.onnx")
        if "ai.fuser.skips_padding" in [x.key for x in onnx.load(path).metadata_props]
    ]
    assert marked == ["encoder_model.onnx"]
    with pytest.raises(fuser.FuserError, match="the folder has no encoder that takes a mask"):
        fuser.fuse(MODELS / "pairs/optimum_whisper", skip_padding=True)
