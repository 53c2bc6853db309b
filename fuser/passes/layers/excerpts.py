"""A few nodes as a model of their own, and the comparison of two such on made-up inputs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fuser.errors import FuserError
from fuser.formats import DOMAIN
from fuser.operators.operator import MICROSOFT
from fuser.run.engine import Engine, EngineError, SessionSettings
from fuser.unfusing import expand_layers
from matchers.graph.refusals import Code, Refusal
from matchers.graph.scopes import read_by
from matchers.lazy.expr import Array

_TOLERANCE = {"float32": 1e-4, "float16": 2e-2}
# Every onnxruntime that can be installed beside this package loads it.
_IR_VERSION = 10


class Case(NamedTuple):
    """What it means if the two differ on a feed, and the words for that feed."""

    code: Code
    on: str


ORDINARY = Case("check-failed", "on seeded inputs")
"""A difference means that the layer was misread."""


class Excerpt:
    """`fed` has its inputs, each under the key that a feed has for it."""

    def __init__(
        self, nodes: Sequence[ir.Node], fed: Mapping[Any, ir.Value], outputs: Sequence[ir.Value], opset: int
    ) -> None:
        stored = {x: None for node in nodes for x in read_by(node) if x.const_value is not None}
        imports, inputs = {"": opset, MICROSOFT: 1, DOMAIN: 1}, list(fed.values())
        graph = ir.Graph(
            inputs, outputs, nodes=nodes, initializers=list(stored), opset_imports=imports, name="excerpt"
        )
        self.fed, self.model = fed, ir.Model(graph, ir_version=_IR_VERSION)
        self.loosened: dict[ir.Value, ir.Shape] = {}
        """The shapes that inputs get once our operators are expanded, so that more feeds are let in."""

    def serialized(self) -> bytes:
        return bytes(ir.to_proto(self.model).SerializeToString())

    def engine(self) -> Engine:
        """Our layer operators run in their standard form, so no native library is needed."""
        expand_layers(self.model, foreign=False)
        for value, shape in self.loosened.items():
            value.shape = shape
        return Engine(self.serialized(), SessionSettings(optimize=False, threads=1))

    def named(self, feed: Mapping[Any, Array]) -> dict[str, Array]:
        return {value.name or "": feed[key] for key, value in self.fed.items()}


def agree(want: Array, got: Array) -> bool:
    """Within the rounding of the type. Where the original gives NaN, a replacement may give anything."""
    if want.shape != got.shape:
        return False
    limit = _TOLERANCE.get(want.dtype.name, 0) * float(np.abs(want[np.isfinite(want)]).max(initial=0))
    close = np.isclose(got.astype(np.float64), want.astype(np.float64), rtol=0, atol=limit)
    return bool((close | np.isnan(want)).all())


def compare(
    original: Excerpt, replacement: Excerpt, feeds: Iterable[tuple[Case, Mapping[Any, Array]]]
) -> Refusal | None:
    """None if the replacement agrees wherever the original runs, which it must on some ordinary feed."""
    try:
        before = original.engine()
    except FuserError as error:
        return Refusal("cannot-run", None, f"it cannot be checked, as {error}")
    after, compared, failure = None, False, None
    for case, feed in feeds:
        try:
            wanted = before.run(original.named(feed))
        except EngineError as error:
            failure = failure or error  # It may need other sizes, such as even ones, or some new keys.
            continue
        try:
            after = after or replacement.engine()
        except FuserError as error:
            return Refusal("check-failed", None, f"its fused form cannot be checked, as {error}")
        try:
            found = after.run(replacement.named(feed))
        except EngineError:
            return Refusal(case.code, None, f"the fused form would fail {case.on}")
        if not all(map(agree, wanted.values(), found.values())):
            return Refusal(case.code, None, f"the fused form would give other results {case.on}")
        compared |= case == ORDINARY
    return None if compared else Refusal("cannot-run", None, f"it cannot be checked, as {failure}")
