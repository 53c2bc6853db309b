"""The wording that the terminal and the HTML page share."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

from fuser.report.grouping import Layers, Matrices, by_outcome, common_name
from fuser.results.report import (
    FolderReport,
    LayerReport,
    Matrix,
    Omission,
    Report,
    Status,
    Step,
    WeightReport,
)

_PROOFS = {
    "bit-exact": "bit-exact",
    "rounding": "equal but for float rounding",
    "sampled": "checked on sample inputs",
}
_STORAGE = {
    "low_bit": "low-bit",
    "float": "still float",
    "in_operators": "inside operators that stay as they are",
    "other": "biases and other small tensors",
}
_LAYER_FATES: dict[Status, str] = {
    "fused": "fused",
    "rewritten": "converted for this target",
    "kept": "kept",
    "left": "left unfused",
}
_OMISSIONS: dict[Omission, str] = {
    "checkpoint": "the checkpoint's own weights",
    "replaced": "models that genai does not run",
    "stale-data": "data that no model reads",
    "library": "our library, which no model here needs",
    "hidden": "hidden",
    "link": "links back to a folder above",
}
FASTER = "Options that should make it faster"
SHARES = "Shares of the loss"


def printable(text: str) -> str:
    """Spell out what a terminal would obey or hide: escape codes, line breaks, direction overrides.

    Names come from the model, so they may hold anything.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else f'{noun}s'.replace('matrixs', 'matrices')}"


def listed(*parts: str | None) -> str:
    """Empty parts are dropped."""
    return ", ".join(filter(None, parts))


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


def dimensions(step: Step | Matrix) -> str:
    if step.shape is None:
        return ""
    return f"[{','.join('?' if dim is None else str(dim) for dim in step.shape)}]"


def matrix(weight: WeightReport) -> str:
    return "?" if weight.k is None or weight.n is None else f"{weight.k} x {weight.n}"


def _encoding(weights: Sequence[WeightReport]) -> str:
    """Such as `4-bit, block 32, no zero point` for weights of one kind, less what is unknown or differs."""
    weight, widths = weights[0], sorted({each.bits for each in weights if each.bits})
    parts = [f"{widths[0]} to {widths[-1]} bits"] if len(widths) > 1 else [f"{bits}-bit" for bits in widths]
    if weight.block_size and all(other.block_size == weight.block_size for other in weights):
        parts.append(f"block {weight.block_size}")
    if weight.zero_point and all(other.zero_point == weight.zero_point for other in weights):
        parts.append(f"{'no' if weight.zero_point == 'none' else weight.zero_point} zero point")
    return ", ".join(parts)


def first_of(weights: Sequence[WeightReport]) -> str:
    return weights[0].name + (f" and {len(weights) - 1:,} more" if len(weights) > 1 else "")


