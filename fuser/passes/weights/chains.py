"""Decides for one reader of a dequantize chain."""

from dataclasses import replace

import onnx_ir as ir

from fuser.operators.lowbit.packed import DTYPE_NAMES
from fuser.passes.weights import describe
from fuser.passes.weights.decision import Context, Decision
from fuser.passes.weights.fitting.fitter import Fitter
from fuser.passes.weights.fitting.inputs import fit_inputs
from fuser.passes.weights.writing.rewriter import Fusion
from fuser.results.report import WeightReport
from fuser.targets import Form, Profile
from matchers.graph.dag import Depends
from matchers.graph.naming import name_of
from matchers.graph.refusals import Refusal
from matchers.lazy.cone import Cone
from matchers.weights.chain import Chain
from matchers.weights.consumers import CONSUMERS
from matchers.weights.consumers.use import OUTPUT, Site, Use
from matchers.weights.damage import exporter_damage
from matchers.weights.diagnosis import has_float_codes, looks_low_bit
from matchers.weights.epilogue import Epilogue, find_epilogue
from matchers.weights.inputs import Feed, Samples, match_inputs
from matchers.weights.sites import is_consumer
from matchers.weights.weight import Match

# The nodes written around a fused one take their pads and slices as inputs.
OLDEST_OPSET = 11


def decide_chain(context: Context, site: Site, fitter: Fitter) -> Decision | None:
    """None if what the node reads turns out not to be a low-bit weight."""
    return _Attempt(context, site, fitter).decide()


def check_opset(opset: int) -> None:
    if opset < OLDEST_OPSET:
        raise Refusal(
            "target", None, f"the model's opset is {opset}; convert it to {OLDEST_OPSET} or later first"
        )


def asked_form(kind: str, dtype: ir.DataType, accuracy: str | None, epilogue: Epilogue) -> Form:
    """What fitting starts from. It chooses bits, block size and zero point."""
    accuracy = accuracy if accuracy and kind == "matmul" else "exact"
    return Form(kind, 0, 0, DTYPE_NAMES[dtype], "none", accuracy, bias=epilogue.bias is not None)


