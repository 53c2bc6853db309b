"""The wording that the terminal and the HTML page share."""

from collections import Counter
from collections.abc import Sequence

from fuser.results.report import Report, Step, WeightReport

STORED = ("Initializer", "Input")
"""The `op` of a step that is a stored tensor, not a node."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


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


def headline(report: Report) -> str:
    if not report.weights and not report.layers:
        return "No low-bit weights found: nothing to fuse"
    if not report.weights:
        changed = sum(layer.status in ("fused", "rewritten") for layer in report.layers)
        return f"No low-bit weights found; fused {changed:,} of {counted(len(report.layers), 'layer part')}"
    fused, left = report.count("fused"), report.count("left")
    parts = [f"Fused {fused:,} of {counted(fused + left, 'low-bit weight')}"] if fused or left else []
    if rewritten := report.count("rewritten"):
        parts.append(f"{counted(rewritten, 'already fused weight')} rewritten")
    if kept := report.count("kept"):
        parts.append(f"{counted(kept, 'already fused weight')} kept")
    return "; ".join(parts)


def proofs(report: Report) -> str:
    """Such as `211 bit-exact, 14 rounding`. Empty where nothing was rewritten."""
    counts = Counter(weight.proof for weight in report.weights if weight.proof)
    return ", ".join(f"{count:,} {proof}" for proof, count in counts.most_common())


def accuracies(report: Report) -> str:
    levels = dict.fromkeys(weight.accuracy for weight in report.weights if weight.status != "left")
    return ", ".join(level for level in levels if level) or report.accuracy or ""


def operator_changes(report: Report) -> list[tuple[str, int, int]]:
    """Operators whose count changed, with the count before and after. New ones come first."""
    before, after = report.operators_before, report.operators_after
    rows = [(op, before.get(op, 0), after.get(op, 0)) for op in {*before, *after}]
    return sorted((row for row in rows if row[1] != row[2]), key=lambda row: (row[1] - row[2], row[0]))
