"""Chains fused in real exports, beside other tools: `python -m benchmarks.coverage [FOLDER]`.

FOLDER holds the models and their manifest.json. Every tool is run. A peer's count is the number of
MatMulNBits and GatherBlockQuantized nodes that it adds; ours counts only if the outputs still agree.
"Size" is all stored tensors after over before: far above 1, a tool has folded the weights to float.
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
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime

import fuser
from benchmarks.markdown import print_table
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


PEERS: dict[str, Callable[[Path], ir.Model]] = {
    "onnxruntime": with_onnxruntime,
    "onnxslim": with_onnxslim,
    "onnxsim": with_onnxsim,
    "onnxscript": with_onnxscript,
}


def fused_nodes(model: ir.Model) -> int:
    return sum(node.op_type in FUSED for node in model.graph.all_nodes())


def run_tool(tool: str, path: Path) -> tuple[int, int]:
    """The chains fused, and the bytes stored afterwards."""
    if tool != OURS:
        model = PEERS[tool](path)
        return fused_nodes(model) - fused_nodes(ir.load(path)), stored_bytes(model)
    result = fuser.fuse(path)
    verification = fuser.verify(path, result.model)
    if not verification.passed:
        raise fuser.CheckError(verification.summary)
    return result.report.count("fused"), result.report.bytes_after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "folder", nargs="?", type=Path, default=Path(__file__).parents[1] / "onnx_models/exports"
    )
    parser.add_argument("--by-file", action="store_true", help="a row for each file, not for each producer")
    arguments = parser.parse_args()
    manifest_path = arguments.folder / "manifest.json"
    if not manifest_path.is_file():
        parser.error(f"{manifest_path} is missing")
    onnxruntime.set_default_logger_severity(4)
    logging.disable(logging.WARNING)
    peers = [peer for peer in PEERS if importlib.util.find_spec(peer)]
    tools = [OURS, *peers]

    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    before: Counter[str] = Counter()
    after: Counter[str] = Counter()
    failures: defaultdict[str, list[str]] = defaultdict(list)
    for name, entry in json.loads(manifest_path.read_text()).items():
        path = arguments.folder / name
        row = counts[name if arguments.by_file else entry["producer"].split()[0]]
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
    print_table(["file" if arguments.by_file else "producer", *columns], rows)
    print("Versions:", ", ".join(f"{peer} {importlib.metadata.version(peer)}" for peer in peers))
    if skipped := [peer for peer in PEERS if peer not in peers]:
        print("Not installed, so skipped:", ", ".join(skipped))
    if failures[OURS] or totals[OURS] < totals["fusable"]:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
