"""Says so if the target has no kernels for what the model computes around its weights."""

import onnx_ir as ir

from fuser.registry import infer_shapes
from fuser.targets import Profile
from matchers.graph.dag import Types
from matchers.graph.scopes import all_nodes

# onnxruntime runs these on any type, since they compute nothing in it.
_MOVES = frozenset(
    {"Cast", "CastLike", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Shape"}
    | {"Size", "Concat", "Split", "Slice", "Gather", "Constant", "If", "Loop", "Scan"}
)


def bfloat16_notes(model: ir.Model, types_before: Types, profile: Profile) -> list[str]:
    """A fused weight is computed in float32 between two Casts, but the nodes around it stay as they are."""
    bfloat16 = ir.DataType.BFLOAT16
    if profile.runtime != "onnxruntime" or "bfloat16" in profile.matmul.dtypes:
        return []
    if all(dtype != bfloat16 for dtype, _ in types_before.values()):
        return []
    values = {value for value, (dtype, _) in infer_shapes(model).types.items() if dtype == bfloat16}
    nodes = [node for node in all_nodes(model) if not values.isdisjoint((*node.inputs, *node.outputs))]
    if not (operators := sorted({node.op_type for node in nodes} - _MOVES)):
        return []
    return [
        f"the model still computes in bfloat16 ({', '.join(operators)}), and onnxruntime on a CPU has almost "
        "no kernels for that type, so the output may not load; export the model in float16 or float32"
    ]
