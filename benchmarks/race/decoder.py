"""SmolLM2: its plain exports, fused, against onnxruntime-genai's hand-built model and llama.cpp."""

from benchmarks.race import llama
from benchmarks.race.contenders import Contender, Fusion, excused, fused, made
from benchmarks.race.field import Field
from benchmarks.race.options import Options
from benchmarks.race.sources import BUILDER, QDQ, TORCHAO
from benchmarks.race.steps import Step
from benchmarks.race.tables import Goal

STEPS = (Step(1, 1, 64), Step(1, 1, 2048), Step(1, 512))
OURS = Fusion("fuser", shared_cache=True)
STOCK = Fusion("onnxruntime", shared_cache=True)

# Those that a goal compares stand close together, so that they meet the same noise.
CONTENDERS = (
    Contender("exported", TORCHAO),
    Contender("qdq-exported", QDQ),
    fused(QDQ, OURS, "qdq-"),
    fused(TORCHAO, Fusion("fuser")),
    fused(TORCHAO, Fusion("onnxruntime")),
    Contender("builder", BUILDER),
    fused(TORCHAO, STOCK),
    Contender("builder-shared", BUILDER, shares_as_given=True),
    fused(BUILDER, OURS, "builder-"),
    fused(TORCHAO, OURS),
    fused(TORCHAO, Fusion("fuser", "int16", shared_cache=True)),
    fused(TORCHAO, Fusion("fuser", shared_cache=True, cache_type="float16", last_logits=True)),
)
NAMES = (*(contender.name for contender in CONTENDERS), llama.NAME)
GOALS = (
    Goal("fuser-int8-shared", "builder-shared", (1.5, 1.5, 2.2)),
    Goal("fuser-int8-shared-float16-last", llama.NAME, (1.3, 2.5, 2.2)),
    Goal("stock-int8-shared", "builder-shared", (0.95, 0.95, 0.95)),
    Goal("builder-fuser-int8-shared", "builder-shared", (1.5, 1.5, 2.2)),
    Goal("fuser-int16-shared", "fuser-int8-shared", (0.9, 0.9, None)),
    Goal("stock-int8", "builder", (0.9, 0.9, None)),
    Goal("fuser-int8-shared", "exported", (None, None, None)),
    Goal("qdq-fuser-int8-shared", "qdq-exported", (None, None, None)),
)


def run(options: Options) -> None:
    paths = made(CONTENDERS, options)
    if options.prepare:
        return
    field, peer = Field(paths, options), None
    if llama.NAME in options.only:
        with excused(llama.NAME):
            peer = llama.Llama(options)
            field.enter(llama.NAME, peer.turn, options.gguf.stat().st_size)
    field.race("SmolLM2-135M (from torchao's export, unless the name says otherwise)", STEPS, GOALS)
    if peer and peer.chosen:
        print("llama.cpp computes the last position's logits only. Its best settings were:\n")
        print(*(f"- {step}: {setting}" for step, setting in peer.chosen.items()), sep="\n", end="\n\n")
