"""How far a fused decoder strays from its export: in the likelihood of a text, and in what it writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.measuring import print_table
from benchmarks.models.hub import MissingError
from benchmarks.race.contenders import Measurement, Onnx, Options, Source, excused, verdict
from benchmarks.race.running import Decoder, OnnxModel

Logs = list[NDArray[np.float32]]
"""For each chunk, the logarithms of the next token's probabilities."""

CHUNK = 128
GREEDY_TOKENS = 24
RANDOM_TOKENS = 2 * CHUNK
EXACT_LOGITS = 1e-3
_DISTANCES = ("mean KL", "largest KL", "same likeliest token")


class Perplexity(Measurement[Onnx]):
    """On the text of Python's own help topics."""

    def run(self, chosen: Sequence[Onnx], options: Options) -> None:
        pydoc = "\n".join(topics[name] for name in sorted(topics))
        text = np.array(tokenizer_of(self.source).encode(pydoc).ids[: options.tokens + 1], np.int64)
        chunks, answers = _chunks(text[:-1]), _chunks(text[1:])
        original = _logs(OnnxModel(self.source.find(options), options.threads), chunks)
        rows = [["exported", *_scores(original, original, answers)]]
        for contender in chosen:
            with excused(contender.name):
                logs = _logs(contender.load(options), chunks)
                rows.append([contender.name, *_scores(logs, original, answers)])
        print(f"### Against {self.source.name} as exported, on {len(text) - 1:,} pydoc tokens\n")
        print_table(["contender", "perplexity", *_DISTANCES], rows)


@dataclass(frozen=True)
class Divergence(Measurement[Onnx]):
    """For random weights, to which no text is likelier than another: on random tokens."""

    reference: Onnx
    vocabulary: int

    def prepare(self, chosen: Sequence[Onnx], options: Options) -> None:
        self.reference.path(options)

    def run(self, chosen: Sequence[Onnx], options: Options) -> None:
        chunks = _chunks(np.random.default_rng(0).integers(0, self.vocabulary, RANDOM_TOKENS))
        exact, rows = _logs(self.reference.load(options), chunks), []
        for contender in chosen:
            with excused(contender.name):
                rows.append([contender.name, *_distances(_logs(contender.load(options), chunks), exact)])
        print(f"### {self.source.name} against `{self.reference.name}`, on {RANDOM_TOKENS} random tokens\n")
        print_table(["contender", *_DISTANCES], rows)


@dataclass(frozen=True)
class GreedyText(Measurement[Onnx]):
    prompt: str

    def run(self, chosen: Sequence[Onnx], options: Options) -> None:
        tokenizer = tokenizer_of(self.source)
        prompt = tokenizer.encode(self.prompt).ids
        path = self.source.find(options)
        wanted, wanted_logits = _generate(OnnxModel(path, options.threads, optimize=False), prompt)
        rows = []
        for contender in chosen:
            tokens, logits = _generate(contender.load(options), prompt)
            same = int(np.cumprod(np.equal(tokens, wanted)).sum())
            shared = len(prompt) + same  # later rows follow different tokens
            error = float(np.abs(logits - wanted_logits)[:shared].max())
            goal = verdict(tokens == wanted and error <= EXACT_LOGITS, f"same, within {EXACT_LOGITS:g}")
            is_exact = contender.fusion and contender.fusion.accuracy == "exact"
            text = "same" if tokens == wanted else f"differs at token {same + 1}"
            rows.append([contender.name, text, f"{error:.1e}", goal if is_exact else ""])
        print(f"### Against {self.source.name} with optimization off\n")
        print_table(["contender", f"{GREEDY_TOKENS} greedy tokens", "largest logit difference", "goal"], rows)
        print(f"The original's text: {tokenizer.decode(wanted)!r}\n")


def tokenizer_of(source: Source) -> Any:
    try:
        from tokenizers import Tokenizer
    except ModuleNotFoundError as error:
        raise MissingError("it needs the tokenizers package: pip install '.[benchmarks]'") from error
    assert source.tokenizer
    return Tokenizer.from_file(str(source.tokenizer()))


def _generate(model: OnnxModel, prompt: list[int]) -> tuple[list[int], NDArray[np.float32]]:
    """The greedy tokens, and the logits at every position of the prompt and of those fed back."""
    read = Decoder(model).reader(len(prompt) + GREEDY_TOKENS)
    tokens: list[int] = []
    rows = []
    for _ in range(GREEDY_TOKENS):
        rows.append(read(np.array(tokens[-1:] or prompt, np.int64)))
        tokens.append(int(rows[-1][-1].argmax()))
    return tokens, np.concatenate(rows)


def _chunks(tokens: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """The last token of every CHUNK goes alone, because one token takes other kernels than many do."""
    return np.split(tokens, [cut for cut in range(1, len(tokens)) if cut % CHUNK in (0, CHUNK - 1)])


def _logs(model: OnnxModel, chunks: list[NDArray[np.int64]]) -> Logs:
    read = Decoder(model).reader(sum(map(len, chunks)))
    return [log_softmax(read(chunk)) for chunk in chunks]


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """In place."""
    logits -= logits.max(-1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
    return logits


def divergences(logs: NDArray[np.float32], original: NDArray[np.float32]) -> NDArray[np.float32]:
    """The KL at each position. Adding q - p, whose sum is zero, makes every term positive, so rounding cannot
    hide a tiny KL."""
    gap = logs - original
    return np.asarray((np.exp(original) * (np.expm1(gap) - gap)).sum(-1))


def _scores(logs: Logs, original: Logs, answers: list[NDArray[np.int64]]) -> list[str]:
    losses = [-ours[np.arange(len(answer)), answer] for ours, answer in zip(logs, answers, strict=True)]
    return [f"{np.exp(np.concatenate(losses).mean(dtype=np.float64)):.4f}", *_distances(logs, original)]


def _distances(logs: Logs, original: Logs) -> list[str]:
    pairs = list(zip(logs, original, strict=True))
    divergence = np.concatenate([divergences(ours, theirs) for ours, theirs in pairs])
    agreements = [ours.argmax(-1) == theirs.argmax(-1) for ours, theirs in pairs]
    return [
        f"{divergence.mean():.2e}",
        f"{divergence.max():.1e}",
        f"{np.concatenate(agreements).mean():.1%}",
    ]
