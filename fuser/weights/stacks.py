"""What a target without our operator can make of a stack of matrices: a node for each."""

import onnx_ir as ir

from fuser.targets import Profile
from fuser.weights.candidate import Candidate
from fuser.weights.decision import Context
from matchers.graph.refusals import Refusal
from matchers.weights.consumers.use import Stack
from matchers.weights.weight import Weight

# From here on a Reshape can give an axis of length 0.
ROUTING_OPSET = 14
# Starting a node takes onnxruntime as long as dequantizing this many weights. For a few nodes it is noise.
_WEIGHTS_PER_NODE, _FEW_NODES = 1024, 8


def check_stack(candidate: Candidate, weight: Weight, context: Context) -> None:
    stack, profile, opset = candidate.use.stack, context.profile, context.dag.opset
    if stack is None or profile.tiled:
        return
    size = weight.n // stack.count * weight.k
    # One of our own nodes has to go, at any price.
    if size < _WEIGHTS_PER_NODE and stack.count > _FEW_NODES and candidate.existing is None:
        message = f"{profile.name} needs a node for each of its {stack.count} matrices"
        raise Refusal("target", None, f"{message}, which for {size} weights each is slower than the original")
    if not isinstance(stack.picks, ir.Value):
        return
    if profile.runtime != "onnxruntime":
        message = f"{profile.name} is not known to run a product on the rows that a router picks"
        raise Refusal("target", None, f"{message}, which may be none")
    if opset < ROUTING_OPSET:
        message = f"sorting the rows by expert takes opset {ROUTING_OPSET}, and the model's is {opset}"
        raise Refusal("target", None, message)


def stack_moves(stack: Stack | None, profile: Profile) -> list[str]:
    if stack is None:
        return []
    picked = ", of which only the picked ones are read" * isinstance(stack.picks, ir.Value)
    return [f"a stack of {stack.count} matrices{'' if profile.tiled else ' as a node each'}{picked}"]
