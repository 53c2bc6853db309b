"""What is measured, for which models and contenders.

A new contender is a row of a measurement: an Onnx, or for another runtime a class like LlamaCpp. A new column
of a race is a Workload.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.models import hub, hybrids, samples
from benchmarks.race import ggufs
from benchmarks.race.contenders import Contender, Fusion, Measurement, Onnx, Source, fused
from benchmarks.race.frontier import Frontier, Ours, Theirs
from benchmarks.race.fusing import Commands, Counts, Memory
from benchmarks.race.ggufs import Gguf
from benchmarks.race.intel import OpenVino
from benchmarks.race.llama import LlamaCpp
from benchmarks.race.passages import KINDS, Passages
from benchmarks.race.peers import OPTIMIZER, Earlier, optimized
from benchmarks.race.quality import Divergence, GreedyText, Perplexity
from benchmarks.race.running import Batch, Runner, Step
from benchmarks.race.similarity import Heard, Similarity
from benchmarks.race.sources import (
    BUILDER,
    FLOAT,
    GPT2,
    LARGE,
    LATENT,
    LLAMA_1B,
    MINILM,
    MINILM_FLOAT,
    QDQ,
    TORCHAO,
    WHISPER,
    WHISPER_BUILDER,
    WHISPER_DECODER,
    WHISPER_ENCODER,
    from_checkpoint,
)
from benchmarks.race.speech import CTranslate2, Genai, Speech, Transcribe, Transcriptions
from benchmarks.race.speed import Goal, Quality, Speed
from fuser.run.engine import Arrays

OURS = Fusion("fuser", shared_cache=True)
STOCK = Fusion("onnxruntime", shared_cache=True)
_INT8 = Fusion("fuser", quantize="int8")
_INT4 = replace(OURS, quantize="int4", calibrate="none")  # calibration takes minutes, and changes no speed

# Those that a goal compares stand close together, so that they meet the same noise.
_DECODERS: Sequence[Contender[Runner]] = (
    Onnx("exported", TORCHAO),
    Onnx("qdq-exported", QDQ),
    fused(QDQ, OURS, "qdq-"),
    fused(TORCHAO, Fusion("fuser")),
    fused(TORCHAO, Fusion("onnxruntime")),
    Onnx("builder", BUILDER),
    fused(TORCHAO, STOCK),
    Onnx("builder-shared", BUILDER, shares_as_given=True),
    fused(BUILDER, OURS, "builder-"),
    fused(TORCHAO, OURS),
    fused(TORCHAO, Fusion("fuser", "int16", shared_cache=True)),
    fused(TORCHAO, Fusion("fuser", shared_cache=True, cache_type="float16", last_logits=True)),
    fused(TORCHAO, Fusion("fuser", shared_cache=True, cache_type="int8", last_logits=True)),
    LlamaCpp(),
)
_DECODER_GOALS = (
    Goal("fuser-int8-shared", "builder-shared", (1.5, 1.5, 2.2)),
    Goal("fuser-int8-shared-float16-last", LlamaCpp.name, (1.3, 2.5, 2.2)),
    Goal("fuser-int8-shared-int8-last", LlamaCpp.name, (1.3, 2.5, 2.2)),
    Goal("stock-int8-shared", "builder-shared", (0.95, 0.95, 0.95)),
    Goal("builder-fuser-int8-shared", "builder-shared", (1.5, 1.5, 2.2)),
    Goal("fuser-int16-shared", "fuser-int8-shared", (0.9, 0.9, None)),
    Goal("stock-int8", "builder", (0.9, 0.9, None)),
    Goal("fuser-int8-shared", "exported", (None, None, None)),
    Goal("qdq-fuser-int8-shared", "qdq-exported", (None, None, None)),
)


def _both_targets(source: Source, title: str, *steps: Step) -> Speed:
    contenders, goal = (
        [fused(source, OURS), fused(source, STOCK)],
        Goal(OURS.name, STOCK.name, [1] * len(steps)),
    )
    return Speed(source, contenders, f"{title}: tokens a second", steps, [goal])


def _encoder(source: Source, peer: Onnx, title: str, batches: Sequence[Batch], least: float | None) -> Speed:
    ours = fused(source, Fusion("fuser"))
    goals = [
        Goal(ours.name, OPTIMIZER, [least] * len(batches)),
        Goal(ours.name, "exported", [None] * len(batches)),
    ]
    contenders = [Onnx("exported", source), fused(source, Fusion("onnxruntime")), ours, peer]
    return Speed(source, contenders, title, batches, goals)


def _sentences(batch: int, length: int) -> Batch:
    def feed() -> Arrays:
        ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    return Batch(f"{batch}x{length} tokens", batch * length, feed)


def _half_padding(batch: int, length: int) -> Batch:
    """Rows from an eighth to seven eighths of the length. Padding counts as work."""

    def feed() -> Arrays:
        arrays = _sentences(batch, length).feed()
        mask = np.arange(length) < np.linspace(length / 8, length * 7 / 8, batch).round()[:, None]
        return {name: array * mask for name, array in arrays.items()}

    return Batch(f"{batch}x{length}, half padding", batch * length, feed)


def _sound() -> Arrays:
    return {"input_features": np.random.default_rng(0).uniform(-1, 1, (1, 80, 3000)).astype(np.float32)}


def _forms(source: Source, *accuracies: str) -> list[Onnx]:
    """With a growing cache. Stock onnxruntime has no int16."""
    pairs = [(target, accuracy) for target in ("onnxruntime", "fuser") for accuracy in accuracies]
    return [fused(source, Fusion(*pair)) for pair in pairs if pair != ("onnxruntime", "int16")]


_SHARING = (
    *(Fusion("onnxruntime", accuracy, shared_cache=True) for accuracy in ("exact", "int8")),
    *(
        Fusion("fuser", accuracy, shared_cache=True, cache_type=cache_type)
        for accuracy in ("exact", "int16", "int8")
        for cache_type in (None, "float16", "int8")
    ),
)
_PROMPT = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n"


def _quantizing() -> Speed:
    """What `--quantize` gains in speed."""
    int4, plain = fused(FLOAT, _INT4, "float-"), Onnx("float-exported", FLOAT)
    speeds, goals = [], []
    for target in ("onnxruntime", "fuser"):
        speeds += [
            fused(QDQ, Fusion(target, shared_cache=True, quantize=how), "qdq-") for how in (None, "int8")
        ]
        goals.append(Goal(speeds[-1].name, speeds[-2].name, (1.5, None)))
    goals.append(Goal(int4.name, plain.name, (None, None)))
    title, steps = "SmolLM2-135M with --quantize: tokens a second", (Step(1, 1, 64), Step(1, 512))
    return Speed(FLOAT, [*speeds, int4, plain], title, steps, goals)


def _frontiers() -> list[Frontier]:
    fast = replace(OURS, cache_type="float16")
    settings = {
        "int4-uncalibrated": replace(fast, quantize="int4", calibrate="none"),
        "int4": replace(fast, quantize="int4"),
        "stock-int4": replace(STOCK, quantize="int4"),
        **{f"bits-{bits}": replace(fast, bits=bits) for bits in (4.5, 4.9, 5.3, 6.2)},
        "int8": replace(fast, quantize="int8"),
    }

    def ours(source: Source, *names: str) -> list[Ours]:
        return [Ours(name, source, settings[name]) for name in names]

    small = ours(FLOAT, *(name for name in settings if name != "bits-4.9"))
    theirs = [Theirs(Gguf(ggufs.SMALL, name)) for name in ("Q4_0", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q8_0")]
    large = ours(LARGE, "int4-uncalibrated", "bits-4.9")  # Q4_K_M has 4.93 bits a weight there
    steps = Step(1, 1, 64), Step(1, 512)
    return [
        Frontier(FLOAT, [*small, *theirs], "SmolLM2-135M-Instruct", Passages(FLOAT), steps),
        Frontier(
            LARGE,
            [*large, Theirs(Gguf(ggufs.LARGE, "Q4_K_M"))],
            "SmolLM2-1.7B-Instruct",
            Passages(LARGE, KINDS[:4]),
            (Step(1, 1, 64), Step(1, 128)),
        ),
        Frontier(GPT2, ours(GPT2, "int4-uncalibrated", "int4", "bits-5.3"), "gpt2", Passages(GPT2), steps),
    ]


_SPOKEN = {
    "a sentence": "The train to the city leaves at seven in the morning, and it arrives just before noon.",
    "a paragraph": (
        "When the rain had stopped, we walked down to the river and waited for the first boat. The water was "
        "high, and the old bridge had been closed for a week. My brother wanted to go back to the house, but "
        "the children were happy to stand there and watch the birds. After an hour a man came out of the "
        "station and told us that there would be no boat until the next day. So we bought some bread and "
        "cheese, and went home through the fields."
    ),
}
_SPEECHES = [Speech(title, text, beams) for beams in (1, 4) for title, text in _SPOKEN.items()]


def _transcribing() -> Transcriptions:
    ours = [
        Genai("fuser-exact", WHISPER, Fusion("fuser", "exact")),
        Genai("builder-fuser-int8", WHISPER_BUILDER, _INT8),
        Genai("fuser-int8", WHISPER, _INT8),
        Genai("fuser-int8-float16", WHISPER, replace(_INT8, cache_type="float16")),
    ]
    least = [2 if speech.beams == 1 else 1.2 for speech in _SPEECHES]
    goals = [Goal(each.name, CTranslate2.name, least) for each in ours[1:]]
    goals.append(Goal(ours[0].name, "builder", [None] * len(_SPEECHES)))
    contenders: list[Contender[Transcribe]] = [Genai("builder", WHISPER_BUILDER), *ours, CTranslate2()]
    return Transcriptions(WHISPER, contenders, _SPEECHES, goals)


def _over_openvino(
    source: Source,
    title: str,
    inputs: samples.Samples,
    goals: Mapping[Batch, float | None],
    *qualities: Quality,
    unpadded: Sequence[float | None] = (),
) -> Speed:
    """`unpadded` holds the goals of `--skip-padding`, where that is raced."""
    ours, theirs = fused(source, _INT8), OpenVino(source, inputs)
    skipping = [fused(source, replace(_INT8, skip_padding=True))] if unpadded else []
    others: list[Contender[Runner]] = [Earlier(source, _INT8), OpenVino(source), Onnx("exported", source)]
    ratios = [Goal(ours.name, theirs.name, list(goals.values()))]
    ratios += [Goal(each.name, theirs.name, unpadded) for each in skipping]
    ratios += [Goal(ours.name, each.name, [None] * len(goals)) for each in others]
    contenders: list[Contender[Runner]] = [*skipping, theirs, ours, *others]
    return Speed(source, contenders, title, list(goals), ratios, [Similarity(source, inputs), *qualities])


def _int8_encoders() -> list[Speed]:
    published = Source("minilm-quantized", lambda _: hub.minilm_quantized())
    ours, stock = fused(published, Fusion("fuser")), fused(MINILM_FLOAT, replace(_INT8, target="onnxruntime"))
    decoder = Source("whisper-decoder-float", lambda _: hub.whisper_float("decoder_model"))
    photo = Batch("1 image", 1, lambda: {name: x[:1] for name, x in samples.PHOTOS.held_out().items()})
    return [
        _over_openvino(
            MINILM_FLOAT,
            "MiniLM from float: tokens a second",
            samples.TEXTS,
            {_sentences(1, 32): 1.6, _sentences(8, 256): 1.2, _half_padding(8, 256): None},
            unpadded=(None, None, 2),
        ),
        _over_openvino(
            Source("whisper-encoder-float", lambda _: hub.whisper_float("encoder_model")),
            "whisper-tiny's encoder from float: seconds of sound a second",
            samples.SOUNDS,
            {Batch("30 seconds", 30, _sound): 1.2},
            Heard(decoder, Speech("a paragraph", _SPOKEN["a paragraph"], 1)),
        ),
        _over_openvino(
            Source("vit-base", lambda _: hub.vit_float()),
            "ViT-base: images a second",
            samples.PHOTOS,
            {photo: 1.1},
        ),
        _over_openvino(
            Source("bert-base", lambda _: hub.bert_float()),
            "bert-base: tokens a second",
            samples.TEXTS,
            {_sentences(8, 384): 1.1},
        ),
        Speed(
            published,
            [Onnx("exported", published), ours, Earlier(published, Fusion("fuser"))],
            "MiniLM as it is published in dynamic int8: tokens a second",
            [_sentences(8, 256)],
            [Goal(ours.name, "exported", [2]), Goal(ours.name, Earlier.name, [None])],
            [Similarity(MINILM_FLOAT, samples.TEXTS)],
        ),
        Speed(
            MINILM_FLOAT,
            [Onnx("exported", MINILM_FLOAT), stock, Onnx("dynamic", published)],
            "MiniLM on stock onnxruntime: tokens a second",
            [_sentences(1, 32), _sentences(8, 256)],
            [Goal(stock.name, each, [None, None]) for each in ("exported", "dynamic")],
            [Similarity(MINILM_FLOAT, samples.TEXTS)],
        ),
    ]


_LONG = replace(_INT4, cache_type="int8")


def _over_llama_cpp(source: Source, title: str, gguf: Gguf | None, least: float) -> Speed:
    ours, step = fused(source, _LONG), Step(1, 1, 2048)
    goals = [Goal(ours.name, LlamaCpp.name, [least])]
    return Speed(
        source, [ours, LlamaCpp(gguf, step.past)], f"{title} in int4: tokens a second", [step], goals
    )


_HYBRID_STEPS = (Step(1, 1, 64), Step(1, 512), Step(8, 1, 64), Step(8, 32))


def _made(shape: hybrids.Shape, exporter: str) -> Source:
    export = {"builder": hybrids.from_builder, "mobius": hybrids.from_mobius}[exporter]
    return Source(f"{shape.name}-{exporter}", lambda options: export(shape, options.folder))


def _over_the_builder(shape: hybrids.Shape, *others: Onnx) -> list[Measurement[Any]]:
    """At its best, the builder's model has one buffer for each past and its present."""
    source = _made(shape, "builder")
    theirs, ours, stock = (
        Onnx("builder-shared", source, shares_as_given=True),
        fused(source, OURS),
        fused(source, STOCK),
    )
    goals = [Goal(each.name, theirs.name, (1.7, 2.8, 1, 1)) for each in (ours, *others)]
    goals.append(Goal(stock.name, theirs.name, [0.95] * len(_HYBRID_STEPS)))
    title = f"Random weights in the shape of {shape.name}: tokens a second"
    return [
        Speed(source, [stock, theirs, ours, *others], title, _HYBRID_STEPS, goals),
        Divergence(
            source, [theirs, stock, ours], fused(source, replace(OURS, accuracy="exact")), hybrids.VOCABULARY
        ),
    ]


