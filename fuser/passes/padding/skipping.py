"""The pass of `--skip-padding`."""

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Job, Pass
from fuser.graph.padding import SKIPS_PADDING, SkippedPadding
from fuser.layers.attention import operator as attention
from fuser.passes.padding.packing import Packer
from fuser.passes.padding.reach import Leak, Reach
from fuser.registry import analyse, interface_of
from fuser.report.phrases import counted
from fuser.results.report import Caution
from matchers.interface.description import Interface
from matchers.interface.inputs import Input, InputKind
from matchers.layers.analysis import Analysis
from matchers.masks.padding import Padding
from matchers.shapes.sizes import Size

_OPSET = 11
"""From which there are GatherND and ScatterND."""


class SkipPadding(Pass):
    def run(self, model: ir.Model) -> PassResult:
        if SKIPS_PADDING in model.metadata_props:
            return PassResult()
        if not self.job.skip_padding:
            return PassResult(could_skip_padding=_could_skip(model, self.job))
        try:
            reach = _reach(model, self.job)
        except Leak as leak:
            return self.step_back("skip_padding", str(leak))
        spreads = {y.name or "": reach.spreads[y] for y in model.graph.outputs if y in reach.spreads}
        mark = SkippedPadding(
            reach.padding.mask.name or "",
            reach.padding.shown,
            {name: (x.batch and x.batch.axis, [y.axis for y in x.tokens]) for name, x in spreads.items()},
            [] if reach.ends_are_exact else sorted(reach.ends),
        )
        notes = _notes(reach, mark)
        Packer(model, reach).pack()
        model.metadata_props[SKIPS_PADDING] = mark.text()
        return PassResult(True, notes=notes)


def _could_skip(model: ir.Model, job: Job) -> bool:
    nodes = [node for node in model.graph if attention.OPERATOR.describes(node)]
    if len(model.graph.inputs) < 2 or not nodes or any(len(node.outputs) > 1 for node in nodes):
        return False
    try:
        return bool(_reach(model, job).masks)
    except Leak:
        return False


def padding_mask(model: ir.Model, interface: Interface) -> Input:
    """Raises a Leak if the inputs and outputs alone show that no padding can be skipped."""
    if interface.is_decoder:
        raise Leak("the model is a decoder, whose states hold the padded positions too")
    masks = [x for x in interface.of_kind(InputKind.MASK) if x.rank == 2 and x.masking.hidden in (0, 1)]
    if not masks:
        raise Leak(
            "the model takes no mask of [batch, tokens] with 1 and 0, which would tell what is padding"
        )
    if model.opset_imports.get("", 0) < _OPSET:
        raise Leak(f"the model's opset is below {_OPSET}")
    return interface.mask if interface.mask in masks else masks[0]


def _reach(model: ir.Model, job: Job) -> Reach:
    interface = interface_of(model)
    mask, analysis = padding_mask(model, interface), analyse(model)
    padding = Padding(
        analysis.ordinary, mask.value, int(mask.masking.shown), _lead(analysis, interface, mask)
    )
    reach = Reach(analysis, padding, packs_attention=attention.is_kept(job))
    if not reach.packed:
        raise Leak(f"no product or norm reads rows of the shape of {mask.name!r}")
    for output in (y for y in model.graph.outputs if y in reach.spreads):
        if not reach.is_whole(output, reach.spreads[output]):
            raise Leak(
                f"the tokens of the output {output.name!r} share an axis, so its padding is hard to find"
            )
    return reach


def _lead(analysis: Analysis, interface: Interface, mask: Input) -> tuple[Size, Size]:
    """The batch and the tokens. A graph that picks from its mask does not force it to have their sizes."""
    own = analysis.dims(mask.value) or ()
    others = (analysis.dims(x.value) or () for x in interface.inputs if x.kind is not InputKind.MASK)
    leads = [dims[:2] for dims in others if len(dims) > 1]
    if own not in leads and (tokens := interface.of_kind(InputKind.TOKENS)) and tokens[0].rank == 2:
        own = analysis.dims(tokens[0].value) or own
    return own[0], own[1]


def _notes(reach: Reach, mark: SkippedPadding) -> list[str]:
    names = list(mark.outputs)
    names = names if len(names) <= 3 else [f"{names[0]} and {len(names) - 1} other outputs"]
    zeros = f"; {', '.join(names)} will hold zeros there" * bool(names)
    skips = f"{counted(len(reach.packed), 'node')} skip the tokens that {mark.mask} marks as padding"
    notes: list[str] = [Caution(skips + zeros) if zeros else skips]
    if whole := len(reach.masks.keys() - reach.packed.keys()):
        notes.append(
            f"{counted(whole, 'attention')} will still run over the padding, which --target fuser may spare"
        )
    if mark.ends:
        which = " or ".join("last" if end else "first" for end in mark.ends)
        notes.append(
            Caution(
                f"the model reads the {which} position; where that is padding, the original may compute "
                "it from other padding, and the result does not"
            )
        )
    return notes