class _Attempt:
    """`report` fills up as more is learnt, so that a refusal still says what the weight is."""

    def __init__(self, context: Context, site: Site, fitter: Fitter) -> None:
        self.context, self.dag, self.site, self.fitter = context, context.dag, site, fitter
        self.cone = Cone(self.dag, site.weight, Samples(0))
        self.report = WeightReport("", name_of(site.node), site.node.op_type, "fused", ())

    def decide(self) -> Decision | None:
        try:
            decision = self._fuse()
        except Refusal as refusal:
            if self.report.bits is None and not self._is_weight():
                return None
            return Decision(self.site.node, describe.left(self._named(refusal.at), refusal))
        if self.report.k == 1:
            # A vector in an outer product, such as rotary frequencies. A block would only pad it.
            return None
        return replace(decision, report=self._named())

    def _is_weight(self) -> bool:
        """A quantized bias or gain that an Add or a Mul reads is not one."""
        if is_consumer(self.site, self.dag):
            return looks_low_bit(self.cone) or has_float_codes(self.cone)
        root = self.cone.exprs.get(self.site.weight)
        return (root is None or sum(dim > 1 for dim in root.shape) > 1) and looks_low_bit(self.cone)

    def _named(self, culprit: ir.Node | ir.Value | None = None) -> WeightReport:
        steps = describe.chain_steps(self.cone, self.site.node, culprit)
        return replace(
            self.report, name=steps[0].name, chain=steps, bytes_before=describe.bytes_of(self.cone.leaves)
        )

    def _fuse(self) -> Decision:
        site, depends = self.site, self.dag.depends(self.site.weight)
        shape = self.cone.lower().shape
        if site.index == OUTPUT:
            raise site.unsupported("the dequantized weight is an output of its graph")
        if not is_consumer(site, self.dag):
            raise site.unsupported(f"it is read by {site.node.op_type}, as input {site.index}")
        use = CONSUMERS[site.node.domain, site.node.op_type].match(site, shape, self.dag)
        if Depends.INPUT in depends:
            self._check_allowed()
            return self._fuse_inputs(use)
        chain = Chain(self.cone, use)
        self.report = replace(self.report, k=chain.k, n=chain.n)
        failure: Refusal | None = None
        for match in chain.matches():
            weight = match.weight
            self.report = replace(self.report, bits=weight.bits, block_size=weight.group)
            self._check_allowed()
            try:
                return self._fuse_stored(use, match)
            except Refusal as refusal:
                if refusal.code != "proof-failed":
                    raise
                failure = failure or refusal.detached()
        assert failure is not None
        raise failure

    def _check_allowed(self) -> None:
        for leaf in self.cone.leaves:
            if Depends.OVERRIDABLE in self.dag.depends(leaf):
                message = f"{leaf.name!r} is also a graph input, so a caller may override it"
                raise Refusal("overridable", leaf, f"{message}; --freeze-initializers makes it a constant")
        check_opset(self.dag.opset)

    def _fuse_stored(self, use: Use, match: Match) -> Decision:
        node, profile = self.site.node, self.context.profile
        scalable = match if self.fitter.may_scale(match.weight, node) else None
        epilogue = find_epilogue(self.dag, use, node.outputs[0], match.weight.n, scalable)
        wanted = asked_form(use.kind, match.dtype, self.context.accuracy, epilogue)
        packing, proof = self.fitter.fit(epilogue.applied_to(match), wanted)
        report = describe.with_packing(self.report, packing)
        self.report = replace(report, proof=proof, warnings=tuple(exporter_damage(self.cone)))
        decision = self._decision(Fusion(node, use, epilogue, wanted.dtype, packing.form, packing), profile)
        before = self._cost_before(match) if use.kind == "matmul" else None
        return replace(decision, costs=None if before is None else (before, packing.cost))

    def _fuse_inputs(self, use: Use) -> Decision:
        node, asked = self.site.node, self.context.profile
        profile = asked.fallback or asked
        weight = match_inputs(self.dag, self.site.weight, use)
        self.report = replace(self.report, k=weight.k, n=weight.n, bits=weight.bits, block_size=weight.group)
        epilogue = find_epilogue(self.dag, use, node.outputs[0], weight.n, None)
        wanted = asked_form(use.kind, weight.dtype, self.context.accuracy, epilogue)
        form = fit_inputs(weight, wanted, profile)
        warnings = ["a weight from graph inputs cannot be tiled, so it is a MatMulNBits"] * asked.tiled
        if form.accuracy != wanted.accuracy:
            why = profile.rejects(replace(form, accuracy=wanted.accuracy))
            warnings.append(f"exact, though {wanted.accuracy} was asked for: {why}")
        stored = [part for part in (weight.codes, weight.scale, weight.zero) if not isinstance(part, Feed)]
        size = sum(part.nbytes for part in stored if part is not weight.zero or form.zero_point != "none")
        report = describe.with_form(self.report, form)
        self.report = replace(report, proof="sampled", warnings=tuple(warnings), bytes_after=size)
        return self._decision(Fusion(node, use, epilogue, wanted.dtype, form, weight), profile)

    def _decision(self, fusion: Fusion, profile: Profile) -> Decision:
        scale, bias = (part is not None for part in (fusion.epilogue.scale, fusion.epilogue.bias))
        self.report = describe.with_moves(self.report, fusion.form, fusion.dtype, scale, bias)
        return Decision(fusion.node, self.report, fusion, version=profile.version_needed(fusion.form))

    def _cost_before(self, match: Match) -> float | None:
        """What onnxruntime makes of the chain when it loads it. None if it dequantizes on every run."""
        profile, last = self.context.profile, self.cone.nodes[-1]
        if all(node.op_type != "DequantizeLinear" for node in self.cone.nodes):
            return 1.0  # Folded to float.
        stock, weight = profile.fallback or profile, match.weight
        direct = self.dag.sole_reader(self.site.weight) is self.site.node and self.site.index == 1
        if (
            stock.fuses_at_load
            and direct
            and last.op_type == "DequantizeLinear"
            and last.attributes.get_int("block_size")
        ):
            zero_point = "none" if (weight.zero == 2 ** (weight.bits - 1)).all() else "packed"
            return stock.cost(
                Form("matmul", weight.bits, weight.group, DTYPE_NAMES[match.dtype], zero_point, "int8")
            )
        return None
