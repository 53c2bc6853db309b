"""Our kernels run inside onnxruntime, so a layer may stay one of our operators, or become a stock one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fuser.backends.native.columns import TakeSplits
from fuser.backends.native.combining import CombineNodes
from fuser.contracts.backend import CacheBackend, LayerBackend, StoredInputs
from fuser.graph.editing import Patch
from fuser.kernels.tiled import CODE_NORM
from fuser.layers.activation import operator as activation
from fuser.operators.lowbit import tiled
from fuser.operators.operator import LayerOperator, Operator
from fuser.storage.spool import Spool
from matchers.graph.constants import constant_tensor
from matchers.graph.dag import sole_reader
from matchers.graph.ops import operands
from matchers.graph.scopes import all_graphs


class NativeCaches(CacheBackend):
    """TiledAttention writes any cache in place, under any mask, and converts its type as it goes."""

    needs_library = True


class NativeLayers(LayerBackend):
    opens_integers = True
    before_lowering = (
        TakeSplits,
        CombineNodes,
    )

    def has_kernel(self, ours: Operator) -> bool:
        return ours.name in self.profile.operators

    def gains_by_opening(self, operator: LayerOperator, ours: LayerOperator, dtype: str) -> bool:
        return self.profile.operator(ours.name, dtype) is not None

    def families(self, model: ir.Model) -> Iterator[list[ir.Node]]:
        for graph in all_graphs(model):
            families: defaultdict[object, list[ir.Node]] = defaultdict(list)
            for node in graph:
                if tiled.MATMUL.describes(node) and _owns_its_constants(node):
                    # Long blocks have few scales, so a wider type for them costs less than a node does.
                    free = ("N", CODE_NORM, "scale_type") if CODE_NORM in node.attributes else ("N",)
                    alike = sorted(
                        (name, str(x.value)) for name, x in node.attributes.items() if name not in free
                    )
                    families[node.inputs[0], _gating(node), *alike].append(node)
            # A gate goes before the factor that it meets, as `CombineNodes` takes them in that order.
            yield from (sorted(family, key=_is_gated) for family in families.values())

    def join(
        self, patch: Patch, spool: Spool, family: Sequence[ir.Node], tensors: Sequence[StoredInputs]
    ) -> tuple[ir.Node, Sequence[ir.Value]]:
        """One tiled product with several outputs."""
        first, widths = patch.anchor, [node.attributes["N"].as_ints() for node in family]
        layouts = [tiled.layout_of(node) for node in family]
        common = layouts[0] if len(set(layouts)) == 1 else replace(layouts[0], scale_type="float32")
        blobs = (
            layout.retiled(own[0].numpy(), common)
            for own, layout in zip(tensors, layouts, strict=True)
            if own[0]
        )
        blob = spool.add(blobs, ir.DataType.UINT8, [sum(common.nbytes(n) for own in widths for n in own)])
        biases, bias = [own[1] if len(own) > 1 else None for own in tensors], None
        if given := next(filter(None, biases), None):
            parts = (
                np.zeros(sum(own), given.dtype.numpy()) if each is None else each.numpy()
                for each, own in zip(biases, widths, strict=True)
            )
            bias = patch.constant("bias", np.concatenate(list(parts)))
        inputs = [first.inputs[0], patch.constant("joint_weight", blob), bias]
        attributes: dict[str, object] = {**first.attributes, "N": [width for own in widths for width in own]}
        if CODE_NORM in attributes:
            norm = max(node.attributes[CODE_NORM].as_int() for node in family)
            attributes |= {CODE_NORM: norm, "scale_type": common.scale_type}
        count = sum(len(node.outputs) for node in family)
        joint = patch.node(first.op_type, inputs, attributes, domain=first.domain, outputs=count)
        return joint, joint.outputs


def _owns_its_constants(node: ir.Node) -> bool:
    """A weight that another node reads too would be stored twice."""
    stored = operands(node)[1:]
    return len(stored[0].uses()) == 1 and all(constant_tensor(value) is not None for value in stored)


def _gating(node: ir.Node) -> ir.Node | None:
    """The activation whose gate or factor this is. It goes into a product that holds those two alone."""
    reader = sole_reader(node.outputs[0])
    if reader is None or not activation.OPERATOR.describes(reader) or len(reader.inputs) != 2:
        return None
    pair = [each for x in operands(reader) if (each := x.producer()) and tiled.MATMUL.describes(each)]
    return reader if [each.inputs[0] for each in pair] == [node.inputs[0]] * 2 else None


def _is_gated(node: ir.Node) -> bool:
    return any(activation.OPERATOR.describes(reader) and slot == 1 for reader, slot in node.outputs[0].uses())
