"""The one function that picks a kernel for a product, and the packed weight that runs what it picks."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fuser.errors import FuserError
from fuser.formats import ACCURACIES
from fuser.kernels.operands import Operands, check_activations, type_name
from fuser.kernels.variants import VARIANTS, Choice, Problem, Variant, backend_of

# A choice costs more than a small product, so it is remembered: for this many kinds of call.
REMEMBERED_CHOICES = 256


def choose(problem: Problem, backend: str | None = None, split_k: int | None = None) -> Choice:
    """Pick the fastest variant that can run `problem`, among those that `backend` names.

    `backend` is a backend ("native"), a family ("avx2") or a variant ("avx2-panel"); None allows all.
    `split_k` is the number of parts K is cut into; None leaves that to the choice.
    """
    if problem.accuracy not in ACCURACIES:
        raise FuserError(f"accuracy must be one of {', '.join(ACCURACIES)}, got {problem.accuracy!r}")
    if split_k is not None and not _is_count(split_k):
        raise FuserError(f"split_k must be a positive integer or None, got {split_k!r}")

    named = _named(backend)
    if backend is not None and named[0].backend == "triton":
        from fuser.kernels.gpu.backend import as_named

        problem = as_named(problem, backend)
    obstacles = {variant: _obstacle(variant, problem, split_k) for variant in named}
    able = [variant for variant in named if obstacles[variant] is None]
    if able:
        best = [variant for variant in able if variant.backend == able[0].backend]
        return backend_of(best[0]).pick(problem, best, split_k)
    if backend is None and problem.accuracy != "exact":
        # The integer modes permit an error; they do not demand one.
        exact = choose(replace(problem, accuracy="exact"), None, split_k)
        return replace(exact, reason=f"{exact.reason}; exact, as nothing here has an {problem.accuracy} mode")

    # The last variant of a backend is its most widely usable, so its obstacle is the one that matters.
    here = [variant for variant in named if problem.device.startswith(variant.device)] or named
    reasons = {variant.backend: obstacles[variant] for variant in here}
    if backend is not None:
        raise FuserError(f"backend {backend!r} cannot run: {reasons[here[-1].backend]}")
    raise FuserError("no kernel can run: " + "; ".join(f"{name}: {why}" for name, why in reasons.items()))


def _named(backend: str | None) -> list[Variant]:
    named = [v for v in VARIANTS if backend in (None, v.backend, v.family, v.name)]
    if not named:
        known = dict.fromkeys(name for v in VARIANTS for name in (v.backend, v.family))
        raise FuserError(
            f"unknown backend {backend!r}: use {', '.join(known)}, or a variant such as {VARIANTS[0].name}"
        )
    return named


def _obstacle(variant: Variant, problem: Problem, split_k: int | None) -> str | None:
    return variant.cannot_hold(problem, split_k) or backend_of(variant).unavailable(variant)


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) >= 1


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
