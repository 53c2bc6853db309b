"""What a weight is read from: a dequantize chain, a node that is low-bit already, or a float matrix."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fuser.contracts.outcomes import FloatWeight, Quantization, Rounded, Spared
from fuser.contracts.weights import WeightBackend
from fuser.formats import unpack_bits
from fuser.operators.lowbit import matmul_bnb4
from fuser.operators.lowbit.packed import DTYPE_NAMES, Packed
from fuser.storage.tensors import payload_of
from fuser.targets import Form, Profile
from fuser.weights.fitting.respelling import ROUNDED
from fuser.weights.planning import Candidate, Decision, Plan, Source, Verdict
from fuser.weights.reporting import as_found, chain_steps, codes_of, node_step, stored_step
from matchers.graph.constants import origin, stored_tensor
from matchers.graph.dag import Dag, Depends, sole_reader
from matchers.graph.refusals import Refusal
from matchers.lazy.cone import Cone
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array, Stored, Window
from matchers.weights.chain import Chain, check_constant, simplest_use
from matchers.weights.consumers.operators import use_of
from matchers.weights.consumers.use import Site, Term, Use
from matchers.weights.diagnosis import exporter_damage, has_float_codes, looks_low_bit
from matchers.weights.inputs import match_inputs
from matchers.weights.levels import find_blocks
from matchers.weights.matrix_kinds import MatrixKinds
from matchers.weights.recovery import MANY_ROWS, is_large_enough, may_have_grids, recovered
from matchers.weights.sites import MOST_WEIGHTS_BEFORE
from matchers.weights.tables import is_computed
from matchers.weights.weight import EPSILON, Match, Weight

# Up to here, reading a tensor whole is as quick.
_WHOLE_BYTES = 1 << 20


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


class NodeSource(Source):
    """Gives the weight to pack anew, and else the node as it is."""

    def __init__(self, dag: Dag, backend: WeightBackend, packed: Packed) -> None:
        self.node = packed.node
        self._dag, self._backend, self._profile, self._packed = dag, backend, backend.profile, packed

    def candidates(self) -> Iterator[Candidate]:
        packed, is_product = self._packed, self._packed.form.op == "matmul"
        use = Use(
            "matmul" if is_product else "gather",
            packed.input,
            (0,),
            (1,),
            column_axis=-1 if is_product and not packed.stack else None,
            rank=self._dag.rank(packed.input),
            stack=packed.stack,
        )
        as_it_is = Candidate(self.node, packed.output, use, packed, packed)
        if packed.is_bnb4 and matmul_bnb4.is_fast(self._profile, packed.form.dtype):
            yield replace(as_it_is, obstacle=ROUNDED)
            return
        if not packed.plain or packed.form.variable:
            overridable = any(Depends.OVERRIDABLE in self._dag.depends(value) for value in packed.stored)
            variable = (
                "its weight is not constant" + " (--freeze-initializers would make it so)" * overridable
            )
            if not packed.is_bnb4:
                yield replace(as_it_is, obstacle=packed.obstacle or variable)
                return
            # Where it is not fast it expands its weight on every run, so it is packed anew or else left.
            if packed.obstacle:
                along_n = not self.node.attributes.get_int("transB", 1)
                raise Refusal("scales-along-n" if along_n else "irregular-scales", self.node, packed.obstacle)
            raise Refusal("overridable" if overridable else "input-layout", self.node, variable)
        try:
            match = replace(as_match(packed), stranded=packed.tiled and not self._backend.owns(packed))
        except Refusal as refusal:
            if packed.tiled or packed.is_bnb4:
                raise
            yield replace(as_it_is, obstacle=refusal.message)
            return
        terms = [Term(packed.bias)] if packed.bias is not None and packed.bias_array() is None else []
        if terms and len(self.node.outputs) > 1:
            raise Refusal("input-layout", packed.bias, "the bias of a joint node is not constant")
        stock = self._profile.fallback or self._profile
        cost = stock.cost(packed.form) if packed.editable else None
        yield replace(as_it_is, use=replace(use, terms=terms), weight=match, cost_before=cost)
        yield as_it_is

    def tries_next(self, candidate: Candidate, refusal: Refusal) -> bool:
        """A node that cannot be packed anew may still run as it is, or with another level or bias."""
        if candidate.weight is self._packed or self._packed.tiled or self._packed.is_bnb4:
            return False
        return not (refusal.code == "target" and self._profile.rejects(self._packed.form))

    def verdict(self, plan: Plan | None, refusal: Refusal | None) -> Decision:
        packed = self._packed
        steps = (stored_step(origin(packed.b), self._dag), node_step(self.node, self._dag, packed.output))
        k, n = (packed.k, packed.n) if packed.plain else (None, None)
        found = as_found(steps, k=k, n=n, warnings=(packed.repair.note,) if packed.repair else ())
        return Decision(self.node, found, tuple(map(origin, packed.stored)), plan, refusal, packed)


def as_match(packed: Packed) -> Match:
    """So that it can go the way of any chain. By the specification, whatever a runtime makes of that."""
    form, n, k = packed.form, packed.n, packed.k
    arrays = packed.arrays()
    b, scales, g_idx = arrays.b, arrays.scales.astype(np.float32), arrays.g_idx
    table = None if packed.codebook is None else np.array(packed.codebook, np.float32)
    zeros = arrays.unpacked_zero_points(form, has_codebook=table is not None).astype(np.float32, order="C")
    if not (np.isfinite(scales).all() and np.isfinite(zeros).all()):
        raise Refusal("not-finite", packed.node, "a scale or zero point is NaN or Inf")
    block_of = np.arange(k) // form.block_size if g_idx is None else g_idx

    def stored_codes(window: Window) -> Array:
        return unpack_bits(window.of(b), form.bits).reshape(window.stop - window.start, -1)[:, :k]

    def by_column(values: Array) -> Callable[[Window], Array]:
        return lambda window: np.take(window.of(values), block_of, axis=1)

    def original(window: Window) -> Array:
        levels = stored_codes(window) if table is None else np.take(table, stored_codes(window))
        return np.asarray((levels - by_column(zeros)(window)) * by_column(scales)(window))

    group, order, parameters = form.block_size, None, [scales, zeros]
    if g_idx is not None:
        blocks = find_blocks([by_column(scales), by_column(zeros)], n, k)
        if blocks is None:
            raise Refusal("irregular-scales", packed.g_idx, "g_idx does not form equal groups along K")
        group, order, parameters = blocks.group, blocks.order, list(blocks.parameters)
    codes = np.empty((n, k), np.uint8)
    for window in slabs(n, k):
        window.of(codes)[...] = stored_codes(window)[:, slice(None) if order is None else order]
    weight = Weight(codes, form.bits, group, parameters[0], parameters[1], order=order, table=table)
    return Match(weight, packed.dtype, packed.dtype, original)


class FloatSource(Source):
    """Gives the codes that the matrix was folded from, or its rounding.

    One that stays float is no low-bit weight, so the report gets no refusal from here.
    """

    def __init__(
        self, site: Site, cone: Cone, kinds: MatrixKinds, quantization: Quantization | None, *, recover: bool
    ) -> None:
        self._site, self.cone, self._kinds = site, cone, kinds
        self._quantization, self._recover = quantization, recover
        self._decision: Decision | None = None
        self._left: FloatWeight | None = None

    def candidates(self) -> Iterator[Candidate]:
        site, quantization = self._site, self._quantization
        rounded = None if quantization is None else quantization.rounded.get(site)
        if rounded is None and self._recover:
            yield from self._recovered()
        if quantization is None:
            raise Refusal("non-linear", None, "its values lie on no grid")
        if isinstance(rounded := rounded or quantization.round_late(site), Refusal):
            raise rounded.detached()
        weight, dtype = rounded.load(), self.cone.lower().dtype
        candidate = self._candidate(rounded.use, Match(weight, dtype, dtype, weight.dequantized), rounded)
        yield replace(candidate, keeps_scales=quantization.has_budget)

    def verdict(self, plan: Plan | None, refusal: Refusal | None) -> Verdict | None:
        if plan is not None and self._decision is not None:
            return replace(self._decision, plan=plan)
        if self._quantization is None:
            return self._left
        shape = self.cone.dag.shape(self._site.weight)
        if refusal is None or shape is None or sum(dim != 1 for dim in shape) < 2:
            return None
        return Spared(tuple(filter(None, map(stored_tensor, self.cone.leaves))), _in_general(refusal))

    def _recovered(self) -> Iterator[Candidate]:
        matrix = FloatMatrix(self._site, self.cone, self._kinds)
        # A mask or a permutation lies on a grid too. Quantizing leaves it float, with exact activations.
        if matrix.may_be_folded() and not (
            self._quantization and is_computed(matrix.chain.original, matrix.n)
        ):
            matrix.chain.check_batch()
            rows, dtype = matrix.chain.original, matrix.dtype
            for weight in recovered(rows, matrix.n, matrix.k, dtype):
                yield self._candidate(matrix.use, Match(weight, dtype, dtype, rows), None)
        if (tensor := stored_tensor(codes_of(self.cone))) is not None:
            self._left = FloatWeight(tensor, matrix.kind, matrix.n, matrix.k)

    def _candidate(self, use: Use, match: Match, rounded: Rounded | None) -> Candidate:
        node, weight = self._site.node, match.weight
        found = as_found(chain_steps(self.cone, node), k=weight.k, n=weight.n, bits=weight.bits)
        error, reference = (rounded.error, rounded.reference) if rounded else (None, None)
        found = replace(found, from_float="quantized" if rounded else "recovered", error=error)
        found = replace(found, loss_share=rounded.loss_share) if rounded else found
        self._decision = Decision(node, found, tuple(self.cone.leaves), None, reference=reference)
        cost = None if use.kind == "gather" or self._site.route else 1.0
        return Candidate(node, node.outputs[0], use, match, cost_before=cost)


def _in_general(refusal: Refusal) -> str:
    """Without the names and sizes of one matrix, so that many share a note."""
    if refusal.code == "overridable":
        return "a caller may override an initializer that is a graph input; pass --freeze-initializers"
    return refusal.message.partition(": its kernel")[0]


class FloatMatrix:
    """Raises a Refusal unless the site reads a constant matrix in a way that has a low-bit form."""

    def __init__(self, site: Site, cone: Cone, kinds: MatrixKinds) -> None:
        use = use_of(site, cone)
        check_constant(cone)
        self.site, self.use = site, simplest_use(cone, use)
        self.chain = chain = Chain(cone, self.use)
        self.n, self.k, self.dtype = chain.n, chain.k, chain.root.dtype
        if self.dtype == ir.DataType.DOUBLE:
            raise Refusal("unsupported-type", None, "no low-bit operator computes in float64")
        self._corner = _corner(cone, self.use)
        self.kind = kinds.of(site, self.n, self._corner)

    def may_be_folded(self) -> bool:
        """Whether it looks like a low-bit weight that was dequantized before it was stored."""
        worth_a_look = self.kind not in ("biases", "factors", "indices") and is_large_enough(self.n, self.k)
        return worth_a_look and may_have_grids(self._corner, EPSILON[self.dtype])


def _corner(cone: Cone, use: Use) -> Array:
    """The first rows and columns. Whichever way a matrix is stored, those lie in its first rows.

    What is not read counts as zero. That lies on every grid, so it never rules a matrix out.
    """
    chain = Chain(cone.with_leaves({value: _start(leaf) for value, leaf in cone.leaves.items()}), use)
    return np.asarray(chain.original(Window(0, 0, min(chain.n, MANY_ROWS)))[:, :MANY_ROWS], np.float32)


def _start(leaf: Stored) -> Stored:
    tensor = None if leaf.value is None else stored_tensor(leaf.value)
    if tensor is None or len(leaf.shape) < 2 or tensor.dtype.bitwidth < 16 or tensor.nbytes <= _WHOLE_BYTES:
        return leaf
    dtype, width = leaf.dtype.numpy(), next(dim for dim in reversed(leaf.shape) if dim > 1)

    def read() -> Array:
        start = np.frombuffer(payload_of(tensor).start(MANY_ROWS * width * dtype.itemsize), dtype)
        # Pages of zeros take no memory until they are written.
        whole = np.zeros(leaf.size, dtype)
        whole[: len(start)] = start
        return whole.reshape(leaf.shape)

    return Stored(read, leaf.shape, leaf.dtype, leaf.value)
