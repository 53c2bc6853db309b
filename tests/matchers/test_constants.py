"""Small constants are remembered from one question to the next."""

import numpy as np
import onnx_ir as ir

from matchers.graph.dag import Dag
from matchers.lazy.cone import constant_array
from tests.graphs import Graph


def test_one_remembered_output_does_not_hide_the_others():
    g = Graph()
    first, second = g.Split(np.arange(6, dtype=np.float32), outputs=2, num_outputs=2)
    model = ir.from_proto(g.case(g.Neg(first), g.Sub(second, first), g.Mystery(first, domain="other")).model)
    dag = Dag(model, {})
    negated, difference, unknown = (constant_array(dag, value, most=3) for value in model.graph.outputs)
    assert (negated.tolist(), difference.tolist(), unknown) == ([0, -1, -2], [3, 3, 3], None)
    assert constant_array(dag, model.graph.outputs[0], most=2) is None
