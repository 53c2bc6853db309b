"""`verify` passes nothing that differs, blames nothing that is right, and says when it cannot tell."""

import contextlib

import numpy as np
import pytest
from onnx import helper

import fuser
from fuser import CheckError, FuserError
from fuser.cli import main
from fuser.probing.model_builder import model_of
from fuser.run.verify import verification
from tests.run.builders import WIDTH, Layers, mlp, parsed, saved


def around(nodes, form="chain", inputs="", outputs="float[?, ?] y", constants="", n=WIDTH, **options):
    """A model whose `nodes` go on from `p`, the product of its input `x` with a 4-bit weight."""
    model = parsed(f"(float[m, {WIDTH}] x {inputs}) => ({outputs}) {constants} {{ {nodes} }}")
    layers = Layers(form, **options)
    layers.product("first", "x", "p", n)
    graph = model.graph
    return model_of(
        [*layers.nodes, *graph.node], graph.input, graph.output, [*graph.initializer, *layers.initializers()]
    )


WRONG = {"form": "stock", "faults": {"first": "scale"}}
ROUNDED = {"form": "stock", "faults": {"first": "last bit"}}
CHAOS = {"nodes": "fast = Mul(p, rate) y = Sin(fast)", "constants": "<float rate = {1e5}>"}


@pytest.mark.slow
@pytest.mark.parametrize("fill", [-1e9, -65504, -1e4, -100])
@pytest.mark.parametrize("masked", [1, 40])
def test_masked_entries_do_not_set_the_scale(fill, masked):
    keep = ", ".join(str(int(index < WIDTH - masked)) for index in range(WIDTH))
    layer = {
        "nodes": "y = Where(keep, p, fill)",
        "constants": f"<bool[64] keep = {{{keep}}}, float fill = {{{fill}}}>",
    }
    assert fuser.verify(around(**layer), around(**layer, form="stock")).passed
    assert not fuser.verify(around(**layer), around(**layer, **WRONG), rtol=0.005).passed


def test_an_added_mask_does_not_set_the_scale():
    bias = ", ".join(str(-1e4 * (index > 20)) for index in range(WIDTH))
    layer = {"nodes": "y = Add(p, bias)", "constants": f"<float[64] bias = {{{bias}}}>"}
    assert fuser.verify(around(**layer), around(**layer, form="stock")).passed
    assert not fuser.verify(around(**layer), around(**layer, **WRONG)).passed


def test_switches_are_tried_independently():
    def model(op):
        return around(f"c = Xor(a, b) n = {op}(p) y = Where(c, n, p)", inputs=", bool a, bool b")

    assert not fuser.verify(model("Identity"), model("Neg")).passed


@pytest.mark.slow
@pytest.mark.parametrize("nodes", ["y = Sub(p, p)", "z = Sub(p, p) y = Div(z, z)"])
def test_constant_outputs_prove_nothing(nodes):
    found = fuser.verify(around(nodes), around(nodes, **WRONG))
    assert (found.passed, found.inconclusive, found.matches_node_by_node) == (False, True, False)
    assert "proves nothing" in found.summary
    assert fuser.verify(around(nodes), around(nodes)).passed


def test_nan_in_the_original_is_not_compared_but_the_rest_is():
    found = fuser.verify(around("a = Add(p, p) y = Log(a)"), around("a = Add(p, p) b = Abs(a) y = Log(b)"))
    assert found.passed and "NaN" in found.notes[0]
    assert not fuser.verify(around("y = Log(p)"), around("y = Log(p)", **WRONG)).passed


def test_a_chaotic_original_is_inconclusive_and_a_wrong_weight_in_it_still_fails():
    found = fuser.verify(around(**CHAOS), around(**CHAOS, **ROUNDED))
    assert (found.passed, found.inconclusive, found.matches_node_by_node) == (False, True, True)
    wrong = fuser.verify(around(**CHAOS), around(**CHAOS, **WRONG))
    assert (wrong.passed, wrong.inconclusive, wrong.first_divergence.node) == (False, False, "first")
    assert fuser.verify(around(**CHAOS, form="qdq"), around(**CHAOS, form="qdq")).passed


def test_a_change_outside_the_fused_nodes_of_a_chaotic_model_does_not_match_node_by_node():
    other = around(**CHAOS | {"nodes": "fast = Mul(p, rate) y = Cos(fast)"}, form="stock")
    found = fuser.verify(around(**CHAOS), other)
    assert not found.passed and not found.matches_node_by_node


def test_a_given_tolerance_is_a_requirement():
    found = fuser.verify(around(**CHAOS), around(**CHAOS, **ROUNDED), rtol=1e-4)
    assert not found.passed and not found.inconclusive and "the original's own" in found.notes[0]


def test_check_writes_an_inconclusive_result_with_a_warning_and_verify_exits_with_1(tmp_path, capsys):
    paths = [str(saved(around(**CHAOS), tmp_path / "a.onnx")), str(tmp_path / "b.onnx")]
    assert main(["fuse", *paths, "--check", "--accuracy", "int8"]) == 0
    assert "inconclusive, so try the result on real inputs" in capsys.readouterr().out
    assert main(["verify", *paths]) == 1
    assert "Inconclusive" in capsys.readouterr().out


def test_check_writes_nothing_if_the_nodes_do_not_match(tmp_path, monkeypatch):
    other = around(**CHAOS | {"nodes": "fast = Mul(p, rate) y = Cos(fast)"})
    verify = verification.verify_on
    monkeypatch.setattr(
        verification, "verify_on", lambda *given, **rest: verify(given[0], other, given[2], **rest)
    )
    with pytest.raises(CheckError, match="was inconclusive, so nothing was written"):
        fuser.fuse(around(**CHAOS), tmp_path / "b.onnx", check=True)
    assert not list(tmp_path.iterdir())


