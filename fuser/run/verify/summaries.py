"""The sentences in which `verify` gives its verdict."""

from fuser.results.verification import Comparison, Divergence, Tolerance, Verification


def match(found: Verification) -> str:
    count = "the output matches" if len(found.outputs) == 1 else f"all {len(found.outputs)} outputs match"
    error, error_at_exact = (
        max((output.relative_error or 0.0 for output in outputs), default=0.0)
        for outputs in (found.outputs, found.outputs_at_exact)
    )
    both = f" at {found.tolerance.accuracy}, {error_at_exact:.2g} at exact" if found.outputs_at_exact else ""
    return f"{count}: relative error {error:.2g}{both}"


def mismatch(failed: list[Comparison], tolerance: Tolerance, divergence: Divergence | None) -> str:
    first, *others = failed
    text = f"at {tolerance.accuracy}, output {first.name!r} {first.problem}"
    if others:
        text += f" (and {len(others)} more)"
    if divergence:
        text += f"; the first fused node that diverges is {divergence.node!r}"
        text += ", whose input differs already" * divergence.input_differs
    return text


def own_distance(own: Comparison) -> str:
    change = own.problem if own.relative_error is None else f"moves by {own.relative_error:.2g} of its size"
    return f"the original's own {own.name!r} {change} when it is only optimized or rounded otherwise"
