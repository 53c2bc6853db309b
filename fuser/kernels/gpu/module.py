"""A MatMulNBits node as a torch module."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import torch

from fuser import registry
from fuser.errors import FuserError
from fuser.kernels.dispatch import choose
from fuser.kernels.gpu import backend as triton_backend
from fuser.kernels.gpu.layout import DeviceWeight
from fuser.kernels.operands import REAL_TYPES, check_operands, type_name
from fuser.kernels.variants import Problem


class MatMulNBits(torch.nn.Module):  # type: ignore[misc]  # mypy does not read torch
    """`x @ weight.T + bias` for inference, from a node whose weight is constant.

    The repacked weight is in buffers, so it follows `.to(device)` and `.half()`, and is stored once.
    `backend` may name one variant, such as "triton-atomic".
    """

    def __init__(self, node: ir.Node, *, backend: str = "triton", split_k: int | None = None) -> None:
        super().__init__()
        if backend.partition("-")[0] != "triton":
            raise FuserError(f"backend must be triton or one of its variants, got {backend!r}")
        weight, zero_point = _read(node)
        for name in ("words", "scales", "zeros", "bias"):
            self.register_buffer(name, getattr(weight, name))
        self.in_features, self.out_features = weight.k, weight.n
        self.backend, self.split_k = backend, split_k
        self._form = Problem(1, weight.n, weight.k, weight.bits, weight.block_size, zero_point)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        form = self._form
        if x.shape[-1:] != (form.k,):
            raise FuserError(f"the last axis of x must be K={form.k}, got shape {list(x.shape)}")
        if x.device != self.words.device:
            raise FuserError(f"x is on {x.device}, but the weight is on {self.words.device}")
        if type_name(self.scales) not in REAL_TYPES:
            raise FuserError(f"the module must be {' or '.join(REAL_TYPES)}, got {type_name(self.scales)}")
        rows = x.reshape(-1, form.k)
        problem = replace(form, m=len(rows), dtype=type_name(x), device=str(x.device))
        choice = choose(problem, self.backend, self.split_k)
        shape = (*x.shape[:-1], form.n)
        if 0 in shape:
            return x.new_empty(shape)
        weight = DeviceWeight(
            words=self.words,
            scales=self.scales,
            zeros=self.zeros,
            bias=self.bias,
            whole_zeros=form.zero_point == "packed",
            n=form.n,
            k=form.k,
            bits=form.bits,
            block_size=form.block_size,
        )
        return triton_backend.Product(weight)(rows, problem, choice).reshape(shape)

    def extra_repr(self) -> str:
        return (
            f"K={self._form.k}, N={self._form.n}, bits={self._form.bits}, block_size={self._form.block_size}"
        )


def _read(node: ir.Node) -> tuple[DeviceWeight, str]:
    """The node's weight, repacked on the CPU, and the kind of its zero points."""
    if not isinstance(node, ir.Node):
        raise FuserError(f"expected a node of a model from onnx_ir.load, got {type(node).__name__}")
    if (node.domain, node.op_type) != ("com.microsoft", "MatMulNBits"):
        raise FuserError(f"node {node.name!r} is {node.op_type}, not com.microsoft MatMulNBits")
    (packed,) = registry.read(node, {}) or ()
    form, bias = packed.form, packed.bias_array()
    variable = sorted(form.variable | ({"bias"} if form.bias and bias is None else set()))
    fault = packed.repair and "its zero points have a wrong shape, which `onnx-fuser fuse` repairs"
    if obstacle := packed.obstacle or fault or (variable and f"its {variable[0]} is not constant"):
        raise FuserError(f"node {node.name!r} cannot become a module: {obstacle}")
    b, scales, zero_points, g_idx = packed.arrays()
    if g_idx is not None and not np.array_equal(g_idx, np.arange(packed.k) // form.block_size):
        raise FuserError(f"node {node.name!r} cannot become a module: g_idx reorders its blocks")
    operands = check_operands(
        b, scales, zero_points, bias, k=packed.k, bits=form.bits, block_size=form.block_size
    )
    return triton_backend.pack(operands).weight, operands.zero_point
