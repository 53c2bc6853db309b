"""The operators that can read a weight. A new one is a function here and a line in the table."""

from collections.abc import Callable
from typing import NamedTuple

from matchers.graph.dag import Dag
from matchers.lazy.cone import Cone
from matchers.lazy.expr import Shape
from matchers.weights.consumers.einsum import match_einsum
from matchers.weights.consumers.gather import match_gather
from matchers.weights.consumers.matmul import match_conv, match_fused_matmul, match_gemm, match_matmul
from matchers.weights.consumers.use import OUTPUT, Site, Use


class Consumer(NamedTuple):
    match: Callable[[Site, Shape, Dag], Use]
    """Given the weight's shape, says how the node uses it, or raises a Refusal."""
    weight_inputs: tuple[int, ...]
    """Which of the first two inputs may be the weight, the usual one first."""


# By domain and operator.
CONSUMERS = {
    ("", "MatMul"): Consumer(match_matmul, (1, 0)),
    ("", "Gemm"): Consumer(match_gemm, (1, 0)),
    ("com.microsoft", "FusedMatMul"): Consumer(match_fused_matmul, (1, 0)),
    ("", "Einsum"): Consumer(match_einsum, (1, 0)),
    ("", "Conv"): Consumer(match_conv, (1,)),
    ("", "Gather"): Consumer(match_gather, (0,)),
}


def use_of(site: Site, cone: Cone) -> Use:
    shape = cone.lower().shape
    if site.index == OUTPUT:
        raise site.unsupported("the dequantized weight is an output of its graph")
    if not site.is_consumer:
        raise site.unsupported(f"it is read by {site.node.op_type}, as input {site.index}")
    return CONSUMERS[site.node.domain, site.node.op_type].match(site, shape, cone.dag)