def _over_masked_experts() -> Speed:
    """Six experts are chosen in both models, so a token should take as long in either."""
    sources = [_made(shape, "mobius") for shape in hybrids.DEEPSEEKS]
    exports = [Onnx(source.name, source) for source in sources]
    few, many = (fused(source, _INT4, f"{source.name}-") for source in sources)
    goals = [Goal(many.name, few.name, (0.9, None)), Goal(exports[1].name, exports[0].name, (None, None))]
    goals += [Goal(x.name, y.name, (None, None)) for x, y in zip((few, many), exports, strict=True)]
    title = "Random weights in the shape of DeepSeek, with 8 and 24 experts: tokens a second"
    return Speed(
        sources[0], [exports[0], few, many, exports[1]], title, (Step(1, 1, 64), Step(1, 128)), goals
    )


def _over_an_expanded_past() -> Speed:
    ours = [fused(LATENT, each) for each in (Fusion("onnxruntime"), Fusion("fuser"), OURS)]
    ours.append(fused(LATENT, replace(OURS, cache_type="float16")))
    goals = [Goal(each.name, "exported", (1, 5, 1)) for each in ours]
    title = "Random weights with the latent attention of DeepSeek-V2-Lite: tokens a second"
    steps = Step(1, 1, 64), Step(1, 1, 4096), Step(1, 512)
    return Speed(LATENT, [Onnx("exported", LATENT), *ours], title, steps, goals)


