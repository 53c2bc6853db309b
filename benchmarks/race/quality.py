"""What each accuracy mode and cache type costs SmolLM2, on the text of Python's own help topics."""

from collections.abc import Iterable
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from benchmarks.markdown import print_table
from benchmarks.race.contenders import Contender, Fusion, MissingError, Source, excused, fused, made
from benchmarks.race.options import Options
from benchmarks.race.sources import TORCHAO
from benchmarks.race.steps import Decoder
from benchmarks.smollm2.exports import tokenizer_file

Logs = list[NDArray[np.float32]]
"""For each chunk, the logarithms of the next token's probabilities."""

CHUNK = 128
CONTENDERS = tuple(
    fused(TORCHAO, fusion)
    for fusion in (
        Fusion("onnxruntime", "exact"),
        Fusion("onnxruntime", "exact", shared_cache=True),
        Fusion("onnxruntime", "int8"),
        Fusion("onnxruntime", "int8", shared_cache=True),
        Fusion("fuser", "exact"),
        Fusion("fuser", "int8"),
        *(
            Fusion("fuser", accuracy, shared_cache=True, cache_type=cache_type)
            for accuracy in ("exact", "int16", "int8")
            for cache_type in (None, "float16")
        ),
    )
)
NAMES = tuple(contender.name for contender in CONTENDERS)


def run(options: Options) -> None:
    compare(TORCHAO, CONTENDERS, options)


def compare(source: Source, contenders: Iterable[Contender], options: Options) -> None:
    paths = made(contenders, options)
    if options.prepare or not paths:
        return
    with excused("quality"):
        text = _text(options.tokens + 1)
        chunks, answers = _chunks(text[:-1]), _chunks(text[1:])
        original = _logs(Decoder(source.find(options), options.threads, shared=False), chunks)
        rows = [["exported", *_scores(original, original, answers)]]
        for contender, path in paths.items():
            with excused(contender.name):
                logs = _logs(Decoder(path, options.threads, contender.shared), chunks)
                rows.append([contender.name, *_scores(logs, original, answers)])
        print(f"### SmolLM2-135M against its {source.name} export, on {len(text) - 1:,} pydoc tokens\n")
        print_table(["contender", "perplexity", "mean KL", "largest KL", "same likeliest token"], rows)


def _text(count: int) -> NDArray[np.int64]:
    try:
        from tokenizers import Tokenizer
    except ModuleNotFoundError as error:
        raise MissingError("it needs the tokenizers package: pip install '.[benchmarks]'") from error
    text = "\n".join(topics[name] for name in sorted(topics))
    return np.array(Tokenizer.from_file(str(tokenizer_file())).encode(text).ids[:count], np.int64)


def _chunks(tokens: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """The last token of every CHUNK goes alone, because one token takes other kernels than many do."""
    return np.split(tokens, [cut for cut in range(1, len(tokens)) if cut % CHUNK in (0, CHUNK - 1)])


def _logs(decoder: Decoder, chunks: list[NDArray[np.int64]]) -> Logs:
    logs = decoder.read(chunks)
    for logits in logs:
        logits -= logits.max(-1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
    return logs


def _scores(logs: Logs, original: Logs, answers: list[NDArray[np.int64]]) -> list[str]:
    losses, divergences, agreements = [], [], []
    for ours, theirs, answer in zip(logs, original, answers, strict=True):
        losses.append(-ours[np.arange(len(answer)), answer])
        # Adding q - p, whose sum is zero, makes every term positive, so rounding cannot hide a tiny KL.
        gap = ours - theirs
        divergences.append((np.exp(theirs) * (np.expm1(gap) - gap)).sum(-1))
        agreements.append(ours.argmax(-1) == theirs.argmax(-1))
    divergence = np.concatenate(divergences)
    return [
        f"{np.exp(np.concatenate(losses).mean(dtype=np.float64)):.4f}",
        f"{divergence.mean():.2e}",
        f"{divergence.max():.1e}",
        f"{np.concatenate(agreements).mean():.1%}",
    ]
