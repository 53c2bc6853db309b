"""The parts of the benchmark. Each prints a Markdown table, and returns how its goals fared."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.gemm import measure
from benchmarks.gemm_contenders import Form
from benchmarks.gemm_tables import BASELINES, speed_ups
from benchmarks.hub import BLOCK_SIZE
from benchmarks.markdown import print_table
from benchmarks.smollm2.exports import tokenizer_file
from benchmarks.smollm2.forms import AS_EXPORTED, FUSIONS, Forms
from benchmarks.smollm2.language import LanguageModel
from fuser.runtime.bench.benchmark import bench
from fuser.runtime.engine import Settings

PROMPT = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n"
EXACT_FORMS = ("stock exact", "fuser exact")
WEIGHTS = {"qdq": 210, "torchao": 211}  # torchao quantizes the output head too
KERNEL_SHAPES = ((576, 1536), (1536, 576), (4096, 4096))


@dataclass(frozen=True)
class Goal:
    text: str
    measured: str
    met: bool


def print_section(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"### {title}\n")
    print_table(header, rows)


def fusion(forms: Forms, options: Namespace) -> list[Goal]:
    rows, goals = [], []
    for form in EXACT_FORMS:
        report = forms.report(form)
        fused, found = report.count("fused"), len(report.weights)
        counts = f"{fused} of {found}"
        nodes = f"{sum(report.operators_before.values())} to {sum(report.operators_after.values())}"
        sizes = f"{report.bytes_before / 1e6:.0f} to {report.bytes_after / 1e6:.0f} MB"
        exact = sum(weight.proof == "bit-exact" for weight in report.weights)
        rows.append([form, counts, str(exact), nodes, sizes])
        goals.append(Goal(f"{form}: all weights fused", counts, fused == found == WEIGHTS[forms.producer]))
    print_section(f"{forms.producer}: fusion", ["form", "weights fused", "bit-exact", "nodes", "size"], rows)
    return goals


def quality(forms: Forms, options: Namespace) -> list[Goal]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tokenizer_file()))
    prompt = tokenizer.encode(PROMPT).ids
    text = tokenizer.encode(Path(__file__).with_name("text.txt").read_text()).ids

    original = LanguageModel(forms.path(AS_EXPORTED), Settings(optimize=False, threads=options.threads))
    want_tokens, want_logits = original.generate(prompt, options.tokens)
    want_perplexity, want_choices = original.score(text)
    del original

    rows, goals = [["original, unoptimized", "-", "-", f"{want_perplexity:.4f}", "-"]], []
    for form, (target, _) in FUSIONS.items():
        model = LanguageModel(forms.path(form), Settings(tiled=target == "fuser", threads=options.threads))
        tokens, logits = model.generate(prompt, options.tokens)
        perplexity, choices = model.score(text)
        same = int(np.cumprod(np.equal(tokens, want_tokens)).sum())
        shared = len(prompt) + same  # later rows follow different tokens
        error = float(np.abs(logits - want_logits)[:shared].max())
        greedy = "same" if tokens == want_tokens else f"differs at token {same + 1}"
        rows.append(
            [form, greedy, f"{error:.1e}", f"{perplexity:.4f}", f"{np.mean(choices == want_choices):.1%}"]
        )
        if form in EXACT_FORMS:
            met = tokens == want_tokens and error <= 1e-3
            goals.append(Goal(f"{form}: same greedy text, logits within 1e-3", f"{greedy}, {error:.1e}", met))
    header = [
        "form",
        f"{options.tokens} greedy tokens",
        "largest logit difference",
        "perplexity",
        "top-1 agreement",
    ]
    print_section(f"{forms.producer}: quality (perplexity and top-1 on {len(text)} tokens)", header, rows)
    print(f"The original's text: {tokenizer.decode(want_tokens)!r}\n")
    return goals


def speed(forms: Forms, options: Namespace) -> list[Goal]:
    names = [AS_EXPORTED, *FUSIONS]
    result = bench(
        [forms.path(name) for name in names],
        depth=[options.depth],
        threads=options.threads,
        rounds=options.rounds,
        turn_seconds=0.1,
    )
    decode, prefill = (dict(zip(names, each.timings, strict=True)) for each in result.measurements)
    rows = []
    for name, load in zip(names, result.loads, strict=True):
        rows.append([name, f"{load.seconds:.1f} s", f"{prefill[name].rss_bytes / 1e6:,.0f} MB"])
        for timing in (decode[name], prefill[name]):
            rows[-1] += [f"{timing.tokens_per_second:.1f}", f"{timing.spread:.0%}", f"{timing.speedup:.2f}x"]
    header = [
        "form",
        "load",
        "RSS",
        "decode tok/s",
        "spread",
        "speedup",
        "prefill tok/s",
        "spread",
        "speedup",
    ]
    print_section(
        f"{forms.producer}: speed at depth {options.depth}, {options.threads} threads", header, rows
    )

    if forms.producer == "qdq":
        return [
            at_least("fuser int8: decode over as exported", decode["fuser int8"].speedup, 1.15),
            at_least("fuser int8: prefill over as exported", prefill["fuser int8"].speedup, 1.5),
        ]
    share = prefill["fuser exact"].rss_bytes / prefill[AS_EXPORTED].rss_bytes
    return [
        at_least("fuser exact: decode over as exported", decode["fuser exact"].speedup, 2),
        Goal("fuser exact: at most 25% of the RSS as exported", f"{share:.1%}", share <= 0.25),
    ]


def kernels(options: Namespace) -> list[Goal]:
    """The operator alone, on this model's layers and one of Llama-2's; benchmarks/gemm.py has many more."""
    settings = Namespace(megabytes=128, threads=[options.threads], seconds=0.1 * options.rounds)
    baselines = {mode: BASELINES[mode] for mode in ("int8", "exact")}
    cases = [
        case
        for k, n in KERNEL_SHAPES
        for case in measure(
            Form(k, n, BLOCK_SIZE, "none"), [*baselines, *baselines.values()], [1, 128], settings
        )
    ]
    print("### Kernels: speed-up over stock MatMulNBits\n")
    speed_ups(cases, baselines)
    return [
        at_least(
            f"kernel, {mode} at M={m} over {baselines[mode]}",
            geometric_mean(case.speed_up(mode, baselines[mode]) for case in cases if case.m == m),
            goal,
        )
        for mode, m, goal in (("int8", 1, 1), ("int8", 128, 1), ("exact", 1, 2.5))
    ]


def at_least(text: str, ratio: float, goal: float) -> Goal:
    return Goal(f"{text}, at least {goal:g}x", f"{ratio:.2f}x", ratio >= goal)
