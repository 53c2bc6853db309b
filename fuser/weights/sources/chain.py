"""The candidates of one node that reads a dequantize chain."""

from collections.abc import Iterator

import onnx_ir as ir

from fuser.operators.lowbit.packed import DTYPE_NAMES
from fuser.targets import Form, Profile
from fuser.weights.planning import Candidate, Decision, Plan, Source
from fuser.weights.reporting import as_found, chain_steps, node_step, stored_step
from matchers.graph.dag import Dag, Depends, sole_reader
from matchers.graph.refusals import Refusal
from matchers.lazy.cone import Cone
from matchers.weights.chain import Chain, check_constant, simplest_use
from matchers.weights.consumers.operators import use_of
from matchers.weights.consumers.use import Site, Use
from matchers.weights.diagnosis import exporter_damage, has_float_codes, looks_low_bit
from matchers.weights.inputs import match_inputs
from matchers.weights.sites import MOST_WEIGHTS_BEFORE
from matchers.weights.weight import Match


class ChainSource(Source):
    """It notes the weight's shape and bits as it learns them, so that a refusal can still give them."""

    def __init__(self, site: Site, cone: Cone, profile: Profile, use: Use | None = None) -> None:
        """`use` is given where the node is no consumer, but the last step that dequantizes gathered rows."""
        self.node, self.cone = site.node, cone
        self._dag, self._profile, self._site, self._use = cone.dag, profile, site, use
        self._known: dict[str, int] = {}

    def candidates(self) -> Iterator[Candidate]:
        node, use = self.node, self._use or use_of(self._site, self.cone)
        if Depends.INPUT in self._dag.depends(self._site.weight):
            check_constant(self.cone)
            if (use := use.if_repeated or use).stack is not None:
                raise Refusal("batched", node, "it is a stack of matrices that comes from graph inputs")
            fed = match_inputs(self._dag, self._site.weight, use)
            self._known.update(k=fed.k, n=fed.n, bits=fed.bits, block_size=fed.group)
            yield Candidate(node, node.outputs[0], use, fed, obstacle="it comes from graph inputs")
            return
        use = simplest_use(self.cone, use)
        chain = Chain(self.cone, use)
        self._known.update(k=chain.k, n=chain.n)
        for match in chain.matches():
            self._known.update(bits=match.weight.bits, block_size=match.weight.group)
            check_constant(self.cone)
            cost = self._cost(match) if use.kind == "matmul" and not self._site.route else None
            yield Candidate(node, node.outputs[0], use, match, cost_before=cost)

    def verdict(self, plan: Plan | None, refusal: Refusal | None) -> Decision | None:
        if refusal is not None and "bits" not in self._known and not self._looks_like_a_weight():
            return None
        if refusal is None and self._known["k"] == 1:
            # A vector in an outer product, such as rotary frequencies. A block would only pad it.
            return None
        steps = chain_steps(self.cone, self.node, refusal.at if refusal else None)
        damage = () if refusal else tuple(exporter_damage(self.cone))
        found = as_found(steps, warnings=damage, **self._known)
        return Decision(self.node, found, tuple(self.cone.leaves), plan, refusal)

    def _looks_like_a_weight(self) -> bool:
        """A quantized bias or gain that an Add or a Mul reads is not one."""
        if self._site.is_consumer:
            return looks_low_bit(self.cone) or has_float_codes(self.cone)
        root = self.cone.exprs.get(self._site.weight)
        return (root is None or sum(dim > 1 for dim in root.shape) > 1) and looks_low_bit(self.cone)

    def _cost(self, match: Match) -> float | None:
        """What onnxruntime makes of the chain when it loads it. None if it dequantizes on every run."""
        if all(node.op_type != "DequantizeLinear" for node in self.cone.nodes):
            return 1.0  # It is folded to float.
        stock, weight, last = self._profile.fallback or self._profile, match.weight, self.cone.nodes[-1]
        direct = sole_reader(self._site.weight) is self.node and self._site.index == 1
        direct &= self.node.op_type in ("MatMul", "Gemm") and not self.node.attributes.get_int("transB", 0)
        direct &= len(self.cone.lower().shape) == 2 and weight.table is None
        if not (stock.fuses_at_load and direct and last.op_type == "DequantizeLinear"):
            return None
        # It takes one scale, or one per column, as blocks of 32.
        block = weight.group if last.attributes.get_int("block_size") else 32
        zero_point = "none" if (weight.zero == 2 ** (weight.bits - 1)).all() else "packed"
        dtype = DTYPE_NAMES[match.dtype]
        return stock.cost(Form("matmul", weight.bits, block, dtype, zero_point, "int8"))


def left_unread(dag: Dag, site: Site, codes: ir.Value) -> Decision:
    """For a weight that lies so far down a chain of others that its cone is not even walked."""
    last = site.weight.producer()
    assert last is not None
    steps = stored_step(codes, dag), node_step(last, dag, site.weight), node_step(site.node, dag)
    message = f"it is computed from a chain of more than {MOST_WEIGHTS_BEFORE} other weights"
    return Decision(site.node, as_found(steps), (codes,), None, Refusal("too-large", last, message))
