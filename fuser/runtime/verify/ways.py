"""The ways in which a model can be run, and which of them can serve as the reference."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import numpy as np
import onnx
import onnx_ir as ir

from fuser.formats import INT8_LEVEL
from fuser.runtime.engine import UNSHARED, Arrays, Engine, EngineError, Settings, Shared
from fuser.runtime.subjects import Subject
from fuser.runtime.verify.probes import Probes
from fuser.runtime.verify.tolerances import is_product
from fuser.runtime.verify.variants import RANDOM, Variant
from matchers.graph.constants import constant_tensor


class Run(Protocol):
    def __call__(self, feed: Arrays, *, shared: Shared = ...) -> Arrays: ...


# About as much as two honest ways to compute a product differ by.
_NUDGES = {ir.DataType.FLOAT: 2**-19, ir.DataType.FLOAT16: 2**-10, ir.DataType.BFLOAT16: 2**-7}


@dataclass(frozen=True)
class Way:
    form: Literal["path", "copy", "unfused"] = "path"  # which of the Subject's files
    optimize: bool = False
    exact: bool = False  # fused nodes keep their activations in float
    nudged: ir.DataType | None = None  # every product is disturbed in the last bits of this type
    evaluator: bool = False  # onnx.reference runs it, and not onnxruntime


DEPLOYED = Way(optimize=True)


def references(subject: Subject) -> Iterator[tuple[Way, str | None]]:
    """In order of preference, each with what the user should be told."""
    if doubted := next(filter(_is_miscomputed, subject.model.graph.all_nodes()), None):
        cause = f"onnxruntime is known to miscompute the original's node {doubted.name or doubted.op_type!r}"
        yield Way("unfused"), f"{cause}, so its unfused form is the reference"
        yield Way(exact=True), f"{cause}, so the reference is run with float activations"
    yield Way(), None
    refused = "onnxruntime cannot run the original"
    yield Way("copy"), "the original loads only as repaired (such as without its value_info), and was run so"
    yield Way("unfused"), f"{refused}, so its unfused form is the reference"
    yield Way("unfused", evaluator=True), f"{refused}, so onnx.reference ran it"


def _is_miscomputed(node: ir.Node) -> bool:
    """With g_idx it ignores packed zero points. Packing for int8 loses computed scales, and shared halves."""
    if (node.domain, node.op_type) != ("com.microsoft", "MatMulNBits"):
        return False
    _, codes, scales, zeros, groups = (*node.inputs, None, None)[:5]
    if groups is not None:
        return True
    if node.attributes.get_int("accuracy_level") != INT8_LEVEL or not (codes and scales):
        return False
    if constant_tensor(codes) is None:
        return False
    shared = scales.dtype == ir.DataType.FLOAT16 and len(scales.uses()) > 1
    return shared or any(value is not None and constant_tensor(value) is None for value in (scales, zeros))


def load(subject: Subject, way: Way, probes: Probes | None = None) -> Run:
    """The session lives as long as the function that this returns."""
    settings = Settings(optimize=way.optimize, tiled=subject.tiled, exact=way.exact)
    nodes = list(subject.model.graph.all_nodes())
    if not (probes or way.exact or way.nudged or way.evaluator or any(n.op_type in RANDOM for n in nodes)):
        return Engine(getattr(subject, way.form), settings).run
    variant = Variant(getattr(subject, "copy" if way.form == "path" and subject.had_functions else way.form))
    variant.seed()
    if way.exact:
        variant.make_exact()
    if way.nudged:
        products = (node.outputs[0] for node in nodes if is_product(node.op_type))
        dtypes = {value.name or "": subject.shapes.fact(value).dtype for value in products}
        variant.nudge(
            {name: dtype for name, dtype in dtypes.items() if dtype in _NUDGES}, _NUDGES[way.nudged]
        )
    if probes:
        variant.probe(probes)
    if way.evaluator:
        return _evaluator(variant.with_data())
    return Engine(variant.serialized(), replace(settings, data_folder=variant.data_folder)).run


def _evaluator(model: onnx.ModelProto) -> Run:
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.ops import load_op

    # Quantizers write blocks into models of older opsets, and the latest definition includes the earlier.
    blocked = type("DequantizeLinear", (load_op("", "DequantizeLinear"),), {"op_domain": ""})
    old = any(entry.domain == "" and entry.version < 21 for entry in model.opset_import)
    inputs, outputs = ([value.name for value in side] for side in (model.graph.input, model.graph.output))

    def run(feed: Arrays, *, shared: Shared = UNSHARED) -> Arrays:
        if shared:
            raise EngineError("onnx.reference cannot write into the buffer of an input")
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                evaluator = ReferenceEvaluator(model, new_ops=[blocked] * old)
                results = evaluator.run(None, {name: feed[name] for name in inputs if name in feed})
        except Exception as error:  # each operator raises what numpy does
            raise EngineError(
                f"onnx.reference cannot run it: {' '.join(str(error).split())[:400]}"
            ) from error
        arrays = (np.asarray(each) if isinstance(each, np.generic) else each for each in results)
        return dict(zip(outputs, arrays, strict=True))

    return run
