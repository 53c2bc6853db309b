import onnx
import onnx_ir as ir

from matchers.graph.dag import Dag
from matchers.graph.regions import Region


def region_of(body, inside, outputs, graph_outputs="y"):
    """Nodes are named by their first output, which is one letter."""
    declared = ", ".join(f"float[2] {name}" for name in graph_outputs)
    text = f'<ir_version: 10, opset_import: ["": 17]> g (float[2] x, float[2] w) => ({declared}) {{ {body} }}'
    model = ir.from_proto(onnx.parser.parse_model(text))
    dag, nodes = Dag(model, {}), {node.outputs[0].name: node for node in model.graph}
    return Region.of(dag, [nodes[x] for x in inside], [nodes[x].outputs[0] for x in outputs]), dag


def names(values):
    return "".join(value.name for value in values)


def test_a_region_holds_only_what_its_outputs_need_in_running_order():
    region, _ = region_of("a = Neg(x) b = Abs(a) c = Mul(a, w) y = Add(c, x)", "ybca", "y")
    assert (names(region.values), names(region.inputs)) == ("acy", "xw")


def test_a_node_that_reaches_the_output_only_from_outside_is_dropped():
    region, _ = region_of("a = Neg(x) b = Abs(a) y = Exp(b)", "ay", "y")
    assert (names(region.values), names(region.inputs)) == ("y", "b")


def test_a_value_escapes_to_a_reader_outside_unless_its_node_is_shared():
    region, _ = region_of("a = Neg(x) b = Abs(a) y = Add(a, b)", "ab", "b")
    assert region.escape().name == "a"
    assert region.escape(shared=region.nodes[:1]) is None


def test_a_value_escapes_as_an_output_of_the_graph():
    assert region_of("a = Neg(x) y = Abs(a)", "ay", "y", "ya")[0].escape().name == "a"


def test_a_value_escapes_into_a_branch():
    branch = "g () => (float[2] r) { r = Exp(a) }"
    body = f"a = Neg(x) b = Abs(a) y = If<then_branch = {branch}, else_branch = {branch}>(b)"
    assert region_of(body, "ab", "b")[0].escape().name == "a"


def test_outputs_and_values_read_for_their_shape_do_not_escape():
    body = "a = Neg(x) b = Abs(a) s = Shape(a) y = Reshape(b, s)"
    assert region_of(body, "ab", "b")[0].escape() is None


def test_a_path_from_an_output_back_into_the_region_is_a_cycle():
    region, dag = region_of("a = Neg(x) b = Abs(a) c = Exp(b) y = Add(a, c)", "ay", "ya")
    assert region.makes_cycle(dag)


def test_a_path_through_a_shape_or_one_that_stays_outside_is_no_cycle():
    region, dag = region_of("a = Neg(x) b = Abs(a) s = Shape(a) c = Expand(w, s) y = Add(a, c)", "ay", "ya")
    assert not region.makes_cycle(dag)
