"""Compares two models node by node.

A fused node, or the last of the few small nodes after it, keeps the output name of the node it replaced.
So both models have that value, and can be made to return it. The result then goes on with the original's
value instead of its own. Each fused node is thus judged alone, and rounding cannot build up.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from fuser.errors import FuserError
from fuser.registry import operator_of
from fuser.results.runs import Divergence, Tolerance
from fuser.run.engine import Arrays
from fuser.run.isolation import LimitError
from fuser.run.measured import MeasuredModel
from fuser.run.verify.comparing import all_pass, compare
from fuser.run.verify.modes import RunMode, load
from fuser.run.verify.pair import Compared, ModelPair
from fuser.run.verify.taps import BRANCHES, BranchPath, Place, Taps, replacement
from fuser.run.verify.unspecified import excused
from matchers.graph.ops import MEASURES

Runs = list[tuple[Arrays, Arrays]]  # what the original and the result returned for each feed


@dataclass(frozen=True)
class Trace:
    matches: bool | None = False  # every fused node does, and so do the outputs; None for two folders
    divergence: Divergence | None = None


def trace(pair: Compared[Any, Any], tolerance: Tolerance, *, exact: bool) -> Trace:
    if not isinstance(pair, ModelPair):
        return Trace(None)
    shared = {
        (scope, value.name): pair.original.dtype(value)
        for scope, node in _walk(pair.original.model.graph)
        for value in node.outputs
        if value.name
    }
    known, cached = set(shared), pair.convention.presents  # a cache may have another type in the result
    nodes = ((scope, node) for scope, node in _walk(pair.result.model.graph) if _is_fused(node))
    watches = [(node, *ends) for scope, node in nodes for ends in _around(node, scope, known)]
    places = (place for _, *ends in watches for place in ends if place)
    names = {place: f"fuser.trace.{index}" for index, place in enumerate(dict.fromkeys(places))}
    dtypes = {names[after]: shared[after] for _, _, after in watches if after[1] not in cached}
    floats = {name: int(dtype) for name, dtype in dtypes.items() if dtype and dtype.is_floating_point()}
    try:
        runs = _run_both(pair, Taps({name: place for place, name in names.items()}, floats), exact=exact)
    except FuserError as error:
        if isinstance(error, LimitError):
            pair.note(f"the models cannot be compared node by node: {error}")
        return Trace()

    for node, before, after in watches:
        for want, got in runs:
            own, other = want[names[after]], got[names[after]]
            if after[1] in cached:
                own, other = _cache(pair, pair.original, after, own), _cache(pair, pair.result, after, other)
            found = compare(after[1], own, other, tolerance)
            if not found.passed:
                given = before and compare("", want[names[before]], got[names[before]], tolerance)
                upstream = bool(given and not given.passed)
                return Trace(False, Divergence(node.name or found.name, node.op_type, found, upstream))
    outputs = [value.name or "" for value in pair.original.model.graph.outputs]
    ends = (compare(name, want[name], got.get(name), tolerance) for want, got in runs for name in outputs)
    return Trace(bool(runs) and all_pass(ends))


def _cache(pair: ModelPair, side: MeasuredModel, place: Place, tapped: NDArray[Any]) -> NDArray[Any]:
    """The keys or values in a cache. A tap gives even the bytes of an int8 one as floats."""
    is_bytes = any(y.name == place[1] and y.dtype == ir.DataType.INT8 for y in side.model.graph.outputs)
    return pair.convention.as_floats(tapped.astype("int8") if is_bytes and tapped.size else tapped)


def _run_both(pair: ModelPair, taps: Taps, *, exact: bool) -> Runs:
    """Without optimization, so that the nodes which both models have give the same bits in both."""
    convention = pair.convention
    feeds = [replace(feed, capacity=None) for feed in pair.feeds if convention.unpadded(feed) is None]
    if convention.skipped:  # only in one row without padding do the packed tokens lie as the original's do
        feeds = [x for x in feeds if x.sizes.batch == 1 and x.variation.padding is None]
    limits, watching = pair.feeder.limits, replace(taps, replaced={})
    with load(pair.original, pair.reference(exact=exact), limits, watching) as run:
        expected = [run(feed.arrays) for feed in feeds]
    if convention.last_only:  # the result's last few nodes see only the last position
        with load(pair.result, RunMode(exact=exact), limits, watching) as run:
            for feed, want in zip(feeds, expected, strict=True):
                got = convention.run_result(run, feed)
                want |= {name: convention.cut_like(want[name], got[name], feed) for name in taps.places}
    unspecified, runs = pair.unspecified(feeds, watching), []
    with load(pair.result, RunMode(exact=exact), limits, taps) as run:
        for feed, own, free in zip(feeds, expected, unspecified, strict=True):
            given = {replacement(name): own[name] for name in taps.replaced}
            got = convention.run_result(run, replace(feed, arrays=feed.arrays | given))
            want, got = (convention.comparable(outputs, feed, cut=True) for outputs in (own, got))
            runs.append((want, excused(want, got, free, pair.feeder.interface)))
    return runs


def _is_fused(node: ir.Node) -> bool:
    return operator_of(node) is not None or node.domain == "com.microsoft"


def _walk(graph: ir.Graph, scope: BranchPath = ()) -> Iterator[tuple[BranchPath, ir.Node]]:
    """In order of execution, through the branches of If. A loop's body has no one value to return."""
    for node in graph:
        if node.op_type == "If":
            for branch in BRANCHES:
                inner = (*scope, (node.outputs[0].name or "", branch))
                yield from _walk(node.attributes[branch].as_graph(), inner)
        yield scope, node


def _around(node: ir.Node, scope: BranchPath, shared: set[Place]) -> Iterator[tuple[Place | None, Place]]:
    """The values before and after the node that both models have."""
    first = node.inputs[0] if node.inputs else None
    before = (scope, first.name or "") if first and "Gather" not in node.op_type else None
    pending = list(node.outputs)
    for value in pending:
        if (scope, value.name) in shared:
            yield before if before in shared else None, (scope, value.name or "")
            continue
        plain = (x for x in value.consumers() if not _is_fused(x) and x.op_type not in MEASURES | {"If"})
        if reader := next((x for x in plain if x.graph is node.graph), None):
            pending += [output for output in reader.outputs if output not in pending]
