"""What `--quantize` costs the float SmolLM2 beside onnxruntime's quantizer, and what it gains in speed."""

from benchmarks.race import quality
from benchmarks.race.contenders import Contender, Fusion, fused, made
from benchmarks.race.field import Field
from benchmarks.race.options import Options
from benchmarks.race.sources import FLOAT, QDQ
from benchmarks.race.steps import Step
from benchmarks.race.tables import Goal

# Fused with exact activations, the QDQ export shows the error of its quantizer alone.
ERRORS = (
    fused(QDQ, Fusion("fuser", "exact"), "qdq-"),
    fused(FLOAT, Fusion("fuser", "exact", quantize="int4"), "float-"),
    fused(FLOAT, Fusion("fuser", "exact", quantize="int8"), "float-"),
    fused(FLOAT, Fusion("fuser", shared_cache=True, quantize="int4"), "float-"),
)
_PAIRS = [
    tuple(fused(QDQ, Fusion(target, shared_cache=True, quantize=how), "qdq-") for how in (None, "int8"))
    for target in ("onnxruntime", "fuser")
]
_FLOAT = Contender("float-exported", FLOAT)
SPEEDS = (*(contender for pair in _PAIRS for contender in pair), ERRORS[-1], _FLOAT)
NAMES = tuple(contender.name for contender in (*ERRORS, *SPEEDS))
GOALS = (
    *(Goal(quantized.name, plain.name, (1.5, None)) for plain, quantized in _PAIRS),
    Goal(ERRORS[-1].name, _FLOAT.name, (None, None)),
)


def run(options: Options) -> None:
    quality.compare(FLOAT, ERRORS, options)
    paths = made(SPEEDS, options)
    if not options.prepare:
        Field(paths, options).race("SmolLM2-135M with --quantize", (Step(1, 1, 64), Step(1, 512)), GOALS)
