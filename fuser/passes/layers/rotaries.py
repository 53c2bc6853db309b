"""Moves the rotaries that are still nodes of their own into their attentions, and says why any stays.

Only the operands are rewritten and checked. The attention's masks, cache and lengths stay as they are.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.graph.arranging import SizeWriter, Unavailable, arrange
from fuser.graph.editing import DraftEditor, Patch, remove_dead, set_inputs
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Settings
from fuser.layers.kind import Draft, Drafting
from fuser.layers.rotary import operator as rotary
from fuser.passes.layers.fusing import answer_shapes
from fuser.passes.layers.region_check import RegionCheck
from fuser.registry import analyse, operator_of
from fuser.results.report import Reason
from matchers.graph.ops import COPIES, REARRANGES, REPEATS, describe, name_of, op_of, operand, operands
from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region, reads_only_shape
from matchers.graph.scopes import all_nodes
from matchers.layers.analysis import Analysis
from matchers.layers.attention.rotaries import Join, Turned, needed_outside, turned_operand
from matchers.layers.named_axes import flat, is_tangled, length
from matchers.layers.open_sizes import OpenSizes

_ADVICE = "Nothing: it runs as a node of its own."
_Inputs = Mapping[In, ir.Value]


class TakeRotaries(Pass):
    group = "rotary"

    def run(self, model: ir.Model) -> PassResult:
        nodes = all_nodes(model)
        rotaries = [node for node in nodes if rotary.OPERATOR.describes(node)]
        if not rotaries or not attention.is_kept(self.job) or "attention" in self.job.skip:
            return PassResult()
        analysis, editor = analyse(model), DraftEditor(model)
        drafting = Drafting(self.job, analysis, OpenSizes(analysis), editor, operator_of, ())
        check, plans = RegionCheck(analysis, drafting.open_sizes), []
        refusals: dict[object, Refusal] = {}
        for node in nodes:
            if not attention.OPERATOR.describes(node) or Settings.of(node).rotary_width:
                continue
            for turned, shares in _ways(analysis, node, refusals):
                try:
                    draft, inputs = _draft(drafting, node, turned, shares=shares)
                    check.require(draft, node)
                except Refusal as refusal:
                    refusals.update({each.node: refusal for each in turned})
                    editor.discard()
                else:
                    editor.discard(but=draft.patch)
                    plans.append((draft, inputs, turned))
                    break
        written = [node for draft, *_ in plans for node in draft.patch.accept().nodes]
        stale = [node for draft, *_ in plans for node in answer_shapes(drafting, _whole(draft))]
        editor.finish()
        for draft, inputs, turned in plans:
            _rewire(draft.node, inputs, turned)
        replaced = [node for draft, *_ in plans for node in draft.region.nodes]
        remove_dead([*written, *stale, *replaced], editor.constants())
        taken = {each.node: draft.node for draft, _, turned in plans for each in turned}
        left = {x: refusals.get(x) or _obstacle(x) for x in rotaries if x.graph is not None}
        layers = {}
        for first, outcome in self.earlier.layers.items():
            if (why := left.get(self.earlier.follow(first)[0])) is not None:
                reason = Reason(why.code, name_of(why.at or first), why.message, _ADVICE)
                layers[first] = replace(outcome, report=replace(outcome.report, reason=reason))
        gone = {node: into for node, into in taken.items() if node not in left}
        return PassResult(bool(plans), layers=layers, replaced_by=gone)


def _ways(
    analysis: Analysis, node: ir.Node, refusals: dict[object, Refusal]
) -> Iterator[tuple[Sequence[Turned], bool]]:
    """The operands whose rotaries go inside, and whether one pair of tables serves them. The best first."""
    settings, found = Settings.of(node), list[Turned]()
    for index, value, heads in zip(In, operands(node), (settings.heads, settings.kv_heads), strict=False):
        try:
            if (each := turned_operand(analysis, value, heads, rotary.OPERATOR.describes)) is None:
                continue
            if _readers(value) != [(node, index)] or value.is_graph_output():
                raise needed_outside(each.node, value)
            pairing = _pairing(each)
            # A latent attention's keys are only the last features of a head.
            if (
                index is In.KEY
                and operand(node, In.EXPANSION)
                and pairing.width == length(each.axes.features)
            ):
                pairing = pairing._replace(width=-pairing.width)
            if index is In.KEY and [pairing] != [_pairing(query) for query in found]:
                raise Refusal("other-function", each.node, "its attention does not turn its queries so too")
            found.append(each)
        except Refusal as refusal:
            refusals[refusal.at] = refusal
    if len(found) > 1 and found[0].reading == found[1].reading:
        yield found, True
    yield from ((found[:count], False) for count in range(len(found), 0, -1))


def _pairing(turned: Turned) -> rotary.Pairing:
    """Within a whole head."""
    pairing, join = rotary.read(turned.node), turned.join
    if join is None or flat(join.result.view[join.axis]) != flat(turned.axes.features):
        return pairing
    is_whole = abs(pairing.width) == length(join.view[join.axis])
    for piece, width in ((0, abs(pairing.width)), (len(join.pieces) - 1, -abs(pairing.width))):
        if join.turned == piece and (is_whole or width == pairing.width):
            return pairing._replace(width=width)
    raise Refusal("other-function", turned.node, "it turns neither the first nor the last features of a head")


def _draft(
    drafting: Drafting, node: ir.Node, found: Sequence[Turned], *, shares: bool
) -> tuple[Draft, _Inputs]:
    """With the attention's new inputs. The draft's results are what the attention will make of those."""
    analysis = drafting.analysis
    nodes = (each for turned in found for each in turned.nodes)
    region = Region.of(analysis.dag, nodes, [turned.operand.value for turned in found])
    patch, sources = drafting.editor.at(node), [turned.x.value for turned in found]
    inputs: dict[In, ir.Value] = {}
    results, tables = [], list[ir.Value]()
    try:
        for index, turned in zip(In, found, strict=False):
            sizes = _sizes(analysis, patch, turned)
            inputs[index] = x = _unturned(analysis, sizes, turned)
            tables = tables if shares and tables else _tables(analysis, sizes, turned, x)
            first = In.COS if shares or index is In.KEY else In.QUERY_COS
            inputs |= {first: tables[0], In(first + 1): tables[1]}
            cos, sin = (patch.unsqueeze(table, [1]) for table in tables)
            x = arrange(sizes, x, turned.layout, turned.axes)
            y = rotary.emit(patch, x, cos, sin, _pairing(turned), broadcast=_broadcasts(found)).outputs[0]
            results.append(arrange(sizes, y, turned.axes, turned.operand.view))
    except Unavailable:
        raise Refusal("unknown-shape", node, "the sizes of its attention cannot be read before it") from None
    context = [each for turned in found for side in (*turned.tables, *turned.factors) for each in side.nodes]
    return Draft(region, patch, node, results, sources, "", True, context=context), inputs


def _sizes(analysis: Analysis, patch: Patch, turned: Turned) -> SizeWriter:
    """Where the batch and the tokens share an axis of x, only a Reshape after the rotary tells them apart."""
    shapes = [operands(node)[1] for node in turned.nodes if op_of(node) == "Reshape"]
    targets = [(shape, analysis.ordinary.fact(shape).items or ()) for shape in shapes]
    return SizeWriter(patch, [(turned.x.value, analysis.dims(turned.x.value) or ())], targets)


def _whole(draft: Draft) -> Draft:
    """With the attention in its region, so that the old operands are values inside."""
    return replace(draft, region=Region([*draft.region.nodes, draft.node], draft.node.outputs[:1]))


def _broadcasts(found: Sequence[Turned]) -> bool:
    return any(turned.node.attributes.get_int("broadcast", 0) for turned in found)


def _unturned(analysis: Analysis, sizes: SizeWriter, turned: Turned) -> ir.Value:
    patch, join, (value, view) = sizes.patch, turned.join, turned.x
    dtype, wanted = analysis.dtype(value), analysis.dtype(turned.operand.value)
    assert wanted is not None
    if join is not None and not join.undoes_a_cut:
        pieces = [patch.retype(x, analysis.dtype(x), wanted) for x in join.pieces]
        pieces[join.turned] = arrange(sizes, patch.retype(value, dtype, wanted), view, join.view)
        value, view, dtype = patch.op("Concat", *pieces, axis=join.axis), join.result.view, wanted
    value = patch.retype(arrange(sizes, value, view, turned.layout), dtype, wanted)
    for factor in (side.tensor for side in turned.factors):
        spread = arrange(sizes, *factor, turned.layout, broadcasts=True)
        value = patch.op("Mul", value, patch.retype(spread, analysis.dtype(factor.value), wanted))
    return value


def _tables(analysis: Analysis, sizes: SizeWriter, turned: Turned, x: ir.Value) -> list[ir.Value]:
    """[batch or 1, tokens or 1, entries]. A token that is not turned gets the angle 0."""
    patch, join = sizes.patch, turned.join
    tables = []
    for table, view in (side.tensor for side in turned.tables):
        if is_tangled(view):  # One row that serves all could not be cut into the batch and the tokens.
            table = patch.op("Expand", table, sizes.shape(map(length, view)))
        tables.append(arrange(sizes, table, view, turned.rows, broadcasts=True))
    if join is None or flat(join.result.view[join.axis]) == flat(turned.axes.features):
        return tables
    before, after = (
        reduce(lambda a, b: patch.op("Add", a, _length(analysis, patch, join, b)), pieces, patch.ints([0]))
        for pieces in (join.pieces[: join.turned], join.pieces[join.turned + 1 :])
    )
    own = patch.op("Sub", patch.size(x, len(turned.layout) - 2), patch.op("Add", before, after))
    rows, pads = sizes.shape([1, own, 1]), sizes.shape([0, before, 0, 0, after, 0])
    dtype = analysis.dtype(turned.tables[0].tensor.value)
    assert dtype is not None
    return [
        patch.op("Pad", patch.op("Expand", table, rows), pads, patch.scalar(fill, dtype))
        for table, fill in zip(tables, (1, 0), strict=True)
    ]


def _length(analysis: Analysis, patch: Patch, join: Join, piece: ir.Value) -> ir.Value:
    """Where it can, without reading the piece, which would then have to be cut."""
    dims, node = analysis.exact.fact(piece).dims, piece.producer()
    if dims and isinstance(size := dims[join.axis], int):
        return patch.ints([size])
    if join.undoes_a_cut and node and op_of(node) == "Split" and (lengths := operand(node, 1)):
        return patch.op("Gather", lengths, patch.ints([join.pieces.index(piece)]))
    return patch.size(piece, join.axis)


def _rewire(node: ir.Node, inputs: _Inputs, found: Sequence[Turned]) -> None:
    set_inputs(node, inputs)
    # A Shape that could not be answered would keep the rotary running.
    for each in (turned.node for turned in found if not _broadcasts([turned])):
        each.outputs[0].replace_all_uses_with(operands(each)[0])
    (width, interleaved), settings = _pairing(found[0]), Settings.of(node)
    broadcast = int(settings.broadcast or _broadcasts(found))
    settings = replace(settings, rotary_width=width, interleaved=interleaved, broadcast=broadcast)
    node.attributes.update({x.name: x for x in ir.convenience.convert_attributes(settings.attributes())})


def _readers(value: ir.Value) -> list[tuple[ir.Node, int]]:
    return [(node, index) for node, index in value.uses() if not reads_only_shape(node)]


def _obstacle(node: ir.Node) -> Refusal:
    """What a rotary's result meets on its way to an attention."""
    value = node.outputs[0]
    while len(readers := _readers(value)) == 1 and not value.is_graph_output():
        reader, index = readers[0]
        if op_of(reader) == "Concat" and any(x.is_graph_input() for x in operands(reader)):
            return Refusal("other-operator", reader, "it goes into a cache that lies outside the attention")
        if op_of(reader) in REARRANGES | REPEATS | COPIES | {"Concat"}:
            value = reader.outputs[0]
        elif attention.OPERATOR.describes(reader) and index in (In.QUERY, In.KEY):
            if Settings.of(reader).rotary_width:
                return Refusal("other-operator", node, "its attention has another rotary inside")
            return Refusal("unknown-shape", node, "the axes cannot be followed from it to its attention")
        else:
            return Refusal("other-operator", reader, f"{describe(reader)} reads its result")
    return needed_outside(node, value)
