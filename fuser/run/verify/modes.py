"""The modes in which a model can be run, and which of them can serve as the reference."""

import os
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnx_ir as ir

from fuser.formats import DOMAIN, INT8_LEVEL
from fuser.io.proto.walks import named_tensors, scopes_within
from fuser.layers.experts.stock.reading import may_clear_its_input
from fuser.run.engine import UNSHARED, Arrays, Engine, EngineError, SessionSettings, Shared
from fuser.run.isolation import Limits, Metered, borrowed
from fuser.run.measured import MeasuredModel
from fuser.run.verify.comparing import has_no_exact_mode, sums_products
from fuser.run.verify.taps import Taps
from fuser.run.verify.unspecified import Change, fillings, underspecified_nodes
from fuser.targets.versions import installed_release
from matchers.graph.constants import constant_tensor
from matchers.graph.ops import RANDOM

Run = Callable[..., Arrays]
"""As `Engine.run`."""

# About as much as two honest ways to compute a product differ by.
_NUDGES = {ir.DataType.FLOAT: 2**-19, ir.DataType.FLOAT16: 2**-10, ir.DataType.BFLOAT16: 2**-7}
_NUDGES[ir.DataType.INT8] = _NUDGES[ir.DataType.BFLOAT16]  # of a cache, which has as many bits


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
        return node.op_type == "MoE" and may_clear_its_input(node, installed_release())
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
    """Its class, and the arguments of that. A model that is altered leaves its external data where it is."""
    settings = SessionSettings(optimize=mode.optimize, tiled=measured.tiled, exact=mode.exact)
    nodes = list(measured.model.graph.all_nodes())
    if mode.exact and any(map(has_no_exact_mode, nodes)):
        mode = replace(mode, form="unfused")
    if not (
        taps or mode != RunMode(mode.form, mode.optimize) or any(node.op_type in RANDOM for node in nodes)
    ):
        return Engine, getattr(measured, mode.form), settings
    path = getattr(measured, "copy" if mode.form == "path" and measured.had_functions else mode.form)
    model = onnx.load(path, format="protobuf", load_external_data=False)
    data_folder = _locate_data(model.graph, path.parent)
    for scope in scopes_within(model.graph):
        for each in scope.node:
            _set_attributes(each, exact=mode.exact)
    if mode.nudged:
        products = (node.outputs[0] for node in nodes if sums_products(node.op_type))
        nudges = partial(_nudges, share=_NUDGES[mode.nudged], draw=mode.draw)
        _append(model.graph, nudges, {x.name: measured.dtype(x) for x in products})
    if mode.filler is not None:
        outputs = (value for node in underspecified_nodes(measured.model) for value in node.outputs)
        _append(
            model.graph, partial(fillings, filler=mode.filler), {x.name: measured.dtype(x) for x in outputs}
        )
    if taps:
        taps.add_to(model.graph)
    if mode.evaluator:
        return Evaluator, model.SerializeToString(), data_folder
    return Engine, model.SerializeToString(), replace(settings, data_folder=data_folder)


def _set_attributes(node: onnx.NodeProto, *, exact: bool) -> None:
    """A random operator draws the same numbers in every model. An `exact` node keeps float activations."""
    if node.op_type in RANDOM and all(attribute.name != "seed" for attribute in node.attribute):
        number = float(zlib.crc32(node.output[0].encode()) % 65536)
        node.attribute.append(onnx.helper.make_attribute("seed", number))
    for attribute in node.attribute if exact else ():
        if (attribute.name, attribute.i) == ("accuracy_level", INT8_LEVEL):
            attribute.i = 0
        elif node.domain == DOMAIN and attribute.name.endswith("accuracy"):
            attribute.s = b"exact"


def _append(
    graph: onnx.GraphProto,
    changes: Callable[[onnx.NodeProto], list[Change]],
    dtypes: Mapping[str | None, Any],
) -> None:
    """Change the float outputs that `dtypes` names, in float32 and before anything reads them."""
    for scope in scopes_within(graph):
        for index, node in reversed(list(enumerate(scope.node))):
            for slot, text, source in changes(node):
                if slot >= len(node.output) or dtypes.get(name := node.output[slot]) not in _NUDGES:
                    continue
                node.output[slot], outside = f"{name}.fuser.given", {"source": source, "result": name}
                body = f"own = Cast<to=1>(given) {text} result = Cast<to={int(dtypes[name])}>(changed)"
                for new in reversed(onnx.parser.parse_graph(f"g () => () {{ {body} }}").node):
                    for names in (new.input, new.output):
                        names[:] = [outside.get(value, f"{name}.fuser.{value}") for value in names]
                    scope.node.insert(index + 1, new)


def _locate_data(graph: onnx.GraphProto, folder: Path) -> Path | None:
    """Follow links, as in the Hugging Face cache: for a model in memory onnxruntime refuses them."""
    tensors = (each for scope in scopes_within(graph) for _, each in named_tensors(scope))
    entries = [entry for tensor in tensors for entry in tensor.external_data if entry.key == "location"]
    real = {location: (folder / location).resolve() for location in {entry.value for entry in entries}}
    if not real:
        return None
    base = Path(os.path.commonpath([path.parent for path in real.values()]))
    for entry in entries:
        entry.value = real[entry.value].relative_to(base).as_posix()
    return base


def _nudges(node: onnx.NodeProto, share: float, draw: int) -> list[Change]:
    """Moves each entry of a product by up to this share, as other rounding would. A sine serves as noise."""
    text = f"""
        rate = Constant<value=float{{{1e5 * (1 + draw)}}}>()  share = Constant<value=float{{{share}}}>()
        angle = Mul(own, rate)  noise = Sin(angle)  size = Mul(own, share)  change = Mul(size, noise)
        changed = Add(own, change)"""
    # An If may give its output the name that a product in its branch has.
    return [(0, text, "")] if sums_products(node.op_type) else []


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
