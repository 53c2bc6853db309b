"""Gives an encoder's padding mask to the attentions over its tokens.

mobius hands BERT's mask to Attention as it is, which reads it as [queries, keys]. T5's and BART's it drops.
"""

from collections.abc import Collection

import onnx_ir as ir

from fuser.graph.editing import Editor, set_inputs
from matchers.graph.ops import op_of, operand, operands

MASK, ENCODER_MASK = "attention_mask", "encoder_attention_mask"
_MASK_SLOT = 3
_LOWEST = float(ir.DataType.FLOAT.min)


def mask_encoder(model: ir.Model) -> None:
    inputs = {value.name: value for value in model.graph.inputs}
    if "input_ids" not in inputs:
        return
    given = inputs.get(MASK)
    if given is None or all(op_of(node) == "Attention" for node, _ in given.uses()):
        attentions = [node for node in model.graph if op_of(node) == "Attention"]
        _hide_padding(model, attentions, given or _new_mask(model, MASK, inputs["input_ids"]))


def mask_decoder(model: ir.Model) -> None:
    """Its attentions whose keys come from the encoder's output alone."""
    inputs = {value.name: value for value in model.graph.inputs}
    if ENCODER_MASK not in inputs:
        states = inputs["encoder_hidden_states"]
        own = _reached([value for value in inputs.values() if value is not states])
        attentions = [x for x in model.graph if op_of(x) == "Attention" and operands(x)[1] not in own]
        _hide_padding(model, attentions, _new_mask(model, ENCODER_MASK, states))


def _reached(starts: Collection[ir.Value]) -> set[ir.Value]:
    found, pending = set(starts), list(starts)
    while pending:
        new = {y for node in pending.pop().consumers() for y in node.outputs} - found
        found |= new
        pending += new
    return found


def _new_mask(model: ir.Model, name: str, like: ir.Value) -> ir.Value:
    mask = ir.val(name, ir.DataType.INT64, ir.Shape((like.shape or (None, None))[:2]))
    model.graph.inputs.append(mask)
    return mask


def _hide_padding(model: ir.Model, attentions: Collection[ir.Node], mask: ir.Value) -> None:
    """onnxruntime's Attention wants a row for each query. A bias that the attention has already is kept."""
    editor, masks = Editor(model), dict[ir.Value | None, ir.Value]()
    for node in attentions:
        bias = None if (given := operand(node, _MASK_SLOT)) is mask else given
        if bias not in masks:
            patch, queries = editor.at(node), operands(node)[0]
            shown = patch.cast(patch.unsqueeze(mask, [1, 2]), ir.DataType.BOOL)
            if bias is None:
                shape = patch.op("Concat", patch.size(queries, 1), patch.ints([1]), axis=0)
                masks[bias] = patch.op("Expand", shown, shape)
            else:
                hidden = patch.op("Where", shown, patch.scalar(0), patch.scalar(_LOWEST))
                masks[bias] = patch.op("Add", bias, hidden)
        set_inputs(node, {_MASK_SLOT: masks[bias]})
