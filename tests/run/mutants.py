"""Makes small faults in any model, and tells on many inputs of its own whether they change the outputs."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

_ATTENTIONS = {"Attention": (3, 4), "GroupQueryAttention": (10, 3), "MultiHeadAttention": (5, 6)}


def mutants(model):
    """Each with a description. Some are invalid, and some change nothing."""
    for index, node in enumerate(model.graph.node):
        for label, mutate in _mutations(node):
            mutant = onnx.ModelProto()
            mutant.CopyFrom(model)
            added = mutate(mutant.graph.node[index], mutant.graph)
            for each in reversed(added or []):
                mutant.graph.node.insert(index, each)
            yield f"{node.op_type} {node.name or node.output[0]}: {label}", mutant


def _mutations(node):
    if node.op_type not in _ATTENTIONS:
        return
    mask, past = _ATTENTIONS[node.op_type]
    present = [slot for slot, name in enumerate(node.input) if name]
    if mask in present:
        yield "mask dropped", lambda each, _: each.input.__setitem__(mask, "")
    for slot in (slot for slot in (0, 1, 2, mask, past, past + 1) if slot in present):
        for axis in (0, 1, 2, -1):
            yield f"input {slot} reversed along {axis}", _reversing(slot, axis)
    for slot in (0, past):
        yield "neighbouring inputs exchanged", _exchanging(slot + (slot == 0))
    for name, value in (("scale", 0.24), ("softcap", 20.0), ("is_causal", 1), ("local_window_size", 40)):
        yield f"{name} set to {value}", _setting(name, value)


def _reversing(slot, axis):
    def mutate(node, graph):
        bounds = {"start": -1, "end": -(10**9), "axis": axis, "step": -1}
        graph.initializer.extend(
            numpy_helper.from_array(np.array([v]), f"bad.{k}") for k, v in bounds.items()
        )
        source, node.input[slot] = node.input[slot], "bad"
        return [helper.make_node("Slice", [source, *(f"bad.{name}" for name in bounds)], ["bad"])]

    return mutate


def _exchanging(slot):
    def mutate(node, _):
        node.input[slot : slot + 2] = node.input[slot : slot + 2][::-1]

    return mutate


def _setting(name, value):
    def mutate(node, _):
        others = [each for each in node.attribute if each.name != name]
        del node.attribute[:]
        node.attribute.extend([*others, helper.make_attribute(name, value)])

    return mutate


def decoder_inputs(model, words, cache_shape):
    """Far more shapes and masks than `verify` runs, for tokens, a mask, maybe positions, and caches."""
    random = np.random.default_rng(1)
    for _ in range(40):
        batch, new, past = (
            int(random.choice(sizes)) for sizes in ((1, 1, 2, 4), (1, 2, 13, 50), (0, 3, 20, 60))
        )
        mask = (random.random((batch, past + new)) < random.choice([0.5, 0.9, 1])).astype(np.int64)
        integers = [random.integers(0, words, (batch, new)), mask, (mask.cumsum(1) - mask)[:, past:]]
        yield {
            value.name: integers.pop(0)
            if value.type.tensor_type.elem_type == onnx.TensorProto.INT64
            else random.standard_normal((batch, cache_shape[0], past, cache_shape[1]), np.float32)
            for value in model.graph.input
        }


def outputs_on(model, feeds):
    """None for each feed that the model refuses, and in place of the list if it does not load."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1

    def attempt(function, *arguments):
        try:
            return function(*arguments)
        except Exception:
            return None

    session = attempt(onnxruntime.InferenceSession, model.SerializeToString(), options)
    return session and [attempt(session.run, None, feed) for feed in feeds]


def differs(expected, actual):
    """By a thousandth of an output's largest value, on any feed that the first model ran."""
    return any(
        got is None
        or any(
            a.shape != b.shape or abs(a - b).max() > 1e-3 * abs(a).max()
            for a, b in zip(want, got, strict=True)
        )
        for want, got in zip(expected, actual, strict=True)
        if want is not None
    )
