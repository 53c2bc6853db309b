"""Generates a few tokens as a user does: an original returns its states, and a result has bound buffers."""

import numpy as np
import onnx_ir as ir

from fuser.kernels.byte_rows import encode
from fuser.registry import interface_of
from matchers.interface.inputs import InputKind
from matchers.interface.states import StateKind
from tests.running import session

CAPACITY, ENCODED = 16, 5


def generated(original, model, *, bound, batch=2, steps=(4, 1, 1, 1), padding=0, offset=0):
    """The logits of each step. `original` describes the inputs, and the last row begins with the padding."""
    interface = interface_of(ir.from_proto(original))
    run, random = session(model, True), np.random.default_rng(0)
    types = {x.name: ir.DataType(x.type.tensor_type.elem_type).numpy() for x in model.graph.input}
    feed = {x.name: _first(x, batch, bound, random) for x in interface.inputs if x.state or not x.per_step}
    for name in (name for name in feed if types[name] == np.int8):
        feed[name] = encode(feed[name])
    shared = {x.name for x in interface.inputs if bound and x.state and x.state.is_cache}
    real, past, logits = np.ones((batch, CAPACITY), np.int64), 0, []
    real[-1, :padding] = 0
    for count in steps:
        for spec in (x for x in interface.inputs if x.per_step and not x.state):
            feed[spec.name] = _step(spec, real, past, past + count, random)
        for spec in interface.of_kind(InputKind.POSITIONS):
            feed[spec.name] = np.add(feed[spec.name], offset)
        feed["past_sequence_length"] = [past]
        feed = {name: np.asarray(feed[name], dtype, order="C") for name, dtype in types.items()}
        binding, names = run.io_binding(), [x.name for x in run.get_outputs()]
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        buffers = {interface.presents[name]: feed[name] for name in shared}
        for name in names:
            if (buffer := buffers.get(name)) is None:
                binding.bind_output(name)
            else:
                binding.bind_output(name, "cpu", 0, buffer.dtype, buffer.shape, buffer.ctypes.data)
        run.run_with_iobinding(binding)
        outputs = dict(zip(names, binding.copy_outputs_to_cpu(), strict=True))
        for name, present in interface.presents.items():
            if name not in shared and outputs[present].size:
                feed[name] = outputs[present]
        logits.append(outputs[interface.logits.name][real[:, past : past + count] == 1])
        past += count
    return np.concatenate(logits)


def _first(spec, batch, bound, random):
    if spec.rank == 0:
        return 0
    state = spec.state
    shape = [batch, *(int(x) if str(x).isdecimal() else 4 if state else ENCODED for x in spec.dims[1:])]
    if state is None or spec.is_cross:
        if state is not None:
            shape[state.axis] = ENCODED
        return np.ones(shape) if spec.kind is InputKind.MASK else random.standard_normal(shape)
    if state.is_cache:
        fixed = spec.dims[state.axis] if isinstance(spec.dims[state.axis], int) else CAPACITY
        shape[state.axis] = fixed * (bound or state.kind is StateKind.STATIC)
    return np.full(shape, 77.0 * (bound and state.is_cache))


def _step(spec, real, past, total, random):
    match spec.kind:
        case InputKind.TOKENS:
            return random.integers(3, 60, (len(real), total - past))
        case InputKind.MASK if spec.masks_buffer:
            return (np.tri(CAPACITY)[past:total] * real[:, None])[:, None]
        case InputKind.MASK:
            return real[:, :total]
        case InputKind.POSITIONS:
            positions = np.maximum(real.cumsum(1) - 1, 0)[:, past:total]
            return positions[0] if spec.rank == 1 else [positions] * 3 if spec.rank == 3 else positions
        case InputKind.BRANCH:
            return [past > 0]
    count = {InputKind.PAST: past, InputKind.LENGTHS: total}[spec.kind]
    return np.full([x if isinstance(x, int) else len(real) for x in spec.dims], count)


def assert_generates_alike(original, result, tolerance=2e-4, bindings=(True, False), **how):
    expected = generated(original, original, bound=False, **how)
    for bound in bindings:
        np.testing.assert_allclose(generated(original, result, bound=bound, **how), expected, atol=tolerance)
