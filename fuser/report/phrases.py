"""The wording that the terminal and the HTML page share."""

from collections import Counter
from collections.abc import Sequence

from fuser.results.report import LayerReport, Report, Step, WeightReport

STORED = ("Initializer", "Input")
"""The `op` of a step that is a stored tensor, not a node."""
_PROOFS = {
    "bit-exact": "bit-exact",
    "rounding": "equal but for float rounding",
    "sampled": "checked on sample inputs",
}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else f'{noun}s'.replace('matrixs', 'matrices')}"


def size(count: int) -> str:
    """Bytes in decimal units, to three figures."""
    if count < 1000:
        return f"{count} B"
    value = float(count)
    for unit in ("kB", "MB", "GB"):
        value /= 1000
        if value < 999.5:
            return f"{value:.3g} {unit}"
    return f"{value:,.0f} GB"


def dimensions(step: Step) -> str:
    if step.shape is None:
        return ""
    return f"[{','.join('?' if dim is None else str(dim) for dim in step.shape)}]"


def tensor_type(step: Step) -> str:
    """Such as `uint8[4096,2048]`, less what is unknown."""
    return f"{(step.dtype or '').lower()}{dimensions(step)}"


def matrix(weight: WeightReport) -> str:
    return "?" if weight.k is None or weight.n is None else f"{weight.k} x {weight.n}"


def encoding(weights: Sequence[WeightReport]) -> str:
    """Such as `4-bit, block 32, no zero point` for weights of one kind, less what is unknown or differs."""
    weight = weights[0]
    parts = [f"{weight.bits}-bit"] if weight.bits else []
    if weight.block_size and all(other.block_size == weight.block_size for other in weights):
        parts.append(f"block {weight.block_size}")
    if weight.zero_point:
        parts.append(f"{'no' if weight.zero_point == 'none' else weight.zero_point} zero point")
    return ", ".join(parts)


def first_of(weights: Sequence[WeightReport]) -> str:
    return weights[0].name + (f" and {len(weights) - 1:,} more" if len(weights) > 1 else "")


def some(names: Sequence[str], most: int = 8) -> str:
    if len(names) <= most + 1:
        return ", ".join(names)
    return f"{', '.join(names[:most])} and {len(names) - most:,} more"


def from_floats(report: Report, how: str) -> list[WeightReport]:
    """The matrices that were `recovered` or `quantized`. One with several readers counts once."""
    made = (weight for weight in report.weights if weight.from_float == how and weight.status != "left")
    return list({(weight.name, weight.error): weight for weight in made}.values())


def headline(report: Report) -> str:
    if not report.weights:
        return _headline_without_weights(report)
    tally = Counter(map(outcome, report.weights))
    fused, left, integers = tally["fused"] + tally["recovered"], tally["left"], tally["integer"]
    quantized = len(from_floats(report, "quantized"))
    parts = {
        f"fused {fused:,} of {counted(fused + left, 'low-bit weight')}": fused + left,
        f"quantized {counted(quantized, 'float matrix')}": quantized,
        f"repacked {counted(tally['rewritten'], 'low-bit weight')} for this target": tally["rewritten"],
        f"{counted(tally['kept'], 'low-bit weight')} needed no change": tally["kept"],
        f"{counted(integers, 'weight')} already on integer kernels": integers,
    }
    line = "; ".join(part for part, count in parts.items() if count)
    return line[0].upper() + line[1:]


def _headline_without_weights(report: Report) -> str:
    is_float = any(matrix.is_float for matrix in report.matrices)
    start = "A float model, with no low-bit weights" if is_float else "No low-bit weights found"
    if not report.layers:
        return f"{start}: nothing to fuse"
    changed = sum(layer.status in ("fused", "rewritten") for layer in report.layers)
    return f"{start}; fused {changed:,} of {counted(len(report.layers), 'layer')}"


def outcome(weight: WeightReport) -> str:
    """Its status, or where that says too little, `recovered`, `quantized` or `integer`."""
    if weight.integer_kernel:
        return "integer"
    return weight.status if weight.status == "left" else weight.from_float or weight.status


def proof(item: WeightReport | LayerReport) -> str:
    """A quantized matrix has changed, however well its codes were packed."""
    if isinstance(item, WeightReport) and outcome(item) == "quantized":
        return "lossy"
    return _PROOFS[item.proof] if item.proof else ""


def proofs(report: Report) -> str:
    """Such as `211 bit-exact, 14 equal but for float rounding`. Empty where nothing was rewritten."""
    counts = Counter(proof(each) for each in report.weights if each.proof and outcome(each) != "quantized")
    return ", ".join(f"{count:,} {words}" for words, count in counts.most_common())


def activations(accuracy: str) -> str:
    """The type in which a product of that accuracy takes them."""
    return "float" if accuracy == "exact" else accuracy


def accuracies(report: Report) -> str:
    """Such as `int8 activations`. Empty where the model has no fused product."""
    levels = dict.fromkeys(weight.accuracy for weight in report.weights if weight.status != "left")
    named = " and ".join(activations(level) for level in levels if level)
    return named and f"{named} activations"


def operator_changes(report: Report) -> list[tuple[str, int, int]]:
    """Operators whose count changed, with the count before and after. New ones come first."""
    before, after = report.operators_before, report.operators_after
    rows = [(op, before.get(op, 0), after.get(op, 0)) for op in {*before, *after}]
    return sorted((row for row in rows if row[1] != row[2]), key=lambda row: (row[1] - row[2], row[0]))
