"""The wording that the terminal and the HTML page share."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

from fuser.report.grouping import Layers, Matrices, by_outcome, by_shape, common_name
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
_NOTABLE = 0.05
NEEDS_LIBRARY = "onnxruntime can load it only with onnx-fuser's library"
FASTER = "Options that should make it faster"
_CALIBRATION = "A quantizer that calibrates on data, such as GPTQ or AWQ, gives better int4; fuse its export."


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
    weight = weights[0]
    parts = [f"{weight.bits}-bit"] if weight.bits else []
    if weight.block_size and all(other.block_size == weight.block_size for other in weights):
        parts.append(f"block {weight.block_size}")
    if weight.zero_point:
        parts.append(f"{'no' if weight.zero_point == 'none' else weight.zero_point} zero point")
    return ", ".join(parts)


def first_of(weights: Sequence[WeightReport]) -> str:
    return weights[0].name + (f" and {len(weights) - 1:,} more" if len(weights) > 1 else "")


def _from_floats(report: Report, how: str) -> list[WeightReport]:
    """The matrices that were `recovered` or `quantized`. One with several readers counts once."""
    made = (weight for weight in report.weights if weight.from_float == how and weight.status != "left")
    return list({(weight.name, weight.error): weight for weight in made}.values())


def headline(report: Report) -> str:
    if not report.weights:
        return _headline_without_weights(report)
    tally = Counter(map(outcome, report.weights))
    fused, left, integers = tally["fused"] + tally["recovered"], tally["left"], tally["integer"]
    quantized = len(_from_floats(report, "quantized"))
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


def facts(weights: Sequence[WeightReport]) -> list[str]:
    """What a heading says of weights of one kind. Some may be empty."""
    first = weights[0]
    return [first.reason.code if first.reason else "", _encoding(weights), proof(first), _error(weights)]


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


def largest_float(report: Report) -> str:
    """Empty for a float model, in which no matrix is news, and where floats are a small part."""
    floats = [each for each in report.matrices if not each.in_operator]
    if not report.weights or sum(each.bytes for each in floats) <= _NOTABLE * report.bytes_after:
        return ""
    largest = by_shape(floats)[0]
    (name, _, _, total, readers), others = matrix_cells(largest), len(floats) - len(largest)
    rest = f"; and {others:,} more, which `onnx-fuser explain` lists" if others else ""
    return f"{name} ({total}, read by {readers}){rest}"


def origins(report: Report) -> Iterator[tuple[str, str]]:
    """A label and a sentence for the weights that were floats, and for those on integer kernels."""
    if recovered := _from_floats(report, "recovered"):
        count = counted(len(recovered), "float matrix")
        widths = " or ".join(f"{group[0].bits}-bit" for group in _by_bits(recovered))
        yield "recovered", f"{count} held {widths} values, and went back to that form without loss"
    if quantized := _from_floats(report, "quantized"):
        yield "quantized", f"this is lossy: {'; '.join(map(_loss, _by_bits(quantized)))}"
        if report.quantize == "int4":
            yield "advice", _CALIBRATION
    if integers := [weight for weight in report.weights if weight.integer_kernel]:
        operators = ", ".join(sorted({weight.consumer for weight in integers}))
        healthy = "" if any(weight.warnings for weight in integers) else ", and nothing is wrong"
        yield (
            "integer",
            f"the runtime has an integer kernel for {operators}, so those weights stay{healthy}",
        )


def _error(weights: Sequence[WeightReport]) -> str:
    """Such as `changed by 8.1% on average, 11% at most`. Empty for weights that were not quantized."""
    errors = [weight.error for weight in weights if weight.error is not None]
    if not errors:
        return ""
    mean, most = (f"{100 * value:.2g}%" for value in (sum(errors) / len(errors), max(errors)))
    return f"changed by {mean}" if mean == most else f"changed by {mean} on average and {most} at most"


def _by_bits(weights: Sequence[WeightReport]) -> list[list[WeightReport]]:
    widths = sorted({weight.bits or 0 for weight in weights})
    return [[weight for weight in weights if (weight.bits or 0) == bits] for bits in widths]


def _loss(weights: Sequence[WeightReport]) -> str:
    return listed(f"{counted(len(weights), 'matrix')} now in {weights[0].bits} bits", _error(weights))


def _layer_nouns() -> dict[str, str]:
    from fuser.registry import KINDS  # it loads onnx

    return {kind.name: kind.noun for kind in KINDS}


def layer_tallies(report: Report) -> Iterator[tuple[str, str]]:
    """For each kind that the model has, such as `attention` and `28 fused, 2 left unfused`."""
    for kind in _layer_nouns():
        if kind in report.skipped:
            yield kind, "not looked at, because of --skip"
        elif counts := Counter(layer.status for layer in report.layers if layer.kind == kind):
            yield kind, ", ".join(f"{counts[x]:,} {fate}" for x, fate in _LAYER_FATES.items() if counts[x])


def layer_groups(layers: Iterable[LayerReport]) -> list[tuple[str, Layers]]:
    """Those that fared alike, each with a title such as `28 norms`."""
    nouns = _layer_nouns()
    return [(counted(len(group), nouns[group[0].kind]), group) for group in by_outcome(layers, list(nouns))]


def kept_layers(report: Report) -> list[str]:
    """Such as `2 norms (already LayerNormalization, other-operator): it runs over several axes`."""
    groups = layer_groups(layer for layer in report.layers if layer.status != "left")
    return [
        f"{count} ({listed(first.description, first.reason.code)}): {first.reason.message}"
        for count, (first, *_) in groups
        if first.reason
    ]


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


def loading(report: Report | FolderReport) -> list[tuple[str, str, bool]]:
    """How to load the largest model that has our operators: a label, a line, and whether that is code."""
    models = [report] if isinstance(report, Report) else report.models
    model = max((each for each in models if each.library), key=lambda each: each.bytes_after, default=None)
    if model is None:
        return []
    copied = report.copied if isinstance(report, FolderReport) else ()
    copies, library = {PurePath(report.output or "", name) for name in copied}, PurePath(model.library or "")
    if model.output and (beside := PurePath(model.output).with_name(library.name)) in copies:
        library = beside
    lines = [
        ("Python", f"session = fuser.session({_quoted(model.output) if model.output else 'path'})", True),
        ("or", f"options.register_custom_ops_library({_quoted(library)})", True),
        ("", "on onnxruntime's SessionOptions; C, C++, C# and Java have the same call", False),
        ("Node", "cannot load such a library, nor can a browser: for those, use another --target", False),
    ]
    if any(path.name == "genai_config.json" for path in copies):
        lines.insert(0, ("genai", "onnxruntime-genai finds it through genai_config.json", False))
    return lines


def _quoted(path: str | PurePath) -> str:
    return json.dumps(PurePath(path).as_posix(), ensure_ascii=False)
