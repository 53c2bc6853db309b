"""The costs of MoE and QMoE in the stock profile: `python -m benchmarks.expert_costs`.

One block is written as that operator, and with products of their own for each expert. A cost is the time of
the first over that of the second. Each run has another routing.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from msgspec.structs import replace

import fuser
from benchmarks.layer_costs import opened
from benchmarks.measuring import print_table
from fuser.probing.model_builder import ModelBuilder
from fuser.targets.profile_files import load_profile, to_toml

EXPERTS, CHOSEN, WIDTH, INNER = 16, 4, 1024, 512
TOKENS = (1, 8, 128)
FORMS: dict[str, dict[str, Any]] = {
    "MoE": {},
    "QMoE": {"quantize": "int4"},
    "QMoE, int8 activations": {"quantize": "int4", "accuracy": "int8"},
}


def block() -> onnx.ModelProto:
    built, random = ModelBuilder(), np.random.default_rng(0)
    first, down = (
        random.standard_normal((EXPERTS, n, k), np.float32) / k**0.5
        for n, k in ((2 * INNER, WIDTH), (WIDTH, INNER))
    )
    x, logits = (
        built.declare(np.float32, ("tokens", n), name) for name, n in (("x", WIDTH), ("logits", EXPERTS))
    )
    settings: dict[str, Any] = {"k": CHOSEN, "activation_type": "swiglu", "swiglu_fusion": 1}
    built.node("MoE", x, logits, first, None, down, outputs=["y"], domain="com.microsoft", **settings)
    built.output("y", np.float32, ("tokens", WIDTH))
    return built.model()


def contenders(options: dict[str, Any]) -> Iterator[onnx.ModelProto]:
    """Both come from our own node, as those of an export do."""
    ours, shipped = fuser.fuse(block(), target="fuser", **options).model, load_profile("onnxruntime")
    with tempfile.TemporaryDirectory() as folder:
        for assumed in (2.0, 0.5):
            costs = {name: replace(shipped.operators[name], cost=assumed) for name in ("MoE", "QMoE")}
            profile = replace(shipped, operators={**shipped.operators, **costs})
            (target := Path(folder, f"{assumed}.toml")).write_text(to_toml(profile))
            yield fuser.fuse(ours, target=target, runtime_version="1.31").model


def cost(sessions: list[onnxruntime.InferenceSession], tokens: int, rounds: int) -> float:
    random, seconds = np.random.default_rng(0), np.empty((rounds, len(sessions)))
    for times in seconds:
        feed = {
            x.name: random.standard_normal((tokens, x.shape[1]), np.float32) for x in sessions[0].get_inputs()
        }
        for index, session in enumerate(sessions):
            start = time.perf_counter()
            session.run(None, feed)
            times[index] = time.perf_counter() - start
    return float(np.median(seconds[:, 1] / seconds[:, 0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    args, rows = parser.parse_args(), []
    for name, options in FORMS.items():
        sessions = [opened(model, args.threads, optimize=True) for model in contenders(options)]
        found = [cost(sessions, tokens, args.rounds) for tokens in TOKENS]
        rows.append([name, *(f"{x:.2f}" for x in (*found, statistics.geometric_mean(found)))])
    print_table(["operator", *(f"{tokens} rows" for tokens in TOKENS), "cost"], rows)


if __name__ == "__main__":
    main()