def _checkpoints() -> list[Measurement[Any]]:
    """`fuse hf:NAME --fast` against the same model as the other parts race it."""

    def speed(source: Source, name: str, fusion: Fusion, *steps: Step | Batch) -> Speed:
        contenders = [
            Onnx("checkpoint", from_checkpoint(name), shares_as_given=fusion.shared_cache),
            fused(source, fusion),
        ]
        goal = Goal("checkpoint", fusion.name, [0.95] * len(steps))
        return Speed(source, contenders, f"{name} from its checkpoint: tokens a second", steps, [goal])

    decoding, raced = replace(OURS, quantize="int8"), replace(_INT8, cache_type="float16")
    whispers = [Genai("checkpoint", from_checkpoint(hub.WHISPER, genai=True)), Genai("raced", WHISPER, raced)]
    return [
        speed(FLOAT, hub.SMOLLM2, decoding, Step(1, 1, 64), Step(1, 512)),
        speed(LARGE, hub.SMOLLM2_LARGE, decoding, Step(1, 1, 64), Step(1, 128)),
        speed(MINILM_FLOAT, hub.MINILM, _INT8, _sentences(1, 32), _sentences(8, 256)),
        Transcriptions(WHISPER, whispers, _SPEECHES, [Goal("checkpoint", "raced", [0.95] * len(_SPEECHES))]),
    ]


