"""The modes in which a model can be run, and which of them can serve as the reference."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import onnx
import onnx_ir as ir

from fuser.formats import INT8_LEVEL
from fuser.run.engine import UNSHARED, Arrays, Engine, EngineError, SessionSettings, Shared
from fuser.run.isolation import borrowed
from fuser.run.limits import Limits, Metered
from fuser.run.measured import MeasuredModel
from fuser.run.verify.altering import AlteredModel, Appendix, Taps
from fuser.run.verify.tolerances import sums_products
from fuser.run.verify.unspecified import fillings, underspecified_nodes
from matchers.graph.constants import constant_tensor
from matchers.graph.ops import RANDOM


class Run(Protocol):
    def __call__(self, feed: Arrays, names: Sequence[str] | None = ..., shared: Shared = ...) -> Arrays: ...


# About as much as two honest ways to compute a product differ by.
_NUDGES = {ir.DataType.FLOAT: 2**-19, ir.DataType.FLOAT16: 2**-10, ir.DataType.BFLOAT16: 2**-7}


@dataclass(frozen=True)
class RunMode:
    form: Literal["path", "copy", "unfused"] = "path"  # which of the MeasuredModel's files
    optimize: bool = False
    exact: bool = False  # fused nodes keep their activations in float
    nudged: ir.DataType | None = None  # every product is disturbed in the last bits of this type
    draw: int = 0  # each disturbs them otherwise
    evaluator: bool = False  # onnx.reference runs it, and not onnxruntime
    filler: float | None = None  # it stands wherever an operator leaves a value unspecified


DEPLOYED = RunMode(optimize=True)


def references(measured: MeasuredModel) -> Iterator[tuple[RunMode, str | None]]:
    """In order of preference, each with what the user should be told."""
    if doubted := next(filter(_is_miscomputed, measured.model.graph.all_nodes()), None):
        cause = f"onnxruntime is known to miscompute the original's node {doubted.name or doubted.op_type!r}"
        yield RunMode("unfused"), f"{cause}, so its unfused form is the reference"
        yield RunMode(exact=True), f"{cause}, so the reference is run with float activations"
    yield RunMode(), None
    refused = "onnxruntime cannot run the original"
    yield (
        RunMode("copy"),
        "the original loads only as repaired (such as without its value_info), and was run so",
    )
    yield RunMode("unfused"), f"{refused}, so its unfused form is the reference"
    yield RunMode("unfused", evaluator=True), f"{refused}, so onnx.reference ran it"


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


@contextmanager
def load(measured: MeasuredModel, mode: RunMode, limits: Limits, taps: Taps | None = None) -> Iterator[Run]:
    """In a process of its own."""
    with borrowed(limits) as child:
        child.hold(Metered, limits, *_engine(measured, mode, taps))
        yield lambda feed, names=None, shared=UNSHARED: child.call("run", feed, names, dict(shared))


def _engine(measured: MeasuredModel, mode: RunMode, taps: Taps | None) -> tuple[Any, ...]:
    """Its class, and the arguments of that."""
    settings = SessionSettings(optimize=mode.optimize, tiled=measured.tiled, exact=mode.exact)
    nodes = list(measured.model.graph.all_nodes())
    if not (
        taps or mode != RunMode(mode.form, mode.optimize) or any(node.op_type in RANDOM for node in nodes)
    ):
        return Engine, getattr(measured, mode.form), settings
    altered = AlteredModel(
        getattr(measured, "copy" if mode.form == "path" and measured.had_functions else mode.form)
    )
    altered.seed()
    if mode.exact:
        altered.make_exact()
    if mode.nudged:
        products = _float_types(measured, (node.outputs[0] for node in nodes if sums_products(node.op_type)))
        altered.append(partial(_nudges, share=_NUDGES[mode.nudged], draw=mode.draw), products)
    if mode.filler is not None:
        outputs = (value for node in underspecified_nodes(measured.model) for value in node.outputs)
        altered.append(partial(fillings, filler=mode.filler), _float_types(measured, outputs))
    if taps:
        altered.tap(taps)
    if mode.evaluator:
        return Evaluator, altered.serialized(), altered.data_folder
    return Engine, altered.serialized(), replace(settings, data_folder=altered.data_folder)


def _float_types(measured: MeasuredModel, values: Iterable[ir.Value]) -> dict[str, int]:
    dtypes = {value.name or "": measured.shapes.fact(value).dtype or value.dtype for value in values}
    return {name: dtype for name, dtype in dtypes.items() if dtype in _NUDGES}


def _nudges(node: onnx.NodeProto, share: float, draw: int) -> list[Appendix]:
    """Moves each entry of a product by up to this share, as other rounding would. A sine serves as noise."""
    text = f"""
        rate = Constant<value=float{{{1e5 * (1 + draw)}}}>()  share = Constant<value=float{{{share}}}>()
        angle = Mul(own, rate)  noise = Sin(angle)  size = Mul(own, share)  change = Mul(size, noise)
        changed = Add(own, change)"""
    # An If may give its output the name that a product in its branch has.
    return [Appendix(0, text)] if sums_products(node.op_type) else []


class Evaluator:
    """onnx.reference, for an original that onnxruntime cannot load. It is run as an Engine is."""

    def __init__(self, model: bytes, data_folder: Path | None) -> None:
        from onnx.reference.ops import load_op  # it is slow to import

        self._model = onnx.load_from_string(model)
        if data_folder:
            onnx.load_external_data_for_model(self._model, str(data_folder))
        # Quantizers write blocks into models of older opsets, and the latest definition includes the earlier.
        blocked = type("DequantizeLinear", (load_op("", "DequantizeLinear"),), {"op_domain": ""})
        old = any(entry.domain == "" and entry.version < 21 for entry in self._model.opset_import)
        self._operators = [blocked] * old

    def run(self, feed: Arrays, names: list[str] | None, shared: Shared) -> Arrays:
        from onnx.reference import ReferenceEvaluator

        if shared:
            raise EngineError("onnx.reference cannot write into the buffer of an input")
        graph = self._model.graph
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                evaluator = ReferenceEvaluator(self._model, new_ops=self._operators)
                results = evaluator.run(names, {x.name: feed[x.name] for x in graph.input if x.name in feed})
        except Exception as error:  # each operator raises what numpy does
            raise EngineError(
                f"onnx.reference cannot run it: {' '.join(str(error).split())[:400]}"
            ) from error
        arrays = (np.asarray(each) if isinstance(each, np.generic) else each for each in results)
        return dict(zip(names or (value.name for value in graph.output), arrays, strict=True))
