"""Brings weights and layers into view: as constants, and outside local functions."""

import onnx_ir as ir
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.formats import SHARED_CACHE
from fuser.graph.editing import unlist_initializers
from fuser.graph.inlining import functions_holding, inline
from fuser.operators.operator import MICROSOFT
from fuser.passes.decoding.lengths import PAST_LENGTH
from fuser.registry import KINDS, is_layer, is_packed
from fuser.targets import Profile
from fuser.targets.versions import installed_release, is_newer
from matchers.graph.constants import stored_tensor
from matchers.graph.dag import Dag
from matchers.graph.scopes import all_graphs

# Smaller integer tensors are shapes, masks and shifts.
_SMALLEST_WEIGHT_BYTES = 16
# A few nested functions can stand for more nodes than would fit in memory.
_MOST_NODES, _DEEPEST = 1_000_000, 64


class FreezeInitializers(Pass):
    """`--freeze-initializers`: an initializer that is also a graph input becomes a constant."""

    def run(self, model: ir.Model) -> PassResult:
        length = PAST_LENGTH if SHARED_CACHE in model.metadata_props else None  # a shared cache needs it
        if not self.job.freeze_initializers or not (frozen := unlist_initializers(model, but=length)):
            return PassResult()
        return PassResult(True, [f"initializers that are graph inputs no longer: {frozen}"])


class InlineFunctions(Pass):
    """Inlines the functions that stand between a low-bit weight and its consumer, or that hold a layer.

    One that spells out an operator with a kernel is never inlined, as the runtime does not run its body.
    """

    def run(self, model: ir.Model) -> PassResult:
        kept, notes = _with_kernels(model, self.job.profile), []
        if names := ", ".join(_inline_weight_functions(model, kept)):
            notes.append(f"local functions inlined, as they hold or read low-bit weights: {names}")
        wants_layers = any(kind.name not in self.job.skip for kind in KINDS)
        signs = {op for kind in KINDS for op in kind.signs}
        nodes = (node for graph in all_graphs(model, functions=True) for node in graph)
        has_layers = wants_layers and any(node.op_type in signs or is_layer(node) for node in nodes)
        if (has_layers or self.job.quantizes) and (layered := _inline_all(model, kept)):
            notes.append(f"local functions inlined, to find the layers in them: {len(layered)}")
        return PassResult(bool(notes), notes)


def _with_kernels(model: ir.Model, profile: Profile) -> set[ir.OperatorIdentifier]:
    """The functions that have the name of one of the runtime's operators.

    They stay in the model, where a release that lacks the kernel falls back on them.
    """
    named = {key for key in model.functions if key[0] in ("", MICROSOFT)}
    if not named or not profile.runtime.startswith("onnxruntime"):
        return {key for key in named if key[0] == MICROSOFT and key[1] in profile.operators}
    installed = {
        (kernel.domain, kernel.op_name)
        for kernel in get_all_opkernel_def()
        if kernel.version_range[0] <= model.opset_imports.get(kernel.domain, 1) <= kernel.version_range[1]
    }
    # Another provider, or a later release, may have any operator of its maker's domain.
    has_more = profile.runtime != "onnxruntime" or is_newer(profile.release, installed_release())
    return {key for key in named if key[:2] in installed or (has_more and key[0] == MICROSOFT)}


def _inline_all(model: ir.Model, kept: set[ir.OperatorIdentifier]) -> list[ir.OperatorIdentifier]:
    """A layer may be spread over many functions, and any of them may read a float matrix."""
    imports = dict(model.opset_imports)
    for function in model.functions.values():
        if any(
            imports.setdefault(domain, version) != version
            for domain, version in function.opset_imports.items()
        ):
            return []
    chosen = [key for key in model.functions if key not in kept]
    if not chosen or _size(model, model.graph, dict.fromkeys(kept, 1)) > _MOST_NODES:
        return []
    inline(model, chosen)
    return chosen


def _size(model: ir.Model, graph: ir.Graph, known: dict[ir.OperatorIdentifier, int], depth: int = 0) -> int:
    """How many nodes the graph would have with every call inlined."""
    total = 0
    for key in (node.op_identifier() for node in graph.all_nodes()):
        if key in model.functions and key not in known:
            known[key] = (
                _size(model, model.functions[key].graph, known, depth + 1)
                if depth < _DEEPEST
                else _MOST_NODES + 1
            )
        total += known.get(key, 1)
    return total


def _inline_weight_functions(model: ir.Model, kept: set[ir.OperatorIdentifier]) -> list[str]:
    """Gives their names. One body serves every call, while each call has a weight of its own."""
    inlined: list[str] = []
    while others := model.functions.keys() - kept:
        dag = Dag(model, {})
        calls = [node for node in dag.graph if node.op_identifier() in others]
        coded = _from_codes(dag, calls)
        holders = functions_holding(model, _has_codes)
        wanted = {
            node.op_identifier()
            for node in calls
            if node.op_identifier() in holders or _has_codes(node) or not coded.isdisjoint(node.inputs)
        }
        if not wanted:
            break
        inline(model, wanted)
        inlined.extend(sorted(name for _, name, _ in wanted))
    return inlined


def _is_codes(tensor: ir.TensorProtocol | None) -> bool:
    if tensor is None or not tensor.dtype.is_integer():
        return False
    return tensor.nbytes >= _SMALLEST_WEIGHT_BYTES and (tensor.dtype.bitwidth < 64 or len(tensor.shape) > 1)


def _has_codes(node: ir.Node) -> bool:
    tensors = [
        attr
        for attr in node.attributes.values()
        if attr.type == ir.AttributeType.TENSOR and not attr.is_ref()
    ]
    return is_packed(node) or any(_is_codes(attr.as_tensor()) for attr in tensors)


def _from_codes(dag: Dag, calls: list[ir.Node]) -> set[ir.Value]:
    """The stored arguments of the calls that come from codes."""
    stored = [value for call in calls for value in call.inputs if value is not None and dag.is_stored(value)]
    nodes = dag.cone(*stored)
    codes = [leaf for leaf in dag.leaves(*stored) if _is_codes(stored_tensor(leaf))]
    codes += [node.outputs[0] for node in nodes if node.op_type == "DequantizeLinear"]
    return dag.computed_from(codes, nodes).intersection(stored)
