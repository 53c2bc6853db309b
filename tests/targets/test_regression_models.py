"""onnx_models/matmulnbits, and MIGraphX's test models where they are at hand."""

import json

import numpy as np
import onnx
import pytest

import fuser
from onnx_models import build
from onnx_models.specs import SPECS, expected, feeds
from tests.running import run, run_each
from tests.targets.builders import assert_standard, ops, tolerance, weights

each_spec = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
both_styles = pytest.mark.parametrize("style", ["qdq", "unpack"])


def path(spec, kind):
    return build.FOLDER / f"{spec.name}_{kind}.onnx"


def assert_gives_expected(model, spec):
    ((result,),), wanted = run_each(model, [feeds(spec)]), expected(spec)
    assert (result.shape, result.dtype) == (wanted.shape, spec.dtype)
    np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance(spec.dtype) * np.abs(wanted).max())


def assert_fused(model):
    assert ops(model).count("MatMulNBits") == 1
    assert not {"MatMul", "DequantizeLinear", "Transpose"} & set(ops(model))


def test_the_files_are_what_the_code_builds():
    assert {file.stem: onnx.load(file) for file in build.FOLDER.iterdir()} == build.models()


@each_spec
def test_chain_and_fused_form_agree(spec):
    chain, fused = onnx.load(path(spec, "chain")), onnx.load(path(spec, "fused"))
    assert_standard(chain)
    assert chain.graph.input == fused.graph.input
    assert_gives_expected(chain, spec)
    assert_gives_expected(fused, spec)


@pytest.mark.slow
@each_spec
def test_each_chain_fuses_into_one_node(spec):
    result = fuser.fuse(path(spec, "chain"))
    assert_fused(result.model)
    assert_gives_expected(result.model, spec)
    assert [weight.proof for weight in result.report.weights] == [
        "sampled" if spec.as_inputs else "bit-exact"
    ]
    (packed,) = weights(result.model)
    assert (packed.k, packed.n, packed.form.bits) == (spec.k, spec.n, 4)


@pytest.mark.slow
@each_spec
@both_styles
def test_each_fused_form_unfuses_and_fuses_back(spec, style):
    unfused = fuser.unfuse(path(spec, "fused"), style=style).model
    assert_standard(unfused)
    assert_gives_expected(unfused, spec)
    again = fuser.fuse(unfused).model
    assert_fused(again)
    assert_gives_expected(again, spec)


def assert_one_line_error(file, message, tmp_path):
    for action in (fuser.unfuse, fuser.fuse):
        with pytest.raises(fuser.FuserError) as caught:
            action(file, tmp_path / "out.onnx")
        assert str(caught.value).endswith(message)
        assert "\n" not in str(caught.value)
        assert not list(tmp_path.iterdir())


INVALID = {
    "bits": "attribute bits: expected 2, 4 or 8, found 3",
    "block_small": "attribute block_size: expected a power of 2 from 16, found 4",
    "block_not_power_of_two": "attribute block_size: expected a power of 2 from 16, found 24",
    "a_shape": "input A ('a'): expected shape [..., 30], found [2, 32]",
    "b_shape": "input B ('b'): expected shape [6, 2, 8], found [2, 6, 8]",
    "b_type": "input B ('b'): expected type uint8, found int8",
    "scales_shape": "input scales ('scales'): expected shape [6, 2] or [12], found [11]",
    "scales_type": "input scales ('scales'): expected type float32, found float16",
    "zp_shape": "input zero_points ('zp'): expected shape [6, 1] or [6], found [12]",
    "g_idx": "input g_idx ('g_idx'): expected values from 0 to 1, found 2",
}


@pytest.mark.parametrize("name", build.invalid_models())
def test_invalid_models_get_one_line(name, tmp_path):
    message = f"MatMulNBits node 'matmulnbits0': {INVALID[name.removeprefix('invalid_')]}"
    assert_one_line_error(build.FOLDER / f"{name}.onnx", message, tmp_path)


@both_styles
@pytest.mark.parametrize("name", ["mm", "mm2", "vm", "bmm"])
def test_migraphx_models_give_their_expected_values(name, style, shared_models):
    file = shared_models / "migraphx" / f"matmulnbits_{name}_test.onnx"
    values = json.loads((file.parent / "expected.json").read_text())[file.name]
    feed = {}
    for info in onnx.load(file).graph.input:
        tensor = info.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        feed[info.name] = np.array(values[info.name], dtype).reshape([d.dim_value for d in tensor.shape.dim])

    def check(model):
        np.testing.assert_allclose(run(model, feed)[0].ravel(), values["c"], rtol=1e-4)

    unfused = fuser.unfuse(file, style=style).model
    assert_standard(unfused)
    check(unfused)
    again = fuser.fuse(unfused).model
    assert_fused(again)
    check(again)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("block_size_not_power_of_two", "attribute block_size: expected a power of 2 from 16, found 20"),
        ("block_size_too_small", "attribute block_size: expected a power of 2 from 16, found 8"),
        ("invalid_bits_value", "attribute bits: expected 2, 4 or 8, found 5"),
        ("invalid_b_dims", "input B ('b'): expected shape [4, 1, 8], found [4, 2, 8]"),
        ("invalid_scales_dims", "input scales ('scales'): expected shape [4, 1] or [4], found [3]"),
        ("invalid_zp_dims", "input zero_points ('zp'): expected shape [4, 1] or [4], found [5]"),
    ],
)
def test_invalid_migraphx_models_get_one_line(name, message, shared_models, tmp_path):
    file = shared_models / "migraphx" / f"matmulnbits_{name}_test.onnx"
    assert_one_line_error(file, f"MatMulNBits node of output 'c': {message}", tmp_path)
