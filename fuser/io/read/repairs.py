"""Mends what keeps a model from loading and has only one possible meaning. Each returns its notes."""

from collections.abc import Mapping
from functools import cache

import onnx
import onnx_ir as ir

from fuser.errors import InvalidModel
from fuser.io.proto.walks import Scope, scopes_within
from fuser.registry import infer_shapes
from fuser.results.report import Caution
from matchers.graph.scopes import all_graphs
from matchers.shapes import facts
from matchers.shapes.facts import UNKNOWN, Fact
from matchers.shapes.sizes import spelled

_ONE_VERSION_DOMAINS = ("com.microsoft", "ai.fuser")
# Every onnxruntime that can be installed beside this package loads these.
_SAFE_IR_VERSION, _SAFE_OPSET = 11, 23


def mend_opsets(model: onnx.ModelProto) -> list[str]:
    """Spell the standard domain "", import each domain once, and add the imports that can be guessed."""
    notes = []
    used_anywhere: set[str] = set()
    owners: list[onnx.ModelProto | onnx.FunctionProto] = [*model.functions, model]
    for owner in owners:
        used = set()
        for scope in scopes_within(owner.graph if isinstance(owner, onnx.ModelProto) else owner):
            for node in scope.node:
                if node.domain == "ai.onnx":
                    node.domain = ""
                used.add(node.domain)
        used_anywhere |= used
        versions: dict[str, int] = {}
        for entry in owner.opset_import:
            domain = "" if entry.domain == "ai.onnx" else entry.domain
            if versions.get(domain, entry.version) != entry.version:
                notes.append(
                    f"Opset {domain or 'ai.onnx'!r} is imported twice; kept version {entry.version}."
                )
            versions[domain] = entry.version
        for domain in _ONE_VERSION_DOMAINS:
            if domain in (used_anywhere if owner is model else used) and domain not in versions:
                versions[domain] = 1
                notes.append(f"Added the missing opset import for {domain}.")
        del owner.opset_import[:]
        for domain, version in versions.items():
            owner.opset_import.add(domain=domain, version=version)
    return list(dict.fromkeys(notes))


def mend_node_names(scopes: list[Scope]) -> list[str]:
    """onnxruntime refuses a graph in which two nodes share a name."""
    taken = {node.name for scope in scopes for node in scope.node}
    suffixes: dict[str, int] = {}
    renamed = []
    for scope in scopes:
        seen = set()
        for node in scope.node:
            name = node.name
            if name and name in seen:
                while node.name in taken:
                    suffixes[name] = suffixes.get(name, 0) + 1
                    node.name = f"{name}_{suffixes[name]}"
                taken.add(node.name)
                renamed.append(name)
            seen.add(name)
    if not renamed:
        return []
    nodes = "1 node" if len(renamed) == 1 else f"{len(renamed)} nodes"
    return [f"Renamed {nodes} that shared a name with another, such as {renamed[0]!r}."]


def mend_passed_through(scopes: list[Scope]) -> list[str]:
    """An input that is also an output is declared twice, and onnx-ir would let the output's word stand."""
    notes = []
    for graph in (scope for scope in scopes if isinstance(scope, onnx.GraphProto)):
        inputs = {info.name: info.type for info in graph.input if info.HasField("type")}
        for info in graph.output:
            if inputs.get(info.name, info.type) != info.type:
                info.type.CopyFrom(inputs[info.name])
                notes.append(f"Gave output {info.name!r} the type and shape of the input that it is.")
    return notes


def note_if_too_new(model: onnx.ModelProto) -> list[str]:
    opset = next((entry.version for entry in model.opset_import if not entry.domain), 0)
    too_new = []
    if model.ir_version > _SAFE_IR_VERSION and not _runtime_loads(model.ir_version, _SAFE_OPSET):
        too_new.append(f"IR version {model.ir_version}")
    if opset > _SAFE_OPSET and not _runtime_loads(_SAFE_IR_VERSION, opset):
        too_new.append(f"opset {opset}")
    if not too_new:
        return []
    import onnxruntime

    return [
        Caution(
            f"The model has {' and '.join(too_new)}, newer than the installed onnxruntime "
            f"{onnxruntime.__version__} can load. Running it, fused or not, needs a newer one."
        )
    ]


