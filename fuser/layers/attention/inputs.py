"""What an attention's inputs may be at run time, and what its fused node must do about that."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import permutations
from math import prod

import onnx_ir as ir

from fuser.graph.arranging import SizeWriter, Unavailable, broadcast_length, length_in
from fuser.graph.editing import Patch
from fuser.layers.attention.signature import In
from fuser.layers.norm.kind import NormKind
from fuser.operators.lowbit import matmul_nbits, tiled
from matchers.graph.ops import RESHAPES, SLICES, op_of, operands
from matchers.graph.refusals import Refusal
from matchers.layers.analysis import Analysis, behind
from matchers.layers.attention.core import Bias, Select
from matchers.layers.attention.match import Attention
from matchers.layers.attention.products import PRODUCTS
from matchers.layers.attention.scores import factor_of
from matchers.layers.named_axes import Atom, Axis, NamedTensor, flat, open_atoms
from matchers.layers.norm import match as norm
from matchers.layers.open_sizes import Assignment, OpenSizes, number

# Between a projection and its attention, or between the statistics of a norm and its result.
_FARTHEST = 12


class Broadcasts:
    """The inputs that may be 1 on an axis on which others are longer.

    TiledAttention can broadcast a batch, the queries and the keys. Any other axis is expanded before it, and
    for a stock operator these are too, unless that would copy a cache on every run.
    """

    def __init__(
        self, analysis: Analysis, patch: Patch, found: Attention, open_sizes: OpenSizes, *, is_kept: bool
    ) -> None:
        self._analysis, self._patch, self._found = analysis, patch, found
        core, axes = found.core, found.axes
        masks = [x.side.tensor for x in core.maskings if isinstance(x, Bias | Select)]
        others = [*(found.rotation.tables if found.rotation else ()), *(x.side for x in core.factors)]
        own = [each.tensor for each in (found.query, found.key, found.value)]
        self._inputs = [*own, *masks, *(side.tensor for side in others)]
        self._expanded: dict[int, list[int]] = defaultdict(list)
        self.in_node = False
        """The node itself has to broadcast its queries, keys or values."""
        trials = open_sizes.of([*found.region.inputs, *found.region.values])
        for index, axis, is_one in sorted({each for given in trials for each in self._shorter(given)}):
            is_key, is_operand = index in (In.KEY, In.VALUE), index < len(own)
            unexpanded = is_kept or (is_key and _is_cache(analysis, own[index], own[In.QUERY]))
            # The axes that the node could broadcast. A stock operator does so for a mask, but not its keys.
            whole = [axes.batch, axes.tokens, *[core.keys] * (unexpanded and index != In.VALUE)]
            atoms = self._inputs[index].view[axis]
            fits = (flat(atoms) if is_one else open_atoms(atoms)) in map(flat, whole)
            # A present keeps the batch of its own past, so what goes into it is never expanded.
            if (is_key and found.cache) or (fits and is_operand and (unexpanded or not is_one)):
                self.in_node = True
            elif is_operand or not fits:
                self._expanded[index].append(axis)

    def fitted(self, tensor: NamedTensor) -> ir.Value:
        """The input, expanded on the axes that the node does not broadcast."""
        index = next((place for place, each in enumerate(self._inputs) if each is tensor), None)
        if index not in self._expanded:
            return tensor.value
        lengths = [
            self._full(x) if axis in self._expanded[index] else 1 for axis, x in enumerate(tensor.view)
        ]
        return self._patch.op("Expand", tensor.value, SizeWriter(self._patch, []).shape(lengths))

    def _shorter(self, given: Assignment) -> Iterator[tuple[int, int, bool]]:
        """Each input and axis that is broadcast at these sizes, and whether all of that axis is 1."""
        cache, keys = self._found.cache, self._found.core.keys
        # With a cache, only the present tells how many keys there are.
        presents = [NamedTensor(cache.presents[1], [*[()] * (2 - cache.tokens_first), keys])] if cache else []
        lengths = [list(self._lengths(tensor, given)) for tensor in (*self._inputs, *presents)]
        longer = {atom for own in lengths for _, atom, length, _ in own if length != 1}
        # MatMul never broadcasts what it sums over. In a branch, the trials do not know that.
        if sum(op_of(node).endswith("MatMul") for node in self._found.core.nodes) == 2 and any(
            length == 1 and atom in longer and atom in flat(keys) for _, atom, length, _ in lengths[In.VALUE]
        ):
            return
        for index, own in enumerate(lengths[: len(self._inputs)]):
            yield from (
                (index, axis, whole == 1)
                for axis, atom, length, whole in own
                if length == 1 and atom in longer
            )

    def _lengths(self, tensor: NamedTensor, given: Assignment) -> Iterator[tuple[int, Atom, float, int]]:
        """Of each atom that its axis tells: that axis, the atom, its length, and the length of the axis."""
        dims = self._analysis.exact.fact(tensor.value).dims or ()
        for axis, (atoms, size) in enumerate(zip(map(flat, tensor.view), dims, strict=False)):
            whole, unknown = number(size, given), open_atoms(atoms)
            if whole is None or (whole != 1 and len(unknown) > 1):
                continue
            fixed = prod(atom.size for atom in atoms if atom not in unknown)
            for atom in atoms:
                if whole == 1 and unknown:
                    yield axis, atom, 1, whole
                else:
                    yield axis, atom, whole / fixed if atom in unknown else atom.size, whole

    def _full(self, axis: Axis) -> ir.Value:
        """The length of the axis in the result of the broadcast."""
        patch, found, lengths = self._patch, self._found, []
        for atom in flat(axis):
            if isinstance(atom.size, int):
                lengths.append(patch.ints([atom.size]))
            elif atom in flat(found.core.keys) and In.VALUE not in self._expanded:
                sources = [found.value.tensor.value, *(found.cache.pasts[1:] if found.cache else ())]
                lengths.append(
                    SizeWriter(patch, [(x, self._analysis.dims(x) or ()) for x in sources]).size(atom.size)
                )
            elif known := [x for tensor in self._inputs if (x := length_in(patch, *tensor, atom))]:
                lengths.append(broadcast_length(patch, known))
            else:
                raise Unavailable
        return reduce(lambda a, b: patch.op("Mul", a, b), lengths)


def _is_cache(analysis: Analysis, tensor: NamedTensor, query: NamedTensor) -> bool:
    """Whether keys or values are a cache: one that grows, or one handed in beside computed queries."""
    if op_of(tensor.value.producer()) == "Concat":
        return True
    return not _projection(analysis, tensor.value) and bool(_projection(analysis, query.value))


def _projection(analysis: Analysis, value: ir.Value) -> Sequence[ir.Node]:
    """The nodes from a value back to the product with a weight that it comes from. Empty if there is none."""
    nodes: list[ir.Node] = []
    while len(nodes) < _FARTHEST and (node := value.producer()) is not None:
        nodes.append(node)
        read = [x for x in operands(node) if analysis.is_activation(x) and not analysis.dag.is_constant(x)]
        is_low_bit = matmul_nbits.OPERATOR.describes(node) or tiled.MATMUL.describes(node)
        if is_low_bit or (op_of(node) in (*PRODUCTS, "Gemm") and len(read) == 1):
            return nodes
        if not read:
            break
        value = read[0]
    return []


def has_finite_scores(analysis: Analysis, found: Attention) -> bool:
    """Whether a score can be Inf or NaN only where the result is NaN too, so that a mask may be added.

    That holds if the queries, keys and values are all projections of one normalized tensor. They are then
    bounded, or else a value is NaN, which a probability of 0 does not hide.
    """
    chains = [_projection(analysis, each.tensor.value) for each in (found.query, found.key, found.value)]
    if found.cache or found.rotation or found.core.factors or not all(chains):
        return False

    def is_affine(node: ir.Node) -> bool:
        shifts = op_of(node) == "Add" and any(map(analysis.dag.is_constant, operands(node)))
        moves = op_of(node) in RESHAPES | SLICES | {"Transpose", "Gather"}
        return shifts or moves or factor_of(analysis, node) is not None

    sources = {operands(chain[-1])[0] for chain in chains}
    plain = all(is_affine(node) for chain in chains for node in chain[:-1])
    return plain and len(sources) == 1 and _is_normalized(analysis, sources.pop())


def _is_normalized(analysis: Analysis, value: ir.Value) -> bool:
    value = behind(value, RESHAPES)
    if (node := value.producer()) is None:
        return False
    # A mask of integers may zero the rows that are padding.
    for rows, mask in permutations(operands(node)) if op_of(node) == "Mul" else ():
        cast = analysis.ancestors(mask, lambda each: op_of(each) in RESHAPES, _FARTHEST)[0].producer()
        if cast is not None and op_of(cast) == "Cast" and not analysis.is_activation(operands(cast)[0]):
            return _is_normalized(analysis, rows)
    if any(operator.describes(node) for operator in (NormKind.operator, *NormKind.stock)):
        return value is node.outputs[0]
    for earlier in analysis.ancestors(value, lambda each: op_of(each) not in PRODUCTS, _FARTHEST):
        if (anchor := earlier.producer()) is not None and norm.is_anchor(analysis, anchor):
            with suppress(Refusal):
                if norm.match_norm(analysis, anchor).region.outputs[0] is value:
                    return True
    return False
