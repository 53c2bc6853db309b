"""What each input of a model is for. The operators that read it decide, and its name only breaks ties."""

import re
from dataclasses import replace

import onnx_ir as ir

from fuser.run.inputs.attention import slots
from fuser.run.inputs.caches import find_cache, holds_tokens, is_open, present_by_name, usual_length_axis
from fuser.run.inputs.flow import CARRIERS, PICKERS, Flow, Use, scalar
from fuser.run.inputs.masks import BIAS, Masking, find_masking
from fuser.run.inputs.specs import PAST_ROLES, InputSpec, Role
from fuser.run.inputs.tables import input_dims, table_rows, vocabulary
from fuser.run.measured import MeasuredModel
from matchers.graph.scopes import bodies

_SCALE_SLOTS = frozenset({("DequantizeLinear", 1), ("MatMulNBits", 2), ("GatherBlockQuantized", 2)})
_ORDERINGS = frozenset({"Less", "LessOrEqual", "Greater", "GreaterOrEqual"})


def describe_inputs(measured: MeasuredModel) -> list[InputSpec]:
    flow, values = Flow(measured), measured.model.graph.inputs
    specs = [_describe(value, flow) for value in values]
    if any(spec.role is Role.MASK for spec in specs):
        specs = [replace(spec, pad=None) for spec in specs]
    caches = {value: spec for value, spec in zip(values, specs, strict=True) if spec.role in PAST_ROLES}
    if not caches:
        return specs
    for index, (value, spec) in enumerate(zip(values, specs, strict=True)):
        role, present = _in_decoder(value, spec, caches, flow), spec.cache.present if spec.cache else None
        if role in (*PAST_ROLES, Role.ENCODER_CACHE):
            present = present or present_by_name(spec.name, measured.model.graph)
        specs[index] = replace(spec, role=role, present=present)
    encoded = [spec for spec in specs if spec.role in (Role.ENCODED, Role.ENCODER_CACHE)]
    specs = [replace(spec, masks_encoder=_masks_one_of(spec, encoded)) for spec in specs]
    scattered = any(spec.cache and spec.cache.is_scattered for spec in specs)
    return [replace(x, masks_buffer=scattered and x.role is Role.MASK and x.per_step) for x in specs]


def _masks_one_of(spec: InputSpec, encoded: list[InputSpec]) -> bool:
    """Where this misses, the graph's equations still give the mask the encoder's length."""
    if spec.role is not Role.MASK or not spec.dims or not encoded:
        return False
    lengths = {each.dims[-2] for each in encoded if each.dims} - {None}
    return spec.name.startswith("encoder") or spec.dims[-1] in lengths


def _describe(value: ir.Value, flow: Flow) -> InputSpec:
    dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
    spec = InputSpec(value.name or "", Role.OTHER, dtype, input_dims(value, flow), value.is_initializer())
    if dtype is None or spec.dims is None or dtype.is_string():
        return spec
    names = (getattr(dim, "value", None) for dim in value.shape or ())
    fixed = ((name, dim) for name, dim in zip(names, spec.dims, strict=True) if name and isinstance(dim, int))
    is_lone = all(dim == 1 for dim in spec.dims)
    spec = replace(spec, named_sizes=tuple(fixed))
    if dtype == ir.DataType.BOOL and is_lone:
        return replace(spec, role=Role.SWITCH)
    if cache := find_cache(value, spec.dims or (), flow):
        return replace(spec, role=Role.CACHE, cache=cache)
    return (_floats if dtype.is_floating_point() else _integers)(value, spec, flow)


def _floats(value: ir.Value, spec: InputSpec, flow: Flow) -> InputSpec:
    name, rank, readers = spec.name.lower(), len(spec.dims or ()), flow.readers(value)
    if any((node.op_type, slot) in _SCALE_SLOTS for node, slot in readers):
        return replace(spec, role=Role.SCALES)
    if rank > 1 and not spec.optional and (masking := find_masking(value, flow)):
        return replace(spec, role=Role.MASK, masking=masking)
    if re.search("past|cache", name) and rank >= 3:
        if re.search("encoder|cross", name):
            return replace(spec, role=Role.ENCODER_CACHE)
        return replace(spec, role=Role.CACHE if holds_tokens(value, spec.dims or (), flow) else Role.STATE)
    if re.search("mask$", name) and rank > 1 and not any("MatMul" in node.op_type for node, _ in readers):
        additive = rank == 4 and all(node.op_type in ("Add", "Where") for node, _ in readers)
        return replace(spec, role=Role.MASK, masking=BIAS if additive else Masking(attends=False))
    if "scale" in name and rank:
        return replace(spec, role=Role.SCALES)
    convolved = any(node.op_type in ("Conv", "STFT") and slot == 0 for node, slot in readers)
    return replace(spec, is_signal=convolved and (rank <= 2 or (spec.dims or ())[1:-1] == (1,)))


