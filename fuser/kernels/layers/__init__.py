"""The layer operators of the domain ai.fuser in numpy: the readable definitions of what the kernels compute.

Each function takes its operator's inputs in order, and its attributes as keywords. None of them checks sizes.
"""

from fuser.kernels.layers.attention import attention
from fuser.kernels.layers.product import layer_matmul
from fuser.kernels.layers.rowwise import activation, norm, rotary
from fuser.kernels.layers.stack import stack_matmul

__all__ = ["activation", "attention", "layer_matmul", "norm", "rotary", "stack_matmul"]