@cache
def _runtime_loads(ir_version: int, opset: int) -> bool:
    """onnxruntime does not publish its limits, so it is shown a graph that has only these versions."""
    import onnxruntime

    value = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1])
    probe = onnx.helper.make_model(
        onnx.helper.make_graph([], "probe", [value], [value]),
        ir_version=ir_version,
        opset_imports=[onnx.helper.make_opsetid("", opset)],
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        onnxruntime.InferenceSession(probe.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception:  # Its errors share no base class.
        return False
    return True


def drop_wrong_annotations(model: ir.Model) -> list[str]:
    """Drops the value_info that the graph contradicts. onnxruntime trusts it, and fails or misbehaves."""
    _check_defaults(model.graph)
    known = _undeclared_facts(model)
    dropped: list[ir.Value] = []
    unconfirmed = 0
    corrected: list[ir.Value] = []
    # An exporter derives each annotation from those before it, so below a wrong one, all that
    # inference cannot confirm goes too.
    suspect: set[ir.Value | None] = set()
    for graph in all_graphs(model):
        stored = [value for value in graph.initializers.values() if not value.is_graph_input()]
        for value in (*stored, *(output for node in graph for output in node.outputs)):
            declared, inferred = facts.of_declaration(value), known.get(value, UNKNOWN)
            producer = value.producer()
            if value.type is None and inferred.dtype and (producer is None or value.is_graph_output()):
                # Once the operators before it are custom ones, a runtime may not be able to tell.
                value.type = ir.TensorType(inferred.dtype)
            if producer is not None and not suspect.isdisjoint(producer.inputs):
                suspect.add(value)
            pinned = _pins(declared, inferred) and not value.is_graph_output()
            if wrong := facts.conflict(declared, inferred) or pinned:
                suspect.add(value)
            elif value not in suspect or value.is_graph_output() or _confirmed(declared, inferred):
                continue
            if value.is_graph_output() or producer is None:
                value.type = ir.TensorType(inferred.dtype or declared.dtype or ir.DataType.UNDEFINED)
                value.shape = None if inferred.dims is None else ir.Shape(map(spelled, inferred.dims))
            else:
                value.type, value.shape = None, None
            if wrong:
                (corrected if value.is_graph_output() else dropped).append(value)
            else:
                unconfirmed += 1
    notes = []
    if dropped:
        values = "1 value" if len(dropped) == 1 else f"{len(dropped)} values"
        notes.append(f"Dropped the wrong value_info of {values}, the first being {dropped[0].name!r}.")
    if unconfirmed:
        notes.append(f"Entries of value_info that follow from a wrong one, dropped unchecked: {unconfirmed}.")
    if corrected:
        names = ", ".join(repr(value.name) for value in corrected[:3]) + ", ..." * (len(corrected) > 3)
        notes.append(f"Corrected the declared type or shape of the graph's outputs: {names}.")
    return notes


def _undeclared_facts(model: ir.Model) -> Mapping[ir.Value, Fact]:
    """Without the declarations of unknown operators' outputs, which may be the wrong ones."""
    held = [(value, value.type, value.shape) for value in infer_shapes(model).opaque]
    for value, _, _ in held:
        value.type, value.shape = None, None
    known = infer_shapes(model).facts
    for value, kind, shape in held:
        value.type, value.shape = kind, shape
    return known


def _pins(declared: Fact, inferred: Fact) -> bool:
    """Whether a size that the inputs leave open is fixed, as after a batch axis was made dynamic."""
    pairs = zip(declared.dims or (), inferred.dims or (), strict=False)
    return any(isinstance(said, int) and isinstance(spelled(found), str) for said, found in pairs)


def _confirmed(declared: Fact, inferred: Fact) -> bool:
    if declared.dtype is not None and inferred.dtype is None:
        return False
    if declared.dims is None:
        return True
    return inferred.dims is not None and all(
        said == found
        for said, found in zip(declared.dims, inferred.dims, strict=True)
        if isinstance(said, int)
    )


def _check_defaults(graph: ir.Graph) -> None:
    """Here neither side can be taken as the right one."""
    for value in graph.inputs:
        if (tensor := value.const_value) is not None and facts.conflict(
            facts.of_declaration(value), facts.of_tensor(tensor)
        ):
            raise InvalidModel(f"input {value.name!r} and its initializer differ in type or shape")
