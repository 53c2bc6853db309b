"""A recurrence with its gates and its norms, around a spelled-out step or a node that is fused already."""

from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx_ir as ir

from matchers.graph.ops import ARITHMETIC, COPIES, MOVES, REARRANGES, REPEATS, op_of, operands
from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region
from matchers.graph.scopes import bodies
from matchers.layers.analysis import Analysis, behind, escaped
from matchers.layers.attention.products import PRODUCTS
from matchers.layers.named_axes import NamedTensor, View, flat, is_tangled, length, new_axis, same_view
from matchers.layers.recurrence.parts import Parts, read_decay, take_beta, take_decay, take_ending, take_unit
from matchers.layers.recurrence.paths import Paths
from matchers.layers.recurrence.step import read_step
from matchers.lazy.expr import Array


@dataclass(frozen=True)
class Operand:
    tensor: NamedTensor
    wanted: View
    """The form in which our operator takes it."""
    source: ir.Value
    """The input of the region that holds its elements."""
    is_negated: bool


@dataclass(frozen=True, eq=False)
class Recurrence:
    region: Region
    operands: Mapping[str, Operand]
    rows: Mapping[str, Array]
    settings: Mapping[str, float]
    outputs: list[NamedTensor]
    """The region's: the result, and then the new state."""
    views: tuple[View, View]
    """The forms in which our operator gives those two."""
    constants: Mapping[ir.Value, Array]
    """Those that the rows were made from."""
    held: Container[str]
    """The inputs that stay as the fused node has them."""


def is_update(analysis: Analysis, node: ir.Node) -> bool:
    """An Add of two activations, of which one is a product."""
    if op_of(node) != "Add" or len(analysis.dims(node.outputs[0]) or ()) < 2:
        return False
    terms = [op_of(behind(value, REARRANGES | COPIES).producer()) for value in operands(node)]
    return analysis.is_activation(node.outputs[0]) and not (PRODUCTS | {"Mul"}).isdisjoint(terms)


def is_chunked(analysis: Analysis, node: ir.Node) -> bool:
    """A running sum of activations that goes into an Exp, as the decays within a chunk of tokens do.

    Mamba-2 also sums them for each pair of tokens, from an Expand. That would count its layers twice.
    """
    if op_of(node) != "CumSum" or not analysis.is_activation(x := operands(node)[0]):
        return False
    fringe = {node}
    for _ in range(6):
        fringe = {reader for each in fringe for reader in each.outputs[0].consumers()}
        if any(op_of(reader) == "Exp" for reader in fringe):
            return all(
                op_of(each.producer()) not in REPEATS for each in analysis.ancestors(x, lambda _: True, 2)
            )
        fringe = {each for each in fringe if op_of(each) in MOVES | COPIES | ARITHMETIC | {"Where", "Trilu"}}
    return False


def match_step(paths: Paths) -> Recurrence | None:
    """The whole Scan whose body holds the step, if it computes nothing else. Otherwise the step alone."""
    analysis, anchor = paths.analysis, paths.anchor
    for scan in _scan_around(analysis, anchor):
        axis = (scan.attributes.get_ints("scan_input_axes", ()) or (0,))[0]
        tokens = new_axis(analysis.known_dims(operands(scan)[1], anchor)[axis])
        with suppress(Refusal):
            parts = read_step(replace(paths, scan=scan, tokens=tokens, passed=set()))
            if parts is not None and _is_carried(parts, scan):
                return _finished(parts)
    parts = read_step(paths)
    return None if parts is None else _finished(parts)


def grow(parts: Parts) -> Recurrence:
    """From a fused node's own inputs and settings."""
    parts.paths.passed.add(parts.paths.anchor)
    if "decay" in parts.tensors and not parts.has(
        "decay_bias", "decay_scale", "softplus", "step_min", "step_max", "stepped"
    ):
        take_decay(parts, read_decay(parts, parts.tensors["decay"]))
    return _finished(parts)


def _scan_around(analysis: Analysis, anchor: ir.Node) -> Iterator[ir.Node]:
    """If it runs forwards, and carries one state."""
    for node in analysis.dag.graph if anchor.graph is not analysis.dag.model.graph else ():
        if op_of(node) == "Scan" and list(bodies(node)) == [anchor.graph]:
            attrs = node.attributes
            directions = (attrs.get_ints(f"scan_{side}_directions", ()) for side in ("input", "output"))
            if attrs.get_int("num_scan_inputs") == len(node.inputs) - 1 > 0 and not any(map(any, directions)):
                yield node


def _is_carried(parts: Parts, scan: ir.Node) -> bool:
    """Whether the Scan hands the new state on as the next step's past, in the form that it had."""
    (body,) = bodies(scan)
    pasts = [x for x in parts.paths.back(parts.tensors["past"]) if x.value is body.inputs[0]]
    presents = [x for x in parts.presents if x.value is body.outputs[0]]
    return bool(pasts and presents) and same_view(pasts[0].view, presents[0].view)


