"""One step of a recurrence, spelled out: a state decays, gains an outer product, and is read.

    S' = decay * S + k (x) u        y = q . S'        u = rate * v,  or  rate * (v - k . (decay * S))

The factors of the outer product may come in any order, and a reading may be any product that sums the keys.
"""

from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import NamedTuple

from matchers.graph.ops import op_of
from matchers.graph.refusals import Refusal
from matchers.layers.activation.curves import OPERATORS
from matchers.layers.attention.products import PRODUCTS, Product
from matchers.layers.named_axes import Atom, NamedTensor, flat, new_axis, open_atoms
from matchers.layers.recurrence.parts import Decay, Parts, read_decay, take_decay
from matchers.layers.recurrence.paths import Paths, Scaled

_MOST_FACTORS = 8


class _Reading(NamedTuple):
    """A vector times a state."""

    vector: NamedTensor
    result: NamedTensor
    summed: list[Atom]
    factor: float = 1.0


def read_step(paths: Paths) -> Parts | None:
    """None if the anchor, an Add, is no update of a state that is then read."""
    dims = paths.analysis.dims(paths.anchor.outputs[0]) or ()
    state = NamedTensor(paths.anchor.outputs[0], [new_axis(size) for size in dims])
    terms, readings = paths.inputs(state, "Add"), list(_readings(paths, state))
    orders = (terms, terms[::-1]) if terms else ()
    for kept, added in orders if len(readings) == 1 else ():
        (reading,) = readings
        recall = next((x for x in _readings(paths, kept) if flat(x.summed) == flat(reading.summed)), None)
        factors, factor = _factors(paths, added, reading.summed, recall)
        sources = list(map(paths.source, factors))
        keyed = [each for each in sources if not set(each.atoms).isdisjoint(flat(reading.summed))]
        is_outer_product = len(factors) > len(keyed) == 1 and not set(state.atoms) <= set(keyed[0].atoms)
        if is_outer_product and kept.atoms == state.atoms:
            parts = _with_state(paths, state, kept, reading)
            parts.multiply("beta_scale", factor)
            _take_factors(parts, state, _decay(parts, kept), factors, recall)
            return parts
    if any(_is_decayed_state(paths, state, *pair) for pair in orders):
        why = "what it gains is no key times a value" if len(readings) == 1 else "it is not read by one query"
        raise Refusal("other-function", paths.anchor, f"its state decays as a recurrence's does, but {why}")
    return None


def _is_decayed_state(paths: Paths, state: NamedTensor, kept: NamedTensor, added: NamedTensor) -> bool:
    """Whether an input, times an Exp, goes on to an output. A sum over a chunk is reported apart."""
    pair, last = paths.inputs(kept, "Mul"), paths.source(added).value.producer()
    is_carried = any(paths.source(x).value.is_graph_input() and x.atoms == state.atoms for x in pair)
    is_carried &= any(each.value.is_graph_output() for each in paths.copies(state))
    is_chunk = op_of(last) in PRODUCTS and not _pair(paths, added)[0]
    return is_carried and len(state.view) > 2 and any(paths.inputs(x, "Exp") for x in pair) and not is_chunk


def _readings(paths: Paths, state: NamedTensor) -> Iterator[_Reading]:
    analysis, graph = paths.analysis, paths.anchor.graph
    start = [each for each in paths.back(state) if each.value.graph is graph][-1:]
    for each in (x for first in start for x in paths.copies(first) if x.value.graph is graph):
        for node in (x for x in paths.readers(each.value) if x.graph is graph and len(set(x.inputs)) == 2):
            index = node.inputs.index(each.value)
            if op_of(node) in PRODUCTS:
                with suppress(Refusal):
                    product = Product.of(analysis, node)
                    vector, result, summed = product.from_operand(index, each.view)
                    if summed and set(vector.atoms) < set(each.atoms):
                        paths.passed.add(node)
                        yield _Reading(vector, result, flat(summed), product.factor)
            elif op_of(node) == "Mul" and (pair := paths.named(node, each._replace(value=node.outputs[0]))):
                paths.passed.add(node)
                for terms in paths.copies(each._replace(value=node.outputs[0])):
                    yield from _sums(paths, pair[1 - index], terms)


def _sums(paths: Paths, vector: NamedTensor, terms: NamedTensor) -> Iterator[_Reading]:
    for node in paths.readers(terms.value):
        if op_of(node) == "ReduceSum" and (axes := paths.analysis.reduced_axes(node)):
            keeps, places = node.attributes.get_int("keepdims", 1), enumerate(terms.view, -len(terms.view))
            view = [() if place in axes else axis for place, axis in places if keeps or place not in axes]
            paths.passed.add(node)
            yield _Reading(vector, NamedTensor(node.outputs[0], view), flat(*(terms.view[x] for x in axes)))


