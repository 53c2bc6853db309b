"""Quantize a torch model to int4 with torchao, export it, and fuse it before it is ever saved.

pip install '.[export]'
python examples/export_with_torchao.py model.onnx
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

import fuser

WIDTH = 256


class FeedForward(torch.nn.Module):
    """A Llama feed-forward block. Put your own model in its place."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = torch.nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.up = torch.nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = torch.nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(torch.nn.functional.silu(self.gate(x)) * self.up(x))


def main(output: Path, target: str) -> None:
    torch.manual_seed(0)
    model = FeedForward().eval()
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))

    x = torch.randn(2, 8, WIDTH)
    program = torch.onnx.export(
        model,
        (x,),
        dynamo=True,
        opset_version=21,
        input_names=["x"],
        output_names=["y"],
        dynamic_shapes=({0: "batch", 1: "sequence"},),
        verbose=False,
    )

    # program.model is an onnx-ir model. If a weight is left (strict) or the outputs differ (check),
    # this raises fuser.CheckError and writes nothing.
    result = fuser.fuse(program.model, output, target=target, strict=True, check=True)
    report = result.report
    print(f"Fused {report.count('fused')} of {len(report.weights)} weights")
    print(f"{report.bytes_before:,} bytes of tensors became {report.bytes_after:,}")

    # fuser.session is an onnxruntime session that also has the operators of target="fuser".
    (y,) = fuser.session(output).run(None, {"x": x.numpy()})
    print(f"Largest difference from torch: {np.abs(y - model(x).detach().numpy()).max():.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--target", default="onnxruntime", choices=["onnxruntime", "fuser"])
    main(**vars(parser.parse_args()))