def _integers(value: ir.Value, spec: InputSpec, flow: Flow) -> InputSpec:
    name, rank, readers = spec.name.lower(), len(spec.dims or ()), flow.readers(value)
    spec = replace(spec, rows=table_rows(value, flow))
    if any(slot == slots(node).total for node, slot in readers):
        return replace(spec, role=Role.TOTAL)
    if any(slot == slots(node).last_key for node, slot in readers):
        return replace(spec, role=Role.LAST_KEYS)
    if any(slot == slots(node).lengths for node, slot in readers):
        return replace(spec, role=Role.LENGTHS)
    if any(slot == slots(node).start for node, slot in readers):
        return replace(spec, role=Role.PAST)
    if not rank:
        return spec
    if _turns_into_angles(value, flow):
        return replace(spec, role=Role.POSITIONS)
    if not spec.rows and (masking := find_masking(value, flow)):
        return replace(spec, role=Role.MASK, masking=masking)
    # A table of positions is indexed just as a table of words is.
    if "position" in name:
        return replace(spec, role=Role.POSITIONS)
    if spec.rows or name.endswith("input_ids"):
        rows = spec.rows or vocabulary(flow.measured.model.graph)
        return replace(spec, role=Role.TOKENS, rows=rows, pad=_pad_token(readers, rows or 0))
    if rank == 1 and any(node.op_type in _ORDERINGS for node, _ in readers):
        return replace(spec, role=Role.LENGTHS)
    if "mask" in name:
        return replace(spec, role=Role.MASK)
    assert spec.dtype is not None
    packed = spec.dtype.bitwidth <= 8 or any(node.op_type.startswith("Bit") for node, _ in readers)
    return replace(spec, role=Role.CODES) if packed and spec.dtype.is_integer() else spec


def _turns_into_angles(value: ir.Value, flow: Flow) -> bool:
    for node, slot in flow.readers(value, CARRIERS | PICKERS):
        if slot == slots(node).positions:
            return True
        if node.op_type in ("MatMul", "Mul", "Einsum", "Div"):
            after = flow.readers(node.outputs[0], CARRIERS | PICKERS | {"Concat"})
            if any(reader.op_type in ("Sin", "Cos") for reader, _ in after):
                return True
    return False


def _pad_token(readers: list[Use], rows: int) -> int | None:
    compared = (scalar(node.inputs[1 - slot]) for node, slot in readers if node.op_type == "Equal")
    return next((int(token) for token in compared if token is not None and 0 <= token < rows), None)


def _in_decoder(value: ir.Value, spec: InputSpec, caches: dict[ir.Value, InputSpec], flow: Flow) -> Role:
    """The roles that only the relation to the cache shows."""
    if spec.role is Role.SWITCH:
        conditions = [node for node, _ in flow.readers(value) if node.op_type == "If"]
        branches = [branch for node in conditions for branch in bodies(node)]
        read = any(each in caches for body in branches for node in body.all_nodes() for each in node.inputs)
        return Role.BRANCH if read or "cache" in spec.name else Role.SWITCH
    rank = len(spec.dims or ())
    if spec.role is Role.CACHE and not spec.cache and any(each.cache for each in caches.values()):
        # Beside a cache that can hold any past, one of a fixed length holds only its last few tokens.
        return Role.CACHE if is_open((dims := spec.dims or ())[usual_length_axis(dims)]) else Role.STATE
    writers = [each.cache.writer for each in caches.values() if each.cache]
    if spec.role is Role.OTHER and spec.dims in ((), (1,)) and spec.dtype and spec.dtype.is_integer():
        places = {
            each.cache.writer.inputs[1] for each in caches.values() if each.cache and each.cache.is_scattered
        }
        return Role.PAST if places and places & flow.reach([value]) else Role.OTHER
    if spec.role is not Role.OTHER or rank < 3 or not (spec.dtype and spec.dtype.is_floating_point()):
        return spec.role
    if rank > 3:
        alike = any(len(cache.dims or ()) == rank for cache in caches.values())
        convolved = any(node.op_type == "Conv" for node, _ in flow.readers(value))
        return Role.ENCODER_CACHE if alike and not convolved else Role.OTHER
    # Every layer's keys come from the new tokens. The first layer's do not come from the encoder.
    reached = flow.reach([value])
    feeds_all = all(writer.outputs[0] in reached for writer in writers)
    return Role.EMBEDDED if feeds_all and not spec.name.startswith("encoder") else Role.ENCODED