PARTS: dict[str, Sequence[Measurement[Any]]] = {
    "decoder": [
        Speed(
            TORCHAO,
            _DECODERS,
            "SmolLM2-135M (from torchao's export, unless the name says otherwise): tokens a second",
            (Step(1, 1, 64), Step(1, 1, 2048), Step(1, 512)),
            _DECODER_GOALS,
        )
    ],
    "shaped": [
        _both_targets(
            LLAMA_1B,
            "Random weights in the shape of a 1B Llama",
            *(Step(1, 1, 64), Step(1, 1, 2048), Step(1, 128), Step(8, 1, 64), Step(8, 1, 512), Step(8, 16)),
        ),
        _both_targets(TORCHAO, "SmolLM2-135M in batches", Step(8, 1, 64), Step(8, 1, 512), Step(8, 64)),
    ],
    "hybrids": [
        *_over_the_builder(
            hybrids.QWEN_WITH_VISION,
            fused(_made(hybrids.QWEN, "mobius"), _INT4, "mobius-"),
        ),
        *_over_the_builder(hybrids.LFM2),
        *_over_the_builder(hybrids.GPT_OSS),
        _over_masked_experts(),
    ],
    "latent": [_over_an_expanded_past()],
    "encoders": [
        _encoder(
            MINILM,
            optimized(hub.minilm_float, "bert", 12, 384),
            "MiniLM: tokens a second",
            [_sentences(1, 32), _sentences(8, 256)],
            least=1.6,
        ),
        _encoder(
            WHISPER_ENCODER,
            optimized(partial(hub.whisper_float, "encoder_model"), "bart", 6, 384),
            "whisper-tiny's encoder: seconds of sound a second",
            [Batch("30 seconds", 30, _sound)],
            least=None,
        ),
    ],
    "int8": _int8_encoders(),
    "contexts": [
        _over_llama_cpp(FLOAT, "SmolLM2-135M", None, 2.5),
        Perplexity(FLOAT, [fused(FLOAT, _LONG)]),
        _over_llama_cpp(LARGE, "SmolLM2-1.7B", Gguf(ggufs.LARGE, "Q4_0"), 1.6),
    ],
    "speech": [_transcribing()],
    "checkpoints": _checkpoints(),
    "quality": [
        Perplexity(TORCHAO, [*_forms(TORCHAO, "exact", "int8"), *(fused(TORCHAO, each) for each in _SHARING)])
    ],
    "quantizing": [_quantizing()],
    "frontier": _frontiers(),
    # torchao quantizes the output head too.
    "fusion": [Counts(QDQ, _forms(QDQ, "exact"), 210), Counts(TORCHAO, _forms(TORCHAO, "exact"), 211)],
    "greedy": [GreedyText(each, _forms(each, "exact", "int16", "int8"), _PROMPT) for each in (QDQ, TORCHAO)],
    "memory": [
        # onnxruntime keeps the weights of a QDQ export in four bits too.
        Memory(QDQ, _forms(QDQ, "exact", "int16", "int8"), {}),
        Memory(TORCHAO, _forms(TORCHAO, "exact", "int16", "int8"), {"fuser-exact": 0.25}),
    ],
    "commands": [
        Commands(each, [Onnx("exported", each)]) for each in (MINILM, WHISPER_ENCODER, WHISPER_DECODER)
    ],
}
