"""What is fused in real exports, beside other tools: `python -m benchmarks.coverage [FOLDER...]`.

A folder holds models and their manifest.json, for layers or for weights. For weights, a peer's count is the
number of
MatMulNBits and GatherBlockQuantized nodes that it adds; ours counts only if the outputs still agree.
"Size" is all stored tensors after over before: far above 1, a tool has folded the weights to float.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import logging
import sys
from collections import Counter, defaultdict
from pathlib import Path

import onnx_ir as ir
import onnxruntime

import fuser
from benchmarks.layer_coverage import print_layers
from benchmarks.markdown import print_table
from benchmarks.peers import PEERS
from fuser.storage.tensors import stored_bytes

OURS = "onnx-fuser"
FUSED = ("MatMulNBits", "GatherBlockQuantized")


def fused_nodes(model: ir.Model) -> int:
    return sum(node.op_type in FUSED for node in model.graph.all_nodes())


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
