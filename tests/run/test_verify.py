import numpy as np
import onnx
import onnx_ir as ir
import pytest
from rich.console import Console

import fuser
from fuser import FuserError
from fuser.report.measurements import render_verification
from tests.run.builders import WIDTH, decoder, mlp, needs_a_long_input, parsed, saved, stale


@pytest.fixture
def form(request):
    if request.param == "tiled":
        try:
            fuser.ops_library_path()
        except FuserError as error:
            pytest.skip(str(error))
    return request.param


def shown(verification):
    console = Console(width=200, color_system=None)
    with console.capture() as capture:
        console.print(render_verification(verification))
    return capture.get()


MODES = [("stock", "exact"), ("stock", "int8"), ("tiled", "exact"), ("tiled", "int16"), ("tiled", "int8")]


@pytest.mark.parametrize(("form", "accuracy"), MODES, indirect=["form"])
def test_an_honest_fusion_passes(form, accuracy):
    found = fuser.verify(mlp(), mlp(form, accuracy=accuracy))
    assert found.passed, found.summary
    assert found.tolerance.accuracy == accuracy
    assert found.first_divergence is None
    assert [output.name for output in found.outputs] == ["logits"]
    assert (found.outputs[0].relative_error > 1e-3) == (accuracy == "int8")
    assert (found.outputs_at_exact or found.outputs)[0].relative_error < 1e-5


@pytest.mark.parametrize(("form", "accuracy"), MODES, indirect=["form"])
@pytest.mark.parametrize(("layer", "fault"), [("first", "scale"), ("third", "scale"), ("second", "nibbles")])
def test_a_wrong_weight_is_caught_and_its_node_named_in_every_mode(form, accuracy, layer, fault):
    found = fuser.verify(mlp(), mlp(form, accuracy=accuracy, faults={layer: fault}))
    assert not found.passed
    assert found.first_divergence.node == layer
    assert not found.first_divergence.input_differs
    assert repr(layer) in found.summary


def test_the_earlier_of_two_faults_is_named():
    found = fuser.verify(mlp(), mlp("stock", faults={"second": "scale", "third": "nibbles"}))
    assert found.first_divergence.node == "second"


def test_a_fault_outside_the_fused_nodes_is_not_blamed_on_them():
    found = fuser.verify(mlp(), mlp("stock", activation="Relu"))
    assert (found.first_divergence.node, found.first_divergence.input_differs) == ("second", True)


def test_a_node_is_traced_through_the_small_nodes_after_it():
    fused = mlp("stock", faults={"first": "scale"})
    fused.graph.node[0].output[0] = "new"
    fused.graph.node.insert(1, onnx.helper.make_node("Identity", ["new"], ["h1"]))
    found = fuser.verify(mlp(), fused).first_divergence
    assert (found.node, found.value.name) == ("first", "h1")


@pytest.mark.slow
@pytest.mark.parametrize("layer", [None, "cached", "fresh", "head.proj"])
def test_both_branches_of_a_merged_decoder_are_run_and_traced(layer):
    found = fuser.verify(decoder(), decoder("stock", faults={layer: "scale"}))
    assert found.passed == (layer is None), found.summary
    assert (found.first_divergence and found.first_divergence.node) == layer


def test_an_original_that_loads_only_unoptimized_serves_as_the_reference():
    assert fuser.verify(decoder("qdq"), decoder("stock")).passed


def test_float16_has_its_own_tolerance():
    original = mlp(dtype=np.float16)
    found = fuser.verify(original, mlp("stock", dtype=np.float16))
    assert found.passed and found.tolerance.dtype == "float16"
    assert not fuser.verify(original, mlp("stock", dtype=np.float16, faults={"first": "nibbles"})).passed


def test_the_result_runs_as_deployed_and_the_original_does_not():
    found = fuser.verify(mlp("qdq"), mlp("qdq"))  # onnxruntime fuses the second at load, to int8
    assert found.passed and found.tolerance.accuracy == "int8"
    assert found.outputs[0].relative_error > 1e-3 > 1e-5 > found.outputs_at_exact[0].relative_error
    assert fuser.verify(mlp("qdq"), mlp("stock")).tolerance.accuracy == "exact"


def test_an_original_at_int8_is_compared_at_exact_too():
    found = fuser.verify(mlp("stock", accuracy="int8"), mlp("stock"))
    assert found.passed and found.outputs_at_exact[0].largest_error == 0


