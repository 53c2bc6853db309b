"""onnx.reference, for an original that onnxruntime cannot load."""

import warnings
from pathlib import Path

import numpy as np
import onnx

from fuser.run.engine import Arrays, EngineError, Shared


class Evaluator:
    """It is run as an Engine is."""

    def __init__(self, model: bytes, data_folder: Path | None) -> None:
        from onnx.reference.ops import load_op  # it is slow to import

        self._model = onnx.load_from_string(model)
        if data_folder:
            onnx.load_external_data_for_model(self._model, str(data_folder))
        # Quantizers write blocks into models of older opsets, and the latest definition includes the earlier.
        blocked = type("DequantizeLinear", (load_op("", "DequantizeLinear"),), {"op_domain": ""})
        old = any(entry.domain == "" and entry.version < 21 for entry in self._model.opset_import)
        self._operators = [blocked] * old

    def run(self, feed: Arrays, names: list[str] | None, shared: Shared) -> Arrays:
        from onnx.reference import ReferenceEvaluator

        if shared:
            raise EngineError("onnx.reference cannot write into the buffer of an input")
        graph = self._model.graph
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                evaluator = ReferenceEvaluator(self._model, new_ops=self._operators)
                results = evaluator.run(names, {x.name: feed[x.name] for x in graph.input if x.name in feed})
        except Exception as error:  # each operator raises what numpy does
            raise EngineError(
                f"onnx.reference cannot run it: {' '.join(str(error).split())[:400]}"
            ) from error
        arrays = (np.asarray(each) if isinstance(each, np.generic) else each for each in results)
        return dict(zip(names or (value.name for value in graph.output), arrays, strict=True))
