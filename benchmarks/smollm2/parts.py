"""The parts of the benchmark. Each prints a Markdown table, and returns how its goals fared."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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
from fuser.run.bench.benchmark import bench
from fuser.run.engine import SessionSettings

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


def greedy(forms: Forms, options: Namespace) -> list[Goal]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tokenizer_file()))
    prompt = tokenizer.encode(PROMPT).ids

    original = LanguageModel(
        forms.path(AS_EXPORTED), SessionSettings(optimize=False, threads=options.threads)
    )
    want_tokens, want_logits = original.generate(prompt, options.tokens)
    del original

    rows, goals = [], []
    for form, (target, _) in FUSIONS.items():
        model = LanguageModel(
            forms.path(form), SessionSettings(tiled=target == "fuser", threads=options.threads)
        )
        tokens, logits = model.generate(prompt, options.tokens)
        same = int(np.cumprod(np.equal(tokens, want_tokens)).sum())
        shared = len(prompt) + same  # later rows follow different tokens
        error = float(np.abs(logits - want_logits)[:shared].max())
        verdict = "same" if tokens == want_tokens else f"differs at token {same + 1}"
        rows.append([form, verdict, f"{error:.1e}"])
        if form in EXACT_FORMS:
            met = tokens == want_tokens and error <= 1e-3
            goals.append(
                Goal(f"{form}: same greedy text, logits within 1e-3", f"{verdict}, {error:.1e}", met)
            )
    header = ["form", f"{options.tokens} greedy tokens", "largest logit difference"]
    print_section(f"{forms.producer}: greedy text against the unoptimized original", header, rows)
    print(f"The original's text: {tokenizer.decode(want_tokens)!r}\n")
    return goals


def memory(forms: Forms, options: Namespace) -> list[Goal]:
    names = [AS_EXPORTED, *FUSIONS]
    result = bench(
        [forms.path(name) for name in names], depth=[options.depth], threads=options.threads, rounds=1
    )
    _, prefill = result.measurements
    rss = {name: timing.rss_bytes for name, timing in zip(names, prefill.timings, strict=True)}
    rows = [
        [name, f"{load.seconds:.1f} s", f"{rss[name] / 1e6:,.0f} MB"]
        for name, load in zip(names, result.loads, strict=True)
    ]
    print_section(
        f"{forms.producer}: loading, and memory at depth {options.depth}", ["form", "load", "RSS"], rows
    )

    if forms.producer == "qdq":  # onnxruntime keeps its weights in four bits too
        return []
    share = rss["fuser exact"] / rss[AS_EXPORTED]
    return [Goal("fuser exact: at most 25% of the RSS as exported", f"{share:.1%}", share <= 0.25)]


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