def _factors(
    paths: Paths, product: NamedTensor, keys: list[Atom], recall: _Reading | None
) -> tuple[list[NamedTensor], float]:
    """It is taken apart until the keys stand alone, and so does the term that holds the state's recall."""

    def is_keyed(tensor: NamedTensor) -> bool:
        return not set(flat(keys)).isdisjoint(paths.source(tensor).atoms)

    def recalls(tensor: NamedTensor) -> bool:
        earlier = paths.analysis.ancestors(tensor.value, lambda _: True, 12) if recall else ()
        return recall is not None and recall.result.value in earlier

    pending, found, numbers = [product], list[NamedTensor](), list[float]()
    while pending:
        tensor = pending.pop()
        is_key = (recall is not None and paths.same(tensor, recall.vector)) or paths.norm_before(tensor)
        if not is_key and len(numbers) < _MOST_FACTORS and (is_keyed(tensor) or recalls(tensor)):
            pair, factor = _pair(paths, tensor)
            scalars = [x for x in pair if paths.analysis.scalar(x.value) is not None]
            if pair and not all(map(is_keyed, pair)):
                pending += (x for x in pair if x not in scalars)
                numbers.append(factor * prod(paths.analysis.scalar(x.value) or 0 for x in scalars))
                continue
        found.append(tensor)
    return found, prod(numbers)


def _pair(paths: Paths, tensor: NamedTensor) -> tuple[list[NamedTensor], float]:
    """The operands of a Mul, or of a product that sums nothing."""
    source = paths.source(tensor)
    if (node := paths.producer(source.value)) is not None and op_of(node) in PRODUCTS:
        with suppress(Refusal):
            product = Product.of(paths.analysis, node)
            left, right, summed = product.from_output(source.view)
            return [] if summed else [left, right], product.factor
    return paths.inputs(tensor, "Mul"), 1.0


def _with_state(paths: Paths, state: NamedTensor, kept: NamedTensor, reading: _Reading) -> Parts:
    opened = open_atoms(state.atoms)
    batch = state.atoms[: state.atoms.index(opened[0]) + 1] if opened else state.view[0]
    if opened[1:] or not set(flat(batch)).isdisjoint(flat(reading.summed)):
        raise Refusal("unknown-shape", paths.anchor, "the sizes of its state, past the batch, are not fixed")
    parts = Parts(paths, batch, reading.summed, reading.result, presents=paths.copies(state))
    parts.tensors |= {"query": reading.vector, "past": kept}
    parts.multiply("scale", reading.factor)
    return parts


def _decay(parts: Parts, kept: NamedTensor) -> Decay | None:
    """Takes it off the past. Any other factor stays on, and is computed as it was."""
    paths = parts.paths
    pair = paths.inputs(kept, "Mul")
    for past, decay in (pair, pair[::-1]) if pair else ():
        if len(past.atoms) < len(kept.atoms):
            continue
        if logarithm := paths.inputs(decay, "Exp"):
            parts.tensors["past"] = past
            return read_decay(parts, logarithm[0])
        if x := paths.argument(decay, OPERATORS["Sigmoid"]):  # which is exp(-softplus(-x))
            parts.tensors["past"] = past
            parts.negated.add("decay")
            return Decay(Scaled(None, -1), x=x, settings={"softplus": 1})
        constant = paths.constant(decay)
        if (
            constant
            and (paths.arrays[constant.value] > 0).all()
            and parts.is_row(scale := Scaled(None, 1, (constant,)))
        ):
            parts.tensors["past"] = past
            return Decay(scale, is_plain=True)
    return None


def _take_factors(
    parts: Parts, state: NamedTensor, decay: Decay | None, factors: list[NamedTensor], recall: _Reading | None
) -> None:
    paths, keys = parts.paths, set(flat(parts.keys))
    key = parts.tensors["key"] = next(x for x in factors if not keys.isdisjoint(paths.source(x).atoms))
    others = sorted((x for x in factors if x is not key), key=lambda x: len(paths.source(x).atoms))
    if recall is not None and recall.factor == 1 and paths.same(key, recall.vector):
        for each in others:
            if (pair := paths.inputs(each, "Sub")) and paths.same(pair[1], recall.result):
                others, parts.settings["delta"] = [*(x for x in others if x is not each), pair[0]], 1
                break
    steps = [x for x in others if decay and decay.step and paths.same(x, decay.step)]
    if steps and len(others) > 1 and not (parts.has("delta") and steps[0] is others[-1]):
        others, parts.settings["stepped"] = [x for x in others if x is not steps[0]], 1
    if len(others) > 2:
        raise Refusal("other-function", paths.anchor, "what it adds to its state has too many factors")
    parts.tensors |= dict(zip(("value", "beta"), reversed(others), strict=False))
    # Heads are what anything but the values varies along, and at least all but one axis of the state.
    varying = [*map(parts.atoms, ("query", "key", "beta")), decay.atoms(paths) if decay else ()]
    outer = flat(parts.batch, parts.keys, *varying)
    innermost = [axis for axis in map(flat, state.view) if not keys.issuperset(axis)][-1:]
    parts.values = [atom for atom in flat(*innermost) if atom not in outer]
    parts.heads = [atom for atom in state.atoms if atom not in flat(parts.batch, parts.keys, parts.values)]
    if decay is not None:
        take_decay(parts, decay)
    _take_rate(parts)


def _take_rate(parts: Parts) -> None:
    """A factor that the values get inside the Scan, which would otherwise have to stay for it."""
    paths, value = parts.paths, parts.tensors["value"]
    is_inside = paths.source(value).value.graph is not paths.graph
    pair = paths.inputs(value, "Mul") if is_inside and not parts.has("beta", "delta") else []
    for rate, other in (pair, pair[::-1]) if pair else ():
        if set(flat(parts.values)).isdisjoint(paths.source(rate).atoms):
            parts.tensors |= {"value": other, "beta": rate}
