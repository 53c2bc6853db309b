"""`verify`: the original, unoptimized, against the result as it will be deployed."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fuser.errors import FuserError
from fuser.results.verification import Comparison, Divergence, Tolerance, Verification, worst
from fuser.runtime.engine import Arrays, Engine, EngineError, Settings
from fuser.runtime.inputs.feeds import Feed, make_feed
from fuser.runtime.inputs.given import Given, Inputs, InputShapes, read_given
from fuser.runtime.inputs.priming import primed
from fuser.runtime.inputs.roles import InputSpec, describe_inputs, is_decoder
from fuser.runtime.inputs.sizes import Sizes
from fuser.runtime.subjects import Subject
from fuser.runtime.verify.comparing import compare
from fuser.runtime.verify.tolerances import (
    check_limits,
    choose_tolerance,
    coarsest_accuracy,
    coarsest_type,
)
from fuser.runtime.verify.tracing import Trace
from fuser.runtime.verify.variants import Place, Variant


def verify(
    a: Any,
    b: Any,
    *,
    input_shapes: InputShapes | None = None,
    inputs: Inputs | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verification:
    """Compare `b` with the original `a`; each is a path, a ModelProto or an onnx-ir model.

    A mismatch, or a `b` that onnxruntime refuses, is a result. Bad input, which includes an `a` that
    does not run, raises FuserError.
    """
    check_limits(rtol, atol)
    with tempfile.TemporaryDirectory(prefix="onnx-fuser-") as folder:
        original = Subject(a, "the original", Path(folder, "a.onnx"))
        result = Subject(b, "the result", Path(folder, "b.onnx"))
        pair = _Pair(original, result, input_shapes, inputs)
        dtype, accuracy = coarsest_type(original), coarsest_accuracy(original.model, result.model)
        at_exact = None if accuracy == "exact" else choose_tolerance(dtype, "exact", rtol, atol)
        return pair.verify(choose_tolerance(dtype, accuracy, rtol, atol), at_exact)


def _feeds(specs: list[InputSpec], given: Given) -> list[Feed]:
    """Many rows with no past, then few with one: kernels differ by rows, and merged decoders by past."""
    first = make_feed(specs, Sizes(batch=2, sequence=9), given)
    second = make_feed(specs, Sizes(batch=1, sequence=1 if is_decoder(specs) else 16, past=7), given)
    same = all(np.array_equal(array, second.arrays[name]) for name, array in first.arrays.items())
    return [first] if same else [first, second]


class _Pair:
    def __init__(
        self, original: Subject, result: Subject, input_shapes: InputShapes | None, inputs: Inputs | None
    ) -> None:
        self._original, self._result = original, result
        self._specs = describe_inputs(original)
        self._given = read_given(self._specs, input_shapes, inputs)
        self._feeds = _feeds(self._specs, self._given)
        self._primed = False
        self._stale = False  # the original loads only without its value_info

    def verify(self, tolerance: Tolerance, at_exact: Tolerance | None) -> Verification:
        expected = self._expected(exact=False)
        runs = tuple(feed.describe() for feed in self._feeds)
        notes = ("the original loads only without its value_info, and was run so",) if self._stale else ()
        found = Verification(False, "", (), tolerance, runs, tolerance_at_exact=at_exact, notes=notes)
        try:
            found = replace(found, outputs=_compare(expected, self._run(self._result), tolerance))
            if at_exact:
                if coarsest_accuracy(self._original.model) != "exact":
                    expected = self._expected(exact=True)
                actual = self._run(self._result, exact=True)
                found = replace(found, outputs_at_exact=_compare(expected, actual, at_exact))
        except EngineError as error:
            return replace(found, summary=f"the result is unusable: {error}")

        # Rounding noise would blur the trace, so a failure at exact is the one to follow.
        for outputs, limit in ((found.outputs_at_exact, at_exact), (found.outputs, tolerance)):
            if limit and not all(output.passed for output in outputs):
                divergence = self._trace(limit, exact=limit is at_exact)
                return replace(
                    found, summary=_mismatch(outputs, limit, divergence), first_divergence=divergence
                )
        if all(_is_empty(value) for run in expected for value in run.values()):
            raise FuserError(
                f"every output is empty on the inputs {runs[0]}, so they prove nothing "
                "(choose others with --input-shapes or --inputs)"
            )
        return replace(found, passed=True, summary=_match(found))

    def _expected(self, *, exact: bool) -> list[Arrays]:
        try:
            return self._run(self._original, exact=exact)
        except EngineError as error:
            if self._stale:
                raise FuserError(f"{self._original.label} cannot serve as the reference: {error}") from error
        self._stale = True
        return self._expected(exact=exact)

    def _run(
        self, subject: Subject, *, exact: bool = False, expose: Mapping[str, Place] = {}
    ) -> list[Arrays]:
        """The session ends with the call, so only one model is in memory at a time."""
        settings = Settings(optimize=subject is self._result, tiled=subject.tiled, exact=exact)
        stale = self._stale and subject is self._original
        if exact or expose or stale:
            variant = Variant(subject.path)
            if stale:
                variant.drop_value_info()
            if exact:
                variant.make_exact()
            variant.expose(expose)
            engine = Engine(variant.serialized(), replace(settings, data_folder=variant.data_folder))
        else:
            engine = Engine(subject.path, settings)
        if not self._primed:  # the original runs first
            self._feeds = [primed(feed, engine, self._specs, self._given) for feed in self._feeds]
            self._primed = True
        results = []
        for feed in self._feeds:
            try:
                results.append(engine.run(feed.arrays, list(expose) or None))
            except EngineError as error:
                hint = " (choose others with --input-shapes or --inputs)" * (subject is self._original)
                raise EngineError(f"on the inputs {feed.describe()}{hint}, {error}") from error
        return results

    def _trace(self, tolerance: Tolerance, *, exact: bool) -> Divergence | None:
        trace = Trace(self._original.model, self._result.model)
        if not trace.places:
            return None
        try:
            expected = self._run(self._original, exact=exact, expose=trace.places)
            actual = self._run(self._result, exact=exact, expose=trace.places)
        except EngineError:
            return None  # the mismatch stands without the name of a node
        return trace.first_divergence(list(zip(expected, actual, strict=True)), tolerance)


def _compare(expected: list[Arrays], actual: list[Arrays], tolerance: Tolerance) -> tuple[Comparison, ...]:
    runs = list(zip(expected, actual, strict=True))
    return tuple(
        worst([compare(name, want[name], got.get(name), tolerance) for want, got in runs])
        for name in expected[0]
    )


def _is_empty(output: object) -> bool:
    return isinstance(output, np.ndarray) and output.size == 0


def _match(found: Verification) -> str:
    count = "the output matches" if len(found.outputs) == 1 else f"all {len(found.outputs)} outputs match"
    error, error_at_exact = (
        max((output.relative_error or 0.0 for output in outputs), default=0.0)
        for outputs in (found.outputs, found.outputs_at_exact)
    )
    both = f" at {found.tolerance.accuracy}, {error_at_exact:.2g} at exact" if found.outputs_at_exact else ""
    return f"{count}: relative error {error:.2g}{both}"


def _mismatch(outputs: tuple[Comparison, ...], tolerance: Tolerance, divergence: Divergence | None) -> str:
    first, *others = (output for output in outputs if not output.passed)
    text = f"at {tolerance.accuracy}, output {first.name!r} {first.problem}"
    if others:
        text += f" (and {len(others)} more)"
    if divergence:
        text += f"; the first fused node that diverges is {divergence.node!r}"
        text += ", whose input differs already" * divergence.input_differs
    return text
