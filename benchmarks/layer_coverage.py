"""The layers that each tool fuses. `python -m benchmarks.coverage` prints this after the weights.

It counts the attention nodes that a result has gained, and the ReduceMean nodes that it has lost. Each result
is compared with its original by `verify`, which pads its inputs.
"""

import importlib.util
import json
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx_ir as ir

import fuser
from benchmarks.markdown import print_table
from benchmarks.peers import PEERS, with_transformers_optimizer


def with_ours(target: str, path: Path) -> ir.Model:
    return ir.serde.deserialize_model(fuser.fuse(path, target=target).model)


def operators(model: ir.Model) -> Counter[str]:
    return Counter(node.op_type for node in model.graph.all_nodes())


def fused_attentions(model: ir.Model) -> int:
    return sum(count for name, count in operators(model).items() if name.endswith("Attention"))


def print_layers(folder: Path) -> bool:
    """Whether every attention was fused for our own kernels, with the same results."""
    tools: dict[str, Callable[[Path], ir.Model]] = {
        "onnx-fuser --target fuser": partial(with_ours, "fuser"),
        "onnx-fuser": partial(with_ours, "onnxruntime"),
        "onnxruntime.transformers.optimizer": with_transformers_optimizer,
        **{name: PEERS[name] for name in ("onnxruntime", "onnxscript") if importlib.util.find_spec(name)},
    }
    total: Counter[str] = Counter()
    counts = {tool: Counter[str]() for tool in tools}
    for name, entry in json.loads((folder / "manifest.json").read_text()).items():
        original = ir.load(folder / name)
        had, means = fused_attentions(original), operators(original)["ReduceMean"]
        total.update(attentions=entry["attentions"] - had, means=means)
        for tool, run in tools.items():
            try:
                result = run(folder / name)
                verification = fuser.verify(folder / name, result)
            except Exception as error:  # A tool that fails on a file fuses nothing in it.
                print(f"{tool} failed on {name}: {str(error).strip()[:200]!r}", file=sys.stderr)
                counts[tool]["failed"] += 1
                continue
            gone = means - operators(result)["ReduceMean"]
            counts[tool].update(attentions=max(0, fused_attentions(result) - had), means=gone)
            counts[tool]["changed"] += not verification.passed
    columns = {
        "attentions": f"attentions in one node, of {total['attentions']}",
        "means": f"ReduceMean gone, of {total['means']}",
        "changed": "files whose results change",
        "failed": "files that fail",
    }
    print_table(
        ["tool", *columns.values()], ([tool, *map(row.__getitem__, columns)] for tool, row in counts.items())
    )
    ours = next(iter(counts.values()))
    return ours["attentions"] == total["attentions"] and not ours["changed"]
