"""The layers that the probe tries, with every operator that we write, and the model of each."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Editor, data_type, drop_unused_imports
from fuser.layers.kind import LayerSample
from fuser.operators.layer import Layer, Unreadable, replace_layers
from fuser.operators.operator import LayerOperator
from fuser.registry import KINDS, OPERATORS, ordinary_shapes
from fuser.storage.spool import Spool
from fuser.targets import LayerForm
from fuser.unfusing import expand_all

WRITTEN = {operator.name: operator for kind in KINDS for operator in kind.stock if operator.emit is not None}
KIND_OF = {
    name: kind
    for kind in KINDS
    for name in (*(operator.name for operator in kind.stock if operator.emit), *kind.probe.standard)
}
"""By each name under which a profile may let a layer be written."""
_DTYPES = ("float32", "float16")
_OPSET = 21


def base_layer(operator: str, dtype: str) -> LayerForm:
    """The plainest layer for which the operator is written."""
    return LayerForm(operator, dtype, KIND_OF[operator].probe.required.get(operator, frozenset()))


def base_layers() -> list[LayerForm]:
    return [base_layer(name, dtype) for name in KIND_OF for dtype in _DTYPES]


def layer_variations(base: LayerForm) -> Iterator[LayerForm]:
    """The base with one more trait."""
    cases = KIND_OF[base.operator].probe
    foreign = cases.foreign.get(base.operator, ())
    return (_with(base, [trait]) for trait in cases.traits if trait not in foreign)


def layer_mixtures(base: LayerForm, working: Sequence[LayerForm], count: int) -> Iterator[LayerForm]:
    """The layer of a usual decoder, and others. Each mixes traits that work alone."""
    cases = KIND_OF[base.operator].probe
    traits = [trait for trait in cases.traits if _with(base, [trait]) in working]
    yield _with(base, [trait for trait in cases.usual if trait in traits])
    yield from (
        _with(base, [trait, other]) for other in cases.beside_each if other in traits for trait in traits
    )
    rng = random.Random(f"{base.operator} {base.dtype}")
    for _ in range(count):
        yield _with(base, [trait for trait in traits if rng.random() < 0.5])


def with_many_queries(base: LayerForm) -> LayerForm:
    return _with(base, KIND_OF[base.operator].probe.long_input)


def without(form: LayerForm, trait: str) -> LayerForm:
    """The form less one trait, unless its operator or another of its traits calls for that."""
    return _with(base_layer(form.operator, form.dtype), sorted(form.traits - {trait}))


def _with(base: LayerForm, traits: Sequence[str]) -> LayerForm:
    implied = KIND_OF[base.operator].probe.implied
    return replace(base, traits=base.traits.union(traits, (implied[x] for x in traits if x in implied)))


def layer_sample(form: LayerForm) -> LayerSample:
    operator = WRITTEN.get(form.operator)
    sample = LayerSample(form, max(_OPSET, (operator and operator.since) or 0))
    nodes = list(KIND_OF[form.operator].probe.nodes(sample))
    taken = (node for node in nodes if operator is None or operator.takes(node, data_type(form.dtype)))
    sample.finish(next(taken, nodes[-1]))
    return sample


def written(sample: LayerSample, operator: LayerOperator | None) -> ir.Model:
    """As that operator, or in standard ones. Raises Unreadable if `fuse` would not write it so."""
    model, ours = ir.from_proto(ir.to_proto(sample.model)), KIND_OF[sample.form.operator].operator
    node, editor = model.graph[0], Editor(model)
    layer = Layer(node, editor.at(node), ordinary_shapes(model))
    if operator is not None and not operator.takes(node, layer.dtype):
        raise Unreadable("the operator has no such form")
    replace_layers(editor, [(layer, ((operator and operator.emit) or ours.expand)(layer))], OPERATORS)
    if any(node.domain == DOMAIN for node in model.graph):
        expand_all(model, "unpack", Spool(), None)
    drop_unused_imports(model, [DOMAIN])
    return model


def bookkeeping(model: ir.Model) -> list[str]:
    """The nodes that compute sizes, positions and masks from them, which onnxruntime may keep on the CPU."""
    data = {x for x in model.graph.inputs if x.dtype != ir.DataType.INT64}
    names = []
    for node in model.graph:
        if node.op_type != "Shape" and not data.isdisjoint(node.inputs):
            data.update(node.outputs)
        else:
            names.append(node.name or "")
    return names