def headline(report: Report) -> str:
    """As everywhere, a weight is a matrix as one node reads it, so all counts of weights add up."""
    if not report.weights:
        return _headline_without_weights(report)
    tally = Counter(map(outcome, report.weights))
    fused, left, integers = tally["fused"] + tally["recovered"], tally["left"], tally["integer"]
    parts = {
        f"fused {fused:,} of {counted(fused + left, 'low-bit weight')}": fused + left,
        f"quantized {counted(tally['quantized'], 'float weight')}": tally["quantized"],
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
    """Such as `211 bit-exact, 14 lossy, 2 unchanged`, of all the weights that were not left."""
    counts = Counter(proof(each) or "unchanged" for each in report.weights if each.status != "left")
    return ", ".join(f"{count:,} {words}" for words, count in counts.most_common())


def target(report: Report) -> str:
    needs = f"; needs {report.runtime_version} or later" if report.runtime_version else ""
    return listed(report.target, accuracies(report)) + needs


def sizes(report: Report) -> str:
    return f"{size(report.bytes_before)} -> {size(report.bytes_after)}"


def nodes(report: Report) -> str:
    return f"{sum(report.operators_before.values()):,} -> {sum(report.operators_after.values()):,}"


def activations(accuracy: str) -> str:
    """The type in which a product of that accuracy takes them."""
    return "float" if accuracy == "exact" else accuracy


def accuracies(report: Report) -> str:
    """Such as `int8 activations`. Empty where the model has no fused product."""
    levels = dict.fromkeys(weight.accuracy for weight in report.weights if weight.status != "left")
    named = " and ".join(activations(level) for level in levels if level)
    return named and f"{named} activations"


def facts(weights: Sequence[WeightReport]) -> list[str]:
    """What a heading says of weights of one kind. Some may be empty."""
    first = weights[0]
    return [first.reason.code if first.reason else "", _encoding(weights), proof(first), error(weights)]


def operator_changes(report: Report) -> list[tuple[str, int, int]]:
    """Operators whose count changed, with the count before and after. New ones come first."""
    before, after = report.operators_before, report.operators_after
    rows = [(op, before.get(op, 0), after.get(op, 0)) for op in {*before, *after}]
    return sorted((row for row in rows if row[1] != row[2]), key=lambda row: (row[1] - row[2], row[0]))


def shares(report: Report) -> list[tuple[str, int, str]]:
    """For each kind that the model stores: its field, its bytes, and such as `113 MB (65%) still float`."""
    holders = {op for matrix in report.matrices if matrix.in_operator for op in matrix.readers}
    holders.update(weight.consumer for weight in report.weights if weight.integer_kernel)
    found = []
    for key, words in _STORAGE.items():
        if count := getattr(report.storage, key, 0):
            share = count / max(report.bytes_after, 1)
            percent = f" ({share:.0%})" if 0.005 <= share < 0.995 else ""
            named = f": {', '.join(sorted(holders))}" if key == "in_operators" and holders else ""
            found.append((key, count, f"{size(count)}{percent} {words}{named}"))
    return found


def matrix_cells(group: Matrices) -> tuple[str, str, str, str, str]:
    """Of matrices that are alike: their name, count, type, size and readers."""
    first, total = group[0], size(sum(each.bytes for each in group))
    tensor, readers = first.dtype + dimensions(first), ", ".join(first.readers) or "nothing"
    return common_name(group), f"{len(group):,}", tensor, total, readers


def origins(report: Report) -> Iterator[tuple[str, str]]:
    """A label and a sentence for the weights that were recovered, are shared, or are on integer kernels."""
    if recovered := [weight for weight in report.weights if outcome(weight) == "recovered"]:
        count = counted(len(recovered), "float weight")
        widths = " or ".join(f"{bits}-bit" for bits in sorted({weight.bits or 0 for weight in recovered}))
        yield "recovered", f"{count} held {widths} values, and went back to that form without loss"
    if shared := sum(weight.shared for weight in report.weights):
        yield (
            "shared",
            f"{shared:,} of the weights share a stored tensor, as a tied head, experts or two branches may; "
            "each reader counts as one weight, with its part of the bytes",
        )
    if integers := [weight for weight in report.weights if weight.integer_kernel]:
        operators = ", ".join(sorted({weight.consumer for weight in integers}))
        healthy = "" if any(weight.warnings for weight in integers) else ", and nothing is wrong"
        yield (
            "integer",
            f"the runtime has an integer kernel for {operators}, so those weights stay{healthy}",
        )


def error(weights: Sequence[WeightReport]) -> str:
    """Such as `changed by 8.1% on average, 11% at most`. Empty for weights that were not quantized."""
    errors = [weight.error for weight in weights if weight.error is not None]
    if not errors:
        return ""
    mean, most = (f"{100 * value:.2g}%" for value in (sum(errors) / len(errors), max(errors)))
    return f"changed by {mean}" if mean == most else f"changed by {mean} on average and {most} at most"


def _layer_nouns() -> dict[str, str]:
    from fuser.registry import KINDS  # it loads onnx

    return {kind.name: kind.noun for kind in KINDS}


def layer_tallies(report: Report) -> Iterator[str]:
    """For each kind that the model has, such as `attention: 28 fused, 2 left unfused`."""
    for kind in _layer_nouns():
        if kind in report.skipped:
            yield f"{kind}: not looked at, because of --skip"
        elif counts := Counter(layer.status for layer in report.layers if layer.kind == kind):
            fates = (f"{counts[x]:,} {fate}" for x, fate in _LAYER_FATES.items() if counts[x])
            yield f"{kind}: {', '.join(fates)}"


def layer_groups(layers: Iterable[LayerReport]) -> list[tuple[str, Layers]]:
    """Those that fared alike, each with a title such as `28 norms`."""
    nouns = _layer_nouns()
    return [(counted(len(group), nouns[group[0].kind]), group) for group in by_outcome(layers, list(nouns))]


def layers_changed(report: Report) -> str:
    """Such as `fused 28 attentions, 57 norms; kept 2; left 1`."""
    counts = Counter(x.kind if x.status in ("fused", "rewritten") else x.status for x in report.layers)
    fused = ", ".join(counted(counts[kind], noun) for kind, noun in _layer_nouns().items() if counts[kind])
    others = (f"{fate} {counts[fate]:,}" for fate in ("kept", "left") if counts[fate])
    skipped = ["some not looked at, because of --skip"] * any(x in report.skipped for x in _layer_nouns())
    return "; ".join(filter(None, [fused and f"fused {fused}", *others, *skipped]))


def replacement(layer: LayerReport) -> str:
    """Such as `14 nodes -> MultiHeadAttention`. Empty where nothing changed."""
    if layer.status not in ("fused", "rewritten"):
        return ""
    return f"{counted(layer.nodes_before, 'node')} -> {layer.operator or 'fewer standard operators'}"


def name_in(folder: FolderReport, model: Report) -> str:
    path = PurePath(model.source or "")
    return (path.relative_to(folder.source) if path.is_relative_to(folder.source) else path).as_posix()


def left_out(folder: FolderReport) -> list[str]:
    """A line for each reason, with every name."""
    groups = {why: [x for x in folder.left_out if folder.left_out[x] == why] for why in _OMISSIONS}
    return [f"{_OMISSIONS[why]}: {', '.join(names)}" for why, names in groups.items() if names]


def note_of(report: Report | FolderReport, note: str, models: Sequence[Report | None]) -> str:
    """With the first of the models that it is about, and how many are like it."""
    first, *others = models
    if first and isinstance(report, FolderReport) and len(report.models) > 1:
        if sum(note in model.notes for model in report.models) == len(models) == len(report.models):
            return note
        note = f"{name_in(report, first)}: {note}"
    return note + f" (and {len(others):,} like it)" * bool(others)
