"""What Triton's interpreter lacks to run the code of real GPUs: bfloat16, and two PTX instructions."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from ml_dtypes import bfloat16
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder


def extend_interpreter(monkeypatch):
    binary_op, cast, dot = (
        InterpreterBuilder.binary_op,
        InterpreterBuilder.cast_impl,
        InterpreterBuilder.create_dot,
    )

    def binary_op_in_bfloat16(self, left, right, op):
        result = binary_op(self, _widened(left), _widened(right), op)
        return _rounded(result) if left.dtype.scalar == tl.bfloat16 else result

    def cast_in_bfloat16(self, source, to):
        return _rounded(_widened(source)) if to.scalar == tl.bfloat16 else cast(self, _widened(source), to)

    def dot_in_bfloat16(self, left, right, *rest):
        return dot(self, _widened(left), _widened(right), *rest)

    monkeypatch.setattr(InterpreterBuilder, "binary_op", binary_op_in_bfloat16)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast_in_bfloat16)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot_in_bfloat16)
    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", _run_ptx)
    options = interpreter_builder.options
    precisions = (*options.allowed_dot_input_precisions, "bf16x6")
    monkeypatch.setattr(
        interpreter_builder, "options", replace(options, allowed_dot_input_precisions=precisions)
    )


def _widened(handle):
    """The interpreter keeps bfloat16 as its bits."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle(handle.data.view(bfloat16).astype(np.float32), tl.float32)


def _rounded(handle):
    return TensorHandle(handle.data.astype(np.float32).astype(bfloat16).view(np.uint16), tl.bfloat16)


def _run_ptx(self, text, constraints, operands, types, pure, pack):
    word = operands[0].data.view(np.uint32)
    if text == "mov.b32 {$0, $1}, $2;":
        results = [TensorHandle(half.astype(np.int16), tl.int16) for half in (word & 0xFFFF, word >> 16)]
    else:
        fields = re.fullmatch(r"lop3\.b32 \$0, \$1, (\d+), (\d+), (0x\w\w);", text).groups()
        second, third, table = (np.uint32(int(field, 0)) for field in fields)
        # Bit 4a + 2b + c of the table is the result for the input bits a, b and c.
        result = np.zeros_like(word)
        for row in (row for row in range(8) if table >> row & 1):
            result |= (
                (word if row & 4 else ~word)
                & (second if row & 2 else ~second)
                & (third if row & 1 else ~third)
            )
        results = [TensorHandle(result.view(np.int32), tl.int32)]
    return SimpleNamespace(get_result=results.__getitem__)
