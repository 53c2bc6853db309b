"""The wording of what a model stores, how it is loaded and what would make it faster."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from fuser.report import phrases
from fuser.report.grouping import common_pattern
from fuser.results.account import Matrix
from fuser.results.report import Report, WeightReport

KINDS = {
    "low_bit": "low-bit",
    "float": "still float",
    "in_operators": "inside operators that stay as they are",
    "other": "biases and other small tensors",
}
_NOTABLE = 0.05
NEEDS_LIBRARY = "onnxruntime can load it only with onnx-fuser's library"
FASTER = "Options that should make it faster"
CALIBRATION = "A quantizer that calibrates on data, such as GPTQ or AWQ, gives better int4; fuse its export."


@dataclass(frozen=True)
class Matrices:
    """Those of one type and shape that the same operators read."""

    name: str
    members: tuple[Matrix, ...]

    @property
    def bytes(self) -> int:
        return sum(matrix.bytes for matrix in self.members)

    @property
    def tensor(self) -> str:
        return f"{self.members[0].dtype}[{','.join(map(str, self.members[0].shape))}]"

    @property
    def readers(self) -> str:
        return ", ".join(self.members[0].readers) or "nothing"


def shares(report: Report) -> list[tuple[str, int, str]]:
    """For each kind that the model stores: its field, its bytes, and such as `113 MB (65%) still float`."""
    found = []
    for key, words in KINDS.items():
        if count := getattr(report.storage, key, 0):
            share = count / max(report.bytes_after, 1)
            percent = f" ({share:.0%})" if 0.005 <= share < 0.995 else ""
            holders = f": {', '.join(_holders(report))}" if key == "in_operators" else ""
            found.append((key, count, f"{phrases.size(count)}{percent} {words}{holders}".removesuffix(": ")))
    return found


def _holders(report: Report) -> list[str]:
    others = (op for matrix in report.matrices if matrix.in_operator for op in matrix.readers)
    return sorted({*(weight.consumer for weight in report.weights if weight.integer_kernel), *others})


def by_shape(matrices: Sequence[Matrix]) -> list[Matrices]:
    """The most bytes first."""
    groups: dict[object, list[Matrix]] = {}
    for matrix in matrices:
        groups.setdefault((matrix.dtype, matrix.shape, matrix.readers), []).append(matrix)
    found = [
        Matrices(common_pattern([each.name for each in group]), tuple(group)) for group in groups.values()
    ]
    return sorted(found, key=lambda group: -group.bytes)


def largest_float(report: Report) -> str:
    """Empty for a float model, in which no matrix is news, and where floats are a small part."""
    groups = by_shape([matrix for matrix in report.matrices if not matrix.in_operator])
    if not report.weights or sum(group.bytes for group in groups) <= _NOTABLE * report.bytes_after:
        return ""
    first, others = groups[0], sum(len(group.members) for group in groups[1:])
    rest = f"; and {others:,} more, which `onnx-fuser explain` lists" if others else ""
    return f"{first.name} ({phrases.size(first.bytes)}, read by {first.readers}){rest}"


def origins(report: Report) -> Iterator[tuple[str, str]]:
    """A label and a sentence for the weights that were floats, and for those on integer kernels."""
    if recovered := phrases.from_floats(report, "recovered"):
        count = phrases.counted(len(recovered), "float matrix")
        yield (
            "recovered",
            f"{count} held {_widths(recovered)} values, and went back to that form without loss",
        )
    if quantized := phrases.from_floats(report, "quantized"):
        yield "quantized", f"this is lossy: {'; '.join(map(_loss, _by_bits(quantized)))}"
        if report.quantize == "int4":
            yield "advice", CALIBRATION
    if integers := [weight for weight in report.weights if weight.integer_kernel]:
        operators = ", ".join(sorted({weight.consumer for weight in integers}))
        healthy = "" if any(weight.warnings for weight in integers) else ", and nothing is wrong"
        yield (
            "integer",
            f"the runtime has an integer kernel for {operators}: there is nothing to fuse{healthy}",
        )


def error(weights: Sequence[WeightReport]) -> str:
    """Such as `changed by 8.1% on average, 11% at most`. Empty for weights that were not quantized."""
    errors = [weight.error for weight in weights if weight.error is not None]
    if not errors:
        return ""
    mean, most = (f"{100 * value:.2g}%" for value in (sum(errors) / len(errors), max(errors)))
    return f"changed by {mean}" if mean == most else f"changed by {mean} on average and {most} at most"


def _by_bits(weights: Sequence[WeightReport]) -> list[list[WeightReport]]:
    widths = sorted({weight.bits or 0 for weight in weights})
    return [[weight for weight in weights if (weight.bits or 0) == bits] for bits in widths]


def _widths(weights: Sequence[WeightReport]) -> str:
    return " or ".join(f"{group[0].bits}-bit" for group in _by_bits(weights))


def _loss(weights: Sequence[WeightReport]) -> str:
    count = phrases.counted(len(weights), "matrix")
    return ", ".join(filter(None, [f"{count} now in {weights[0].bits} bits", error(weights)]))


def loading(report: Report, library: str | None = None) -> list[tuple[str, str, bool]]:
    """For a model that has our operators: a label, a line, and whether that is code. `library` is a copy."""
    if report.library is None:
        return []
    model = _quoted(report.output) if report.output else "path"
    return [
        ("Python", f"session = fuser.session({model})", True),
        ("or", f"options.register_custom_ops_library({_quoted(library or report.library)})", True),
        ("", "on onnxruntime's SessionOptions; C, C++, C# and Java have the same call", False),
        ("Node", "cannot load such a library, nor can a browser: for those, use another --target", False),
    ]


def _quoted(path: str) -> str:
    return json.dumps(PurePath(path).as_posix(), ensure_ascii=False)
