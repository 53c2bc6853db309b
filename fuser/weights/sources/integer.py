"""The weights that run on a runtime's own integer kernels. They are kept, so they give only a report."""

from collections import Counter
from dataclasses import replace

import onnx_ir as ir

from fuser.results.report import WeightReport
from fuser.storage.tensors import stored_size
from fuser.weights.reporting import as_found, chain_steps, codes_of
from matchers.graph.constants import stored_tensor
from matchers.graph.dag import Dag
from matchers.graph.scopes import all_nodes
from matchers.lazy.cone import Cone
from matchers.weights.integer_kernels import IntegerWeight, integer_weights

_SATURATES = (
    "on x86 processors without VNNI (AVX2 only), onnxruntime's 16-bit sums can saturate on {share} of this "
    "weight's pairs of values, and the results are then wrong; {remedy}"
)
_FOR_SIGNED = "quantize with reduce_range=True, or to uint8 weights"
_FOR_UNSIGNED = "quantize the activations to uint8 too"


def integer_reports(dag: Dag, *, on_x86: bool) -> dict[ir.Node, list[WeightReport]]:
    """With `on_x86`, the values are read, to warn of those on which onnxruntime can overflow there."""
    weights = [weight for node in all_nodes(dag.model) for weight in integer_weights(dag, node)]
    stored = [codes_of(Cone(dag, weight.codes)) for weight in weights]
    readers = Counter(stored)
    found: dict[ir.Node, list[WeightReport]] = {}
    for weight, codes in zip(weights, stored, strict=True):
        tensor = stored_tensor(codes)
        size = 0 if tensor is None else stored_size(tensor) // readers[codes]
        report = _integer_report(dag, weight, on_x86)
        report = replace(report, bytes_before=size, bytes_after=size, shared=readers[codes] > 1)
        found.setdefault(weight.node, []).append(report)
    return found


def _integer_report(dag: Dag, weight: IntegerWeight, on_x86: bool) -> WeightReport:
    node, cone, shape = weight.node, Cone(dag, weight.codes), dag.shape(weight.codes)
    k, n = weight.matrix(shape.numpy()) if shape is not None and shape.is_static() else (None, None)
    warnings = []
    if on_x86 and (share := weight.saturating_share(cone)):
        remedy = _FOR_SIGNED if dag.dtype(weight.codes) == ir.DataType.INT8 else _FOR_UNSIGNED
        warnings.append(_SATURATES.format(share=f"{max(100 * share, 0.001):.2g}%", remedy=remedy))
    found = as_found(chain_steps(cone, node), k=k, n=n, bits=weight.bits, warnings=tuple(warnings))
    return replace(found, status="kept", integer_kernel=True)
