"""How many stored bytes each weight stands for. A tensor with several readers is divided among them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

import onnx_ir as ir

from fuser.weights.decision import Decision
from fuser.weights.fitting.packing import Packing
from matchers.graph.constants import stored_tensor
from matchers.weights.inputs import FedWeight, Feed

Tensors = Mapping[Hashable, int]
"""The bytes of each tensor, by its identity."""


def stored_sizes(decisions: Sequence[Decision]) -> list[tuple[int, int, bool]]:
    """For each weight its bytes before and after, and whether others read its largest tensor too."""
    weights = [(decision.origin.k or 0) * (decision.origin.n or 0) for decision in decisions]
    read = [_stored(decision.origin.stored) for decision in decisions]
    before, after = _divided(read, weights), _divided([_after(decision) for decision in decisions], weights)
    largest = [max(tensors, key=tensors.__getitem__, default=None) for tensors in read]
    return [
        (sum(old.values()), sum(new.values()), key is not None and old[key] < tensors[key])
        for old, new, key, tensors in zip(before, after, largest, read, strict=True)
    ]


def _stored(values: Iterable[ir.Value]) -> Tensors:
    return {value: tensor.nbytes for value in values if (tensor := stored_tensor(value)) is not None}


def _after(decision: Decision) -> Tensors:
    plan = decision.plan
    if plan is not None and isinstance(plan.weight, Packing):
        return {id(tensor): tensor.nbytes for tensor in plan.weight.tensors}
    if plan is not None and isinstance(weight := plan.weight, FedWeight):
        parts = [weight.codes, weight.scale, *[weight.zero] * (plan.form.zero_point != "none")]
        return {id(part): part.nbytes for part in parts if not isinstance(part, Feed)}
    return _stored(decision.origin.stored)


def _divided(read: Sequence[Tensors], weights: Sequence[int]) -> list[dict[Hashable, int]]:
    """In proportion to the readers' elements where all are known, and else equally. No byte is lost."""
    readers: defaultdict[Hashable, list[int]] = defaultdict(list)
    for reader, tensors in enumerate(read):
        for key in tensors:
            readers[key].append(reader)
    shares: list[dict[Hashable, int]] = [{} for _ in read]
    for key, group in readers.items():
        parts = [weights[reader] for reader in group]
        parts = parts if all(parts) else [1] * len(group)
        size, total = read[group[0]][key], sum(parts)
        for reader, part in zip(group, parts, strict=True):
            shares[reader][key] = size * part // total
            size, total = size - shares[reader][key], total - part
    return shares