def _finished(parts: Parts) -> Recurrence:
    paths = parts.paths
    take_beta(parts)
    take_unit(parts, "key")
    take_unit(parts, "query")
    take_ending(parts)
    views = _views(parts)
    found = {name: _operand(parts, name, views[name]) for name in parts.tensors}
    if parts.result.value.graph is not paths.graph:
        raise Refusal("other-operator", paths.anchor, "its Scan does not give its result")
    ends = {each.source for each in found.values()}
    inside = set(_region(paths, [parts.result, *parts.presents], ends).nodes)
    presents = [
        each
        for each in parts.presents
        if each.value.graph is paths.graph
        and (each.value.is_graph_output() or not inside.issuperset(paths.readers(each.value)))
    ]
    if any(len(each.atoms) > len(flat(*views["past"])) for each in presents):
        raise Refusal("read-outside", paths.anchor, "its state after each token is read")
    region = _region(paths, [parts.result, *presents], ends)
    # Nodes before the state may stay for other readers. To keep any later one would do the work twice.
    first = [found["past"].tensor.value] if "past" in found and paths.scan is None else []
    later = paths.analysis.dag.computed_from([*first, *(paths.scan or paths.anchor).outputs], region.nodes)
    if (value := region.escape([x for x in region.nodes if later.isdisjoint(x.outputs)])) is not None:
        raise escaped(value)
    if region.makes_cycle(paths.analysis.dag):
        raise Refusal("read-outside", paths.anchor, "one of its inputs is computed from its new state")
    own = parts.view(parts.heads, parts.values), views["past"]
    return Recurrence(
        region, found, parts.rows, parts.settings, [parts.result, *presents], own, paths.arrays, parts.held
    )


def _views(parts: Parts) -> dict[str, View]:
    """Those of our operator's inputs. It settles the sizes among the settings too."""
    own = flat(parts.atoms("query"), parts.atoms("key"))  # This cuts the heads into groups.
    heads, keys, values, settings = flat(parts.heads), flat(parts.keys), flat(parts.values), parts.settings
    if "query" in parts.tensors and "key" in parts.tensors:
        # The heads of a group are neighbours.
        key_heads = heads[: max((place + 1 for place, atom in enumerate(heads) if atom in own), default=0)]
        settings["key_heads"] = int(length(key_heads))
    else:
        key_heads = heads
    if "past" in parts.tensors:
        order = [x for x in parts.paths.source(parts.tensors["past"]).atoms if x in (*keys, *values)]
        settings["values_first"] = int(order == [*values, *keys])
    settings |= {
        "heads": int(length(heads)),
        "key_size": int(length(keys)),
        "value_size": int(length(values)),
    }
    return {
        **dict.fromkeys(("query", "key"), parts.view(key_heads, keys)),
        **dict.fromkeys(("value", "gate"), parts.view(heads, values)),
        "decay": parts.view(heads, keys if settings.get("channel_decay") else ()),
        "beta": parts.view(heads),
        "past": (parts.batch, heads, *((values, keys) if settings.get("values_first") else (keys, values))),
    }


def _operand(parts: Parts, name: str, wanted: View) -> Operand:
    """At the place that is nearest to the wanted form, and of those the earliest."""
    paths = parts.paths
    places, atoms = paths.back(parts.tensors[name]), flat(*wanted)
    fitting = [
        each
        for each in reversed(places)
        if set(each.atoms) <= set(atoms)
        and (paths.scan is None or each.value.graph is not paths.anchor.graph)
    ]
    if not fitting:
        raise Refusal("other-function", paths.anchor, f"its {name} varies along an axis that it should not")

    def distance(each: NamedTensor) -> tuple[bool, ...]:
        return (
            len(each.atoms) < len(atoms),
            not same_view(each.view, wanted),
            each.atoms != atoms,
            is_tangled(each.view),
        )

    return Operand(min(fitting, key=distance), wanted, places[-1].value, name in parts.negated)


def _region(paths: Paths, outputs: list[NamedTensor], ends: Container[ir.Value]) -> Region:
    """Those of the passed nodes that lie between the ends and the outputs."""
    values, dag = [each.value for each in outputs if each.value.graph is paths.graph], paths.analysis.dag
    nodes, pending = set[ir.Node](), list(values)
    while pending:
        node = (value := pending.pop()).producer()
        is_end = value in ends or value in paths.arrays or value in paths.claimed
        if node is not None and node in paths.passed and node not in nodes and not is_end:
            nodes.add(node)
            pending += dag.operands(node)
    return Region(dag.ordered(nodes), values)
