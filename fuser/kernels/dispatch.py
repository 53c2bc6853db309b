"""The one function that picks a kernel for a product."""

from dataclasses import replace

import numpy as np

from fuser.errors import FuserError
from fuser.formats import ACCURACIES
from fuser.kernels.variants import VARIANTS, Choice, Problem, Variant, backend_of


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