def test_indices_are_judged_without_rounding():
    layer = {"nodes": "v, y = TopK(p, k)", "constants": "<int64[1] k = {20}>", "n": 1000}
    layer["outputs"] = "float[?, ?] v, int64[?, ?] y"
    found = fuser.verify(around(**layer), around(**layer, form="stock", accuracy="int8"))
    assert found.passed and "with rounded activations" in found.notes[0]
    wrong = around(**layer, form="stock", accuracy="int8", faults={"first": "nibbles"})
    assert not fuser.verify(around(**layer), wrong).passed


def test_random_operators_draw_the_same_numbers_in_both_models():
    nodes = "noise = RandomNormalLike(p) y = Add(p, noise)"
    assert fuser.verify(around(nodes), around(nodes, form="stock")).passed
    assert not fuser.verify(around(nodes), around(nodes, **WRONG)).passed


def test_a_node_in_a_function_is_switched_to_float_activations():
    model = around("y = Identity(p)", form="stock", accuracy="int8")
    node = model.graph.node[0]
    model.functions.append(helper.make_function("local", "F", node.input, ["p"], [node], model.opset_import))
    node.CopyFrom(helper.make_node("F", list(node.input), ["p"], domain="local"))
    model.opset_import.append(helper.make_opsetid("local", 1))
    found = fuser.verify(model, around("y = Identity(p)"))
    assert found.passed and found.outputs_at_exact[0].relative_error < 1e-5


def test_an_original_that_onnxruntime_miscomputes_is_unfused_for_the_reference():
    """Packing for int8 activations loses scales that a node computes."""
    model = around("y = Identity(p)", form="stock", accuracy="int8")
    model.graph.node.insert(0, helper.make_node("Abs", ["first.scales"], ["computed"]))
    model.graph.node[1].input[2] = "computed"
    found = fuser.verify(model, around("y = Identity(p)"))
    assert found.passed and "known to miscompute" in found.notes[0]
    assert not fuser.verify(model, around("y = Identity(p)", **WRONG)).passed


@pytest.mark.slow
def test_an_original_that_onnxruntime_refuses_is_run_by_onnx_reference():
    old = mlp("qdq")
    old.opset_import[0].version = 17  # it has no blocks
    found = fuser.verify(old, mlp("stock"))
    assert found.passed and "onnx.reference" in found.notes[0]
    assert fuser.verify(old, mlp("stock", faults={"second": "scale"})).first_divergence.node == "second"
    assert fuser.verify(old, old).passed


def test_inputs_that_only_the_result_refuses_fail_it_and_those_that_the_original_refuses_do_not():
    free = parsed("(float[n, 4] x) => (float[?, 4] y) { y = Abs(x) }")
    picky = parsed("""(float[n, 4] x) => (float[?, 4] y) <int64[1] places = {0}>
        { n = Shape<end=1>(x) a = Abs(x) one = Constant<value_ints=[1]>() last = Sub(n, one)
          row = Gather(places, last) zeros = Cast<to=1>(row) y = Add(a, zeros) }""")
    assert "unusable: on the inputs x:2,4" in fuser.verify(free, picky).summary
    found = fuser.verify(picky, free)
    assert found.passed and "left out the inputs x:2,4" in found.notes[0]


@pytest.mark.slow
def test_a_damaged_archive_is_bad_input(tmp_path):
    path = tmp_path / "inputs.npz"
    np.savez_compressed(path, x=np.random.default_rng(0).random((2, WIDTH)))
    whole = path.read_bytes()
    for start in range(0, len(whole), 23):
        path.write_bytes(whole[:start] + b"\xff" * 10 + whole[start + 10 :])
        with contextlib.suppress(FuserError):  # some of the header is never read
            assert fuser.verify(mlp(), mlp(), inputs=path).passed
    path.write_bytes(whole[:55] + b"\xff" * 10 + whole[65:])
    with pytest.raises(FuserError, match=r"not an \.npz file"):
        fuser.verify(mlp(), mlp(), inputs=path)


@pytest.mark.slow
def test_a_few_chaotic_rows_pass_if_every_node_matches():
    layer = {
        "nodes": "fast = Mul(p, rate) s = Sin(fast) "
        "a = Slice(s, n0, n1) b = Slice(p, n1, end) y = Concat<axis=0>(a, b)",
        "constants": "<float rate = {1e5}, int64[1] n0 = {0}, int64[1] n1 = {1}, int64[1] end = {99}>",
    }
    shapes = {"input_shapes": {"x": (16, WIDTH)}}
    found = fuser.verify(around(**layer), around(**layer, **ROUNDED), **shapes)
    assert found.passed and found.matches_node_by_node and "a few rows" in found.notes[0]
    other = around(**layer | {"nodes": layer["nodes"].replace("Sin", "Cos")}, form="stock")
    assert not fuser.verify(around(**layer), other, **shapes).passed


def test_a_chaotic_branch_whose_output_is_named_as_the_models_is_inconclusive():
    """Optimizing changes nothing here, so only disturbing the product shows how unsteady it is."""

    def merged(factor):
        branch = f"""() => (float[?, ?] y) {{ rate = Constant<value_float={factor}>()  p = MatMul(x, x)
            fast = Mul(p, rate)  s = Sin(fast)  y = MatMul(s, x) }}"""
        return parsed(f"""(float[8, 8] x, bool on) => (float[?, ?] y)
            {{ y = If<then_branch = a {branch}, else_branch = b {branch}>(on) }}""")

    assert fuser.verify(merged(100000.0), merged(100000.01)).inconclusive