def test_given_tolerances_replace_the_defaults():
    wrong = mlp("stock", faults={"third": "scale"})
    assert fuser.verify(mlp(), wrong, rtol=0.5).passed
    assert fuser.verify(mlp(), wrong, atol=10).passed
    assert not fuser.verify(mlp(), mlp("stock", accuracy="int8"), rtol=1e-4).passed
    for bad in (-1, float("nan")):
        with pytest.raises(FuserError, match="rtol must be"):
            fuser.verify(mlp(), wrong, rtol=bad)


def test_paths_protos_and_ir_models_are_taken_and_left_unchanged(tmp_path):
    original, fused = mlp(), ir.from_proto(mlp("stock", accuracy="int8"))
    assert fuser.verify(original, fused).passed
    assert fuser.verify(str(saved(mlp(), tmp_path / "a.onnx")), fused).passed
    assert original == mlp() and fused.graph[0].attributes.get_int("accuracy_level") == 4


def test_external_data_behind_links_is_traced(tmp_path):
    """The Hugging Face cache keeps both files as links into a folder of blobs."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    saved(mlp("stock", faults={"second": "scale"}), blobs / "b.onnx", external=True)
    for number, name in enumerate(["b.onnx", "b.onnx.data"]):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / str(number)))
    assert fuser.verify(mlp(), snapshot / "b.onnx").first_divergence.node == "second"


def test_an_original_with_stale_value_info_is_run_without_it(tmp_path):
    path = saved(stale(mlp()), tmp_path / "stale.onnx")
    found = fuser.verify(path, mlp("stock"))
    assert found.passed and "value_info" in shown(found)
    assert fuser.verify(path, mlp("stock", faults={"third": "scale"})).first_divergence.node == "third"


def test_a_result_that_does_not_load_fails_the_check(tmp_path):
    found = fuser.verify(mlp(), saved(stale(mlp("stock")), tmp_path / "stale.onnx"))
    assert not found.passed and "cannot load" in found.summary and "Failed" in shown(found)


def test_inputs_that_give_only_empty_outputs_do_not_pass():
    with pytest.raises(FuserError, match="every output is empty on the inputs x:0,"):
        fuser.verify(mlp(), mlp("stock", faults={"first": "scale"}), input_shapes={"x": (0, WIDTH)})


def test_an_original_that_does_not_run_is_bad_input():
    model = needs_a_long_input()
    with pytest.raises(FuserError, match=r"x:2,9 \(choose others with --input-shapes") as error:
        fuser.verify(model, model)
    assert "\n" not in str(error.value)
    assert fuser.verify(model, model, input_shapes={"x": (1, 1000)}).passed


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("(float[4] other) { other = Abs(x) }", "is missing"),
        ("(float[1, 4] y) { y = Flatten<axis=0>(x) }", "has the shape [1, 4], not [4]"),
        ("(double[4] y) { y = Cast<to=11>(x) }", "is float64, not float32"),
        ("(float[4] y) { z = Sub(x, x) y = Div(z, z) }", "holds NaN"),
    ],
)
def test_malformed_outputs_fail_whatever_the_tolerance(body, problem):
    original = parsed("(float[4] x) => (float[4] y) { y = Abs(x) }")
    found = fuser.verify(original, parsed(f"(float[4] x) => {body}"), atol=1e30)
    assert not found.passed and found.outputs[0].problem == problem


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bfloat16", "int4", "uint4"])
def test_types_that_numpy_lacks_reach_the_model(kind):
    body = "f = Cast<to=1>(x)" if kind == "bfloat16" else "f = DequantizeLinear(x, s)"
    model = f"""({kind}[3] x) => (bfloat16[3] y) <float s = {{1}}, float k = {{%d}}>
        {{ {body} g = Mul(f, k) y = Cast<to=16>(g) }}"""
    found = fuser.verify(parsed(model % 1), parsed(model % 2), inputs={"x": [1, 2, 7]})
    assert found.outputs[0].largest_error == 7


def test_the_table_keeps_names_as_text():
    model = parsed("(float[4] x) => (float[4] y) { y = Abs(x) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = "[red]y\x1b[2J"
    assert r"[red]y\x1b[2J" in shown(fuser.verify(model, model))


def test_numbered_outputs_share_a_row_that_shows_the_worst():
    def model(last):
        outputs = ", ".join(f"float[4] y{index}" for index in range(10))
        nodes = " ".join(f"y{index} = {last if index == 9 else 'Abs'}(x)" for index in range(10))
        return parsed(f"(float[4] x) => ({outputs}) {{ {nodes} }}")

    text = shown(fuser.verify(model("Abs"), model("Exp")))
    assert "y* (worst of 10)" in text and "output 'y9' is off by" in text
