"""What is fused in real exports, beside other tools: `python -m benchmarks.coverage [FOLDER...]`.

A folder holds models and their manifest.json, for weights or for layers.

For weights, a peer's count is the number of MatMulNBits and GatherBlockQuantized nodes that it adds; ours
counts only if the outputs still agree. "Size" is all stored tensors after over before: far above 1, a tool
has folded the weights to float.

For layers, it counts the attention nodes that a result has gained, and the ReduceMean nodes that it has lost.
Each result is compared with its original by `verify`, which pads its inputs.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import logging
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime

import fuser
from benchmarks.measuring import print_table
from fuser.storage.tensors import stored_bytes

OURS = "onnx-fuser"
FUSED = ("MatMulNBits", "GatherBlockQuantized")


def with_onnxruntime(path: Path) -> ir.Model:
    """The graph that a session runs at the default level of optimization."""
    options = onnxruntime.SessionOptions()
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder) / "optimized.onnx")
        onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return ir.serde.deserialize_model(onnx.load(options.optimized_model_filepath))


def with_onnxslim(path: Path) -> ir.Model:
    import onnxslim

    return ir.serde.deserialize_model(onnxslim.slim(onnx.load(path)))


def with_onnxsim(path: Path) -> ir.Model:
    import onnxsim

    return ir.serde.deserialize_model(onnxsim.simplify(onnx.load(path))[0])


def with_onnxscript(path: Path) -> ir.Model:
    """Its optimizer, and its fusions for onnxruntime."""
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    model: ir.Model = optimize_for_ort(ir.load(path))[0]
    return model


def with_transformers_optimizer(path: Path) -> ir.Model:
    """As the model type that fuses the most attentions, with the head counts read from the graph."""
    from onnxruntime.transformers.optimizer import optimize_model

    results = (
        ir.serde.deserialize_model(optimize_model(str(path), model_type=kind, opt_level=0).model)
        for kind in ("bert", "gpt2", "vit")
    )
    return max(results, key=lambda model: sum("Attention" in node.op_type for node in model.graph))


PEERS: dict[str, Callable[[Path], ir.Model]] = {
    "onnxruntime": with_onnxruntime,
    "onnxslim": with_onnxslim,
    "onnxsim": with_onnxsim,
    "onnxscript": with_onnxscript,
}


def with_ours(target: str, path: Path) -> ir.Model:
    return ir.serde.deserialize_model(fuser.fuse(path, target=target).model)


def operators(model: ir.Model) -> Counter[str]:
    return Counter(node.op_type for node in model.graph.all_nodes())


def fused_attentions(model: ir.Model) -> int:
    return sum(count for name, count in operators(model).items() if name.endswith("Attention"))


def fused_nodes(model: ir.Model) -> int:
    return sum(operators(model)[name] for name in FUSED)


def run_tool(tool: str, path: Path) -> tuple[int, int]:
    """The chains fused, and the bytes stored afterwards."""
    if tool != OURS:
        model = PEERS[tool](path)
        return fused_nodes(model) - fused_nodes(ir.load(path)), stored_bytes(model)
    # The manifest counts chains, and not the weights that an exporter has folded already.
    result = fuser.fuse(path, skip="recover")
    verification = fuser.verify(path, result.model)
    if not verification.passed:
        raise fuser.CheckError(verification.summary)
    return result.report.count("fused"), result.report.bytes_after


def print_weights(folder: Path, *, by_file: bool) -> bool:
    """Whether we fused all that can be, with the same results."""
    peers = [peer for peer in PEERS if importlib.util.find_spec(peer)]
    tools = [OURS, *peers]

    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    before: Counter[str] = Counter()
    after: Counter[str] = Counter()
    failures: defaultdict[str, list[str]] = defaultdict(list)
    for name, entry in json.loads((folder / "manifest.json").read_text()).items():
        path = folder / name
        row = counts[name if by_file else entry["producer"].split()[0]]
        row.update(files=1, fusable=entry["fusable"])
        for tool in tools:
            try:
                fused, size = run_tool(tool, path)
            except Exception as error:  # A tool that fails on a file fuses nothing in it.
                failures[tool].append(name)
                print(f"{tool} failed on {name}: {str(error).strip()[:200]!r}", file=sys.stderr)
                continue
            row[tool] += fused
            before[tool] += stored_bytes(ir.load(path))
            after[tool] += size

    columns = ["files", "fusable", *tools]
    totals = sum(counts.values(), Counter[str]())
    rows: list[list[object]] = [[name, *(row[key] for key in columns)] for name, row in counts.items()]
    rows.append(["total", *(totals[key] for key in columns)])
    rows.append(["files failed", "", "", *(len(failures[tool]) for tool in tools)])
    rows.append(["size", "", "", *(f"{after[tool] / max(1, before[tool]):.2f}" for tool in tools)])
    print_table(["file" if by_file else "producer", *columns], rows)
    print("Versions:", ", ".join(f"{peer} {importlib.metadata.version(peer)}" for peer in peers))
    if skipped := [peer for peer in PEERS if peer not in peers]:
        print("Not installed, so skipped:", ", ".join(skipped))
    return not failures[OURS] and totals[OURS] >= totals["fusable"]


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    models = Path(__file__).parents[1] / "onnx_models"
    parser.add_argument("folders", nargs="*", type=Path, default=[models / "exports", models / "layers"])
    parser.add_argument("--by-file", action="store_true", help="a row for each file, not for each producer")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)
    logging.disable(logging.ERROR)
    complete = True
    for folder in arguments.folders:
        if not (manifest := folder / "manifest.json").is_file():
            parser.error(f"{manifest} is missing")
        if any("attentions" in entry for entry in json.loads(manifest.read_text()).values()):
            complete &= print_layers(folder)
        else:
            complete &= print_weights(folder, by_file=arguments.by_file)
    raise SystemExit(not complete)


if __name__ == "__main__":
    main()
