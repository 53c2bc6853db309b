"""Other tools that optimize a graph. Each takes a model's path, and gives its result."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime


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
