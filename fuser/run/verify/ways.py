"""The ways in which a model can be run, and which of them can serve as the reference."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import onnx_ir as ir

from fuser.formats import INT8_LEVEL
from fuser.run.engine import UNSHARED, Arrays, Engine, Settings, Shared
from fuser.run.isolation import borrowed
from fuser.run.limits import Limits, Metered
from fuser.run.subjects import Subject
from fuser.run.verify.evaluator import Evaluator
from fuser.run.verify.probes import Probes
from fuser.run.verify.tolerances import is_product
from fuser.run.verify.unspecified import loose_nodes
from fuser.run.verify.variants import RANDOM, Variant
from matchers.graph.constants import constant_tensor


class Run(Protocol):
    def __call__(self, feed: Arrays, names: Sequence[str] | None = ..., shared: Shared = ...) -> Arrays: ...


# About as much as two honest ways to compute a product differ by.
_NUDGES = {ir.DataType.FLOAT: 2**-19, ir.DataType.FLOAT16: 2**-10, ir.DataType.BFLOAT16: 2**-7}


@dataclass(frozen=True)
class Way:
    form: Literal["path", "copy", "unfused"] = "path"  # which of the Subject's files
    optimize: bool = False
    exact: bool = False  # fused nodes keep their activations in float
    nudged: ir.DataType | None = None  # every product is disturbed in the last bits of this type
    draw: int = 0  # each disturbs them otherwise
    evaluator: bool = False  # onnx.reference runs it, and not onnxruntime
    filler: float | None = None  # it stands wherever an operator leaves a value unspecified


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


@contextmanager
def load(subject: Subject, way: Way, limits: Limits, probes: Probes | None = None) -> Iterator[Run]:
    """In a process of its own."""
    with borrowed(limits) as child:
        child.hold(Metered, limits, *_engine(subject, way, probes))
        yield lambda feed, names=None, shared=UNSHARED: child.call("run", feed, names, dict(shared))


def _engine(subject: Subject, way: Way, probes: Probes | None) -> tuple[Any, ...]:
    """Its class, and the arguments of that."""
    settings = Settings(optimize=way.optimize, tiled=subject.tiled, exact=way.exact)
    nodes = list(subject.model.graph.all_nodes())
    if not (probes or way != Way(way.form, way.optimize) or any(node.op_type in RANDOM for node in nodes)):
        return Engine, getattr(subject, way.form), settings
    variant = Variant(getattr(subject, "copy" if way.form == "path" and subject.had_functions else way.form))
    variant.seed()
    if way.exact:
        variant.make_exact()
    if way.nudged:
        products = (node.outputs[0] for node in nodes if is_product(node.op_type))
        dtypes = {value.name or "": subject.shapes.fact(value).dtype for value in products}
        variant.nudge(
            {name: dtype for name, dtype in dtypes.items() if dtype in _NUDGES}, _NUDGES[way.nudged], way.draw
        )
    if way.filler is not None:
        outputs = (value for node in loose_nodes(subject.model) for value in node.outputs)
        dtypes = {value.name or "": subject.shapes.fact(value).dtype or value.dtype for value in outputs}
        variant.fill_unspecified({name: dtype for name, dtype in dtypes.items() if dtype}, way.filler)
    if probes:
        variant.probe(probes)
    if way.evaluator:
        return Evaluator, variant.serialized(), variant.data_folder
    return Engine, variant.serialized(), replace(settings, data_folder=variant.data_folder)
