"""Writes onnx_models/matmulnbits/. Run it from the project's root: python -m onnx_models.build"""

from pathlib import Path

import numpy as np
import onnx

from onnx_models.graphs import chain, fused
from onnx_models.specs import SPECS, Spec

FOLDER = Path(__file__).parent / "matmulnbits"


def invalid_models() -> dict[str, onnx.ModelProto]:
    """A valid node with K=32 and N=6, and one thing wrong in each."""
    spec = Spec("invalid", (2,), 32, 6, "bitwise", zero_points=True)
    return {
        "invalid_bits": fused(spec, bits=3),
        "invalid_block_small": fused(spec, block_size=4),
        "invalid_block_not_power_of_two": fused(spec, block_size=24),
        "invalid_a_shape": fused(spec, K=30),
        "invalid_b_shape": fused(spec, {"b": np.zeros((2, 6, 8), np.uint8)}),
        "invalid_b_type": fused(spec, {"b": np.zeros((6, 2, 8), np.int8)}),
        "invalid_scales_shape": fused(spec, {"scales": np.ones(11, np.float32)}),
        "invalid_scales_type": fused(spec, {"scales": np.ones(12, np.float16)}),
        "invalid_zp_shape": fused(spec, {"zp": np.zeros(12, np.uint8)}),
        "invalid_g_idx": fused(spec, {"g_idx": np.arange(32, dtype=np.int32) // 15}),
    }


def models() -> dict[str, onnx.ModelProto]:
    """Every model, by the stem of its file."""
    valid = {f"{spec.name}_{form.__name__}": form(spec) for spec in SPECS for form in (chain, fused)}
    return valid | invalid_models()


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    for name, model in models().items():
        onnx.save(model, FOLDER / f"{name}.onnx")


if __name__ == "__main__":
    main()
