"""What one run of the finished model reads and computes, as far as its graph says."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

import onnx_ir as ir

from fuser.contracts.outcomes import Cache, Folded, Kernel, PassResult
from fuser.formats import LAST_LOGITS
from fuser.operators.lowbit.packed import DTYPE_NAMES
from fuser.passes.accounting.ledger import Entry
from fuser.results.report import WeightReport
from fuser.targets import Form
from fuser.weights.floats.rounding import BLOCK
from matchers.graph.dag import Dag
from matchers.graph.scopes import all_nodes
from matchers.weights.consumers import CONSUMERS

TOKENS = 128
"""An encoder whose length is open is taken to read this many at once."""
# A picture's open sides are taken to be this long at every Conv.
_SIDE = 32
# Such a node that stays makes its float matrix anew on every run, as an exact 8-bit MatMulNBits does.
_EXPANDED = 14.5
# MatMulBnb4 does so too, but faster: see benchmarks/codebooks.py.
_BNB4 = 3.5
_INTEGER = 0.32


@dataclass(frozen=True)
class Product:
    elements: int
    columns: int | None
    rows: int
    cost: float
    """At one row, where a float32 MatMul takes 1."""
    kernel: Kernel | None = None
    """None where no low-bit operator of ours or of the target's runs it."""
    quantizable: Form | None = None
    """Of a float matrix, the form that `--quantize int4` would give it."""
    overridable: Form | None = None
    """Of a chain that was left for that, the form that `--freeze-initializers` would give it."""
    codebook: Form | None = None
    """Of a codebook that the target expands on every run, the form that `--target fuser` would give it."""
    folded: Folded | None = None


@dataclass(frozen=True)
class Workload:
    products: tuple[Product, ...]
    nodes: int
    attentions: int
    """Those that one node computes, or could."""
    is_decoder: bool
    cache: Cache | None
    vocabulary: int | None
    """Of a decoder that gives the logits of every position."""
    quantizable: tuple[tuple[int, int, int], ...]
    """Of each float matrix that `--quantize` takes: its bytes, its elements, and its bits under int4."""


def workload(
    dag: Dag,
    findings: PassResult,
    integers: Mapping[ir.Node, Sequence[WeightReport]],
    entries: Sequence[Entry],
) -> Workload:
    logits = next((dag.shape(value) for value in dag.model.graph.outputs if value.name == "logits"), None)
    vocabulary = (
        logits[-1] if logits is not None and len(logits) == 3 and isinstance(logits[-1], int) else None
    )
    products = [_low_bit(weight, None, _INTEGER) for weights in integers.values() for weight in weights]
    for outcome in findings.weights:
        report, kernel = outcome.report, outcome.kernel
        if "Gather" in report.consumer or outcome.nodes[0] in integers:
            continue
        if any(node.op_type == "MatMulBnb4" for node in outcome.nodes):
            products.append(_low_bit(report, None, _BNB4))
            continue
        ops = {step.op for step in report.chain} | {node.op_type for node in outcome.nodes}
        expands = _is_overridable(report) or "DequantizeLinear" in ops
        products.append(_low_bit(report, kernel, kernel.cost if kernel else _EXPANDED if expands else 1.0))
    quantizable = []
    widths = {id(tensor): bits for tensor, bits in sorted(findings.quantizable, key=lambda each: each[1])}
    folded = {id(each.tensor): each for each in findings.folded if each.form.op == "matmul"}
    for entry in entries:
        if entry.kind in ("float", "in_operators") and not any(
            node in integers for node in entry.readers.values()
        ):
            form = _quantized(entry, bits) if (bits := widths.get(id(entry.tensor))) else None
            products += _floats(dag, entry, form, folded.get(id(entry.tensor)))
            quantizable += [(entry.tensor.nbytes, entry.tensor.size, form.bits)] if form else []
    attentions = [each.report for each in findings.layers.values() if each.report.kind == "attention"]
    is_decoder = findings.cache is not None or any("past" in (x.name or "") for x in dag.model.graph.inputs)
    if attentions and not is_decoder:
        products = [replace(each, rows=each.rows if each.rows > 1 else TOKENS) for each in products]
    can_cut = is_decoder and dag.opset >= 10 and LAST_LOGITS not in dag.model.metadata_props
    return Workload(
        tuple(products),
        sum(node.op_type != "Constant" for node in all_nodes(dag.model)),
        sum(report.status != "left" for report in attentions),
        is_decoder,
        findings.cache,
        vocabulary if can_cut and logits is not None and logits[1] != 1 else None,
        tuple(quantizable),
    )


def _low_bit(report: WeightReport, kernel: Kernel | None, cost: float) -> Product:
    given = report.chain[-1].shape
    elements = report.k * report.n if report.k and report.n else report.bytes_before
    product = Product(elements, report.n, _rows(report.consumer, given), cost, kernel)
    if kernel or report.integer_kernel or not report.bits:
        return product
    form = Form("matmul", report.bits, report.block_size or 32, "float32", "none")
    if _is_overridable(report):
        return replace(product, overridable=form)
    is_codebook = report.reason is None or report.reason.code == "codebook"
    return replace(product, codebook=form) if is_codebook else product


def _is_overridable(report: WeightReport) -> bool:
    return report.reason is not None and report.reason.code == "overridable"


def _floats(dag: Dag, entry: Entry, form: Form | None, folded: Folded | None) -> Iterator[Product]:
    """A table in which a run only looks rows up, or that it adds, costs next to nothing."""
    for node in entry.readers.values():
        multiplies = (node.domain, node.op_type) in CONSUMERS or "Conv" in node.op_type
        if node.op_type != "Gather" and (multiplies or entry.kind == "in_operators"):
            shape = dag.shape(node.outputs[0]) if node.outputs else None
            last = shape[-1] if shape else None
            columns = last if isinstance(last, int) else None
            rows = _rows(node.op_type, shape)
            yield Product(entry.tensor.size, columns, rows, 1.0, quantizable=form, folded=folded)


def _quantized(entry: Entry, bits: int) -> Form:
    return Form(
        "matmul",
        bits,
        BLOCK,
        DTYPE_NAMES.get(entry.tensor.dtype, "float32"),
        "packed" if bits == 4 else "none",
    )


def _rows(op: str, shape: Sequence[object] | ir.Shape | None) -> int:
    """How many rows the product has that gives this shape. A batch and a count of tokens are taken as 1."""
    dims = list(shape or ())
    if "Conv" in op:
        return prod(size if isinstance(size, int) else _SIDE for size in dims[2:])
    return prod(size for size in dims[:-1] if isinstance(size, int))
