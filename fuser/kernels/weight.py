"""A weight that is packed once and called with activations."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fuser.errors import FuserError
from fuser.kernels.dispatch import choose
from fuser.kernels.operands import Operands, check_activations, type_name
from fuser.kernels.variants import Choice, Problem, backend_of

# A choice costs more than a small product, so it is remembered: for this many kinds of call.
REMEMBERED_CHOICES = 256


class Weight:
    """The result of `prepare`. It holds its own copy of the operands, and may be called from many threads."""

    def __init__(self, operands: Operands, backend: str | None) -> None:
        self._form = Problem(
            1,
            operands.n,
            operands.k,
            operands.bits,
            operands.block_size,
            operands.zero_point,
            "float16",  # the type that every variant takes
            device=operands.device,
        )
        if operands.codebook is not None and str(backend).startswith("triton"):
            raise FuserError(f"backend {backend!r} cannot run: only the CPU kernels take a codebook")
        variant = choose(self._form, backend).variant
        self._backend = backend
        self._packed = backend_of(variant).pack(operands)
        self._choices: dict[tuple[Any, ...], tuple[Problem, Choice]] = {}

    def __call__(self, a: Any, *, accuracy: str = "exact", split_k: int | None = None) -> Any:
        """Multiply activations [..., K], giving [..., N] of their type."""
        form = self._form
        a = check_activations(a, k=form.k, device=form.device)
        m, shape = math.prod(a.shape[:-1]), (*a.shape[:-1], form.n)
        problem, choice = self._choose(m, a, accuracy, split_k)
        if m == 0 or form.n == 0:
            return np.empty(shape, a.dtype) if isinstance(a, np.ndarray) else a.new_empty(shape)
        return self._packed(a.reshape(m, form.k), problem, choice).reshape(shape)

    def _choose(self, m: int, a: Any, accuracy: str, split_k: int | None) -> tuple[Problem, Choice]:
        key = (m, a.dtype, repr(accuracy), repr(split_k))  # neither is checked yet
        if (known := self._choices.get(key)) is None:
            problem = replace(self._form, m=m, dtype=type_name(a), accuracy=accuracy)
            known = problem, choose(problem, self._backend, split_k)
            if len(self._choices) >= REMEMBERED_CHOICES:
                self._choices.clear()
            self._choices[key] = known
        return known
