"""int4 encoders, fused, against the float ones through onnxruntime's optimizer and dynamic int8."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from benchmarks import newcomer
from benchmarks.hub import cached
from benchmarks.race.contenders import Contender, Fusion, Source, excused, fused, made
from benchmarks.race.options import Options
from benchmarks.race.sizes import stored_bytes
from benchmarks.race.tables import Goal, Heat, print_goals, print_rates
from benchmarks.race.timing import Deployed, Turn, interleave, turn_of
from fuser.run.engine import Arrays

OURS, STOCK, PEER = Fusion("fuser"), Fusion("onnxruntime"), "optimizer-int8"
NAMES = ("exported", STOCK.name, OURS.name, PEER)


@dataclass(frozen=True)
class Encoder:
    name: str  # among the models of benchmarks.newcomer
    title: str
    float_model: Callable[[], Path]
    family: str  # as onnxruntime's optimizer names it
    heads: int
    hidden: int
    feeds: Callable[[], Mapping[str, tuple[int, Arrays]]]  # each with the work that it holds
    goals: Sequence[float | None]

    def int4(self, options: Options) -> Path:
        return cached(newcomer.FOLDER / f"{self.name}.onnx", newcomer.MODELS[self.name])

    def optimized(self, options: Options) -> Path:
        return cached(options.folder / "made" / f"{self.name}-{PEER}.onnx", self._optimize)

    def _optimize(self, output: Path) -> None:
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        logging.getLogger().setLevel(logging.ERROR)
        model = optimize_model(str(self.float_model()), self.family, self.heads, self.hidden).model
        quantize_dynamic(
            model,
            output,
            op_types_to_quantize=["MatMul", "Attention"],  # an integer convolution is slower than a float one
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )


def _sentences() -> dict[str, tuple[int, Arrays]]:
    feeds = {}
    for batch, length in ((1, 32), (8, 256)):
        tokens = np.random.default_rng(0).integers(1000, 30000, (batch, length))
        feed: Arrays = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
        feeds[f"{batch}x{length} tokens"] = tokens.size, feed | {"token_type_ids": np.zeros_like(tokens)}
    return feeds


def _sound() -> dict[str, tuple[int, Arrays]]:
    features = np.random.default_rng(0).uniform(-1, 1, (1, 80, 3000)).astype(np.float32)
    return {"30 seconds": (30, {"input_features": features})}


ENCODERS = (
    Encoder(
        "minilm", "MiniLM: tokens a second", newcomer.float_minilm, "bert", 12, 384, _sentences, (1.6, 1.6)
    ),
    Encoder(
        "whisper_encoder_model",
        "whisper-tiny's encoder: seconds of sound a second",
        lambda: newcomer.float_whisper() / "encoder_model.onnx",
        "bart",
        6,
        384,
        _sound,
        (None,),
    ),
)


def run(options: Options) -> None:
    for encoder in ENCODERS:
        int4, peer = Source(encoder.name, encoder.int4), Source(PEER, encoder.optimized)
        contenders = [
            Contender("exported", int4),
            fused(int4, STOCK),
            fused(int4, OURS),
            Contender(PEER, peer),
        ]
        paths = {contender.name: path for contender, path in made(contenders, options).items()}
        if paths and not options.prepare:
            _race(encoder, paths, options)


def _race(encoder: Encoder, paths: Mapping[str, Path], options: Options) -> None:
    heats = []
    for title, (work, feed) in encoder.feeds().items():
        turns: dict[str, Turn] = {}
        for name, path in paths.items():
            with excused(f"{name}, {title}"):
                turns[name] = turn_of(Deployed(path, options.threads).prepare(feed))
        heats.append(Heat(title, work, interleave(turns, options.rounds)))
    print_rates(encoder.title, heats, {name: stored_bytes(path) for name, path in paths.items()})
    print_goals(
        heats, [Goal(OURS.name, PEER, encoder.goals), Goal(OURS.name, "exported", [None] * len(heats))]
    )
