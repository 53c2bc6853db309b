"""Models fused for WebGPU, run on that provider: `python -m benchmarks.webgpu [FOLDER_OR_FILE...]`.

Each is compared with its original on the CPU with optimization off, on the inputs of `verify`, which has
padded batches and caches. onnxruntime says where it placed each node. Nothing is timed.

With --quantize, a result must pass --check on the CPU, and then give the same on WebGPU.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

import fuser
from benchmarks.measuring import print_row
from fuser.probing.runtimes import CPU, WEBGPU, Provider, nodes_on
from fuser.registry import is_packed, operator_of
from fuser.run.engine import UNSHARED, Arrays, Shared
from fuser.run.inputs.feeds import Feeder
from fuser.run.measured import MeasuredModel
from fuser.run.verify.comparing import choose_tolerance, coarsest_accuracy, coarsest_type
from fuser.run.verify.pair import ModelPair

_HEADINGS = ("file", "results", "largest error", "nodes written", "of them on the CPU")


@dataclass(frozen=True)
class Outcome:
    problem: str | None
    """How the results differ from the original's, if they do."""
    error: float
    """The largest, as a share of the output's size."""
    runs: int
    placed: Counter[str]
    """The fused nodes that WebGPU ran, by type."""
    written: int
    """The low-bit nodes, and the other new ones that read or give floats."""
    strays: Counter[str]
    """Those of them that onnxruntime gave to the CPU."""
    counting: int
    """The other new nodes on the CPU. They compute sizes and positions, in int64, which WebGPU lacks."""
    made_at_load: Counter[str]
    """The nodes on the CPU that onnxruntime's own optimizer made."""


def on_webgpu(
    provider: Provider, given: Path | onnx.ModelProto, model: onnx.ModelProto, *, lossy: bool = False
) -> Outcome:
    """A `lossy` model cannot match its original, so it is compared with itself on the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        original = MeasuredModel(given, "the original", Path(folder, "a.onnx"))
        result = MeasuredModel(model, "the result", Path(folder, "b.onnx"))
        # onnxruntime tells nodes by their names, which a model need not give.
        for place, node in enumerate(result.model.graph.all_nodes()):
            node.meta["name"], node.name = node.name, str(place)
        reference = MeasuredModel(model, "the result", Path(folder, "c.onnx")) if lossy else original
        pair = ModelPair(reference, result, Feeder(original))
        expected = pair.outputs(reference, pair.reference(exact=True))
        session = provider.session(str(result.copy), fallback=True)

    def run(feed: Arrays, names: Sequence[str] | None = None, shared: Shared = UNSHARED) -> Arrays:
        names = names or [output.name for output in session.get_outputs()]
        arrays = {each.name: feed[each.name] for each in session.get_inputs()}
        return dict(zip(names, session.run(names, arrays), strict=True))

    convention = pair.convention
    actual = [convention.comparable(convention.run_result(run, feed), feed, cut=False) for feed in pair.feeds]
    dtype, accuracy = coarsest_type(original), coarsest_accuracy(result.model)
    found = pair.compare(expected, actual, choose_tolerance(dtype, accuracy, None, None))
    problem = next((f"{each.name} {each.problem}" for each in found if each.problem), None)

    on_device, on_cpu = nodes_on(provider.name, session), nodes_on(CPU, session)
    nodes = {node.name: node for node in result.model.graph.all_nodes()}
    before = {(node.name, node.op_type) for node in original.model.graph.all_nodes()}
    new = {
        name
        for name, node in nodes.items()
        if (node.meta["name"], node.op_type) not in before or is_packed(node)
    }
    written = {name for name in new if _has_floats(result, nodes[name])}
    return Outcome(
        problem,
        max(each.relative_error or 0.0 for each in found),
        len(actual),
        Counter(kind for name, kind in on_device.items() if name in nodes and operator_of(nodes[name])),
        len(written),
        Counter(kind for name, kind in on_cpu.items() if name in written),
        len((new - written) & on_cpu.keys()),
        Counter(kind for name, kind in on_cpu.items() if name not in nodes),
    )


def _has_floats(subject: MeasuredModel, node: ir.Node) -> bool:
    types = (subject.shapes.fact(value).dtype for value in (*node.inputs[:1], *node.outputs))
    return node.op_type != "Shape" and any(dtype is None or dtype.is_floating_point() for dtype in types)


def sweep(provider: Provider, paths: list[Path], options: dict[str, Any]) -> bool:
    """Whether every result agrees, with every node that was written on WebGPU."""
    totals, placed, made_at_load = Counter[str](), Counter[str](), Counter[str]()
    print_row(_HEADINGS)
    print_row(["---"] * len(_HEADINGS))
    for path in paths:
        try:
            lossy = "quantize" in options
            model = fuser.fuse(path, target="webgpu", check=lossy, **options).model
            outcome = on_webgpu(provider, path, model, lossy=lossy)
        except Exception as error:  # onnxruntime's exceptions have no other common base.
            print_row([path.name, f"fails: {' '.join(str(error).split())[-200:]}", "", "", ""])
            totals.update(files=1)
            continue
        strays = _listed(outcome.strays)
        print_row([path.name, outcome.problem or "agree", f"{outcome.error:.1e}", outcome.written, strays])
        totals.update(files=1, agree=int(not outcome.problem), runs=outcome.runs, written=outcome.written)
        totals.update(strays=outcome.strays.total(), counting=outcome.counting)
        placed += outcome.placed
        made_at_load += outcome.made_at_load
    print(
        f"\nOn {provider.description}:"
        f"\n{totals['agree']} of {totals['files']} files agree, in {totals['runs']} runs."
        f"\nOf {totals['written']} new nodes with floats, {totals['strays']} ran on the CPU."
        f"\nSo did {totals['counting']} new nodes that compute sizes and positions."
        f"\nNodes that onnxruntime made at load, and ran on the CPU: {_listed(made_at_load)}."
        f"\nFused nodes on WebGPU: {_listed(placed)}."
    )
    return totals["agree"] == totals["files"] and not totals["strays"]


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    models = Path(__file__).parents[1] / "onnx_models"
    parser.add_argument("models", nargs="*", type=Path, default=[models / "exports", models / "layers"])
    for option in ("--accuracy", "--quantize", "--skip"):
        parser.add_argument(option, help="as for fuse")
    arguments = vars(parser.parse_args())
    paths = [
        x
        for path in arguments.pop("models")
        for x in (sorted(path.glob("*.onnx")) if path.is_dir() else [path])
    ]
    try:
        provider = Provider(WEBGPU)
    except fuser.FuserError as error:
        parser.error(str(error))
    raise SystemExit(not sweep(provider, paths, {key: value for key, value in arguments.items() if value}))


if __name__ == "__main__":
    main()
