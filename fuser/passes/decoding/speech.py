"""`--genai`: what Whisper's decoder needs so that onnxruntime-genai feeds it as it was meant to be fed.

genai gives it tokens, caches and the past's length, but no positions. On the CPU it reorders the caches of
beams only where it does not share them. It would tell their order in the input `cache_indirection`, but there
it leaves that uninitialised, so only its shape, [batch, beams, max_length], can be read. After the
first run, the length that it tells is the total less one, however many tokens are new.
"""

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.formats import SHARED_CACHE
from fuser.graph.editing import Editor, Patch, remove_dead
from fuser.passes.decoding.guards import refuse
from fuser.passes.decoding.lengths import PAST_LENGTH, past_length_input
from fuser.registry import interface_of
from matchers.interface.description import Interface
from matchers.interface.inputs import BEAMS, InputKind

INT64 = ir.DataType.INT64
NO_BEAMS = "with num_beams above 1, set past_present_share_buffer to false"
NO_PIECES = "give the whole prompt at once, and then one token at a time"


class CountPositions(Pass):
    """Positions count on from the past's length, which must be a required input for genai to feed it."""

    def run(self, model: ir.Model) -> PassResult:
        if not self.job.whisper or not (found := interface_of(model)).is_decoder:
            return PassResult()
        patch, tokens = Editor(model).at(model.graph[0]), found.of_kind(InputKind.TOKENS)[0].value
        if SHARED_CACHE in model.metadata_props:
            past = patch.cast(past_length_input(patch, is_optional=False), INT64)
            if (default := model.graph.initializers.pop(PAST_LENGTH, None)) is not None:
                default.const_value = None
        else:
            past = _capacity(patch, found)  # From this, the masks can be proved.
        counted = patch.op("Add", patch.count(patch.size(tokens, 1)), past)
        for each in found.of_kind(InputKind.POSITIONS):
            places = counted if each.rank == 1 else patch.op("Expand", counted, patch.op("Shape", tokens))
            each.value.replace_all_uses_with(patch.retype(places, INT64, each.dtype or INT64))
            model.graph.inputs.remove(each.value)
        remove_dead(patch.nodes)
        return PassResult(True)


class GuardBuffers(Pass):
    """On a shared buffer, beams or several tokens after a past would read a wrong past. Such a run fails."""

    def run(self, model: ir.Model) -> PassResult:
        inputs = {value.name: value for value in model.graph.inputs}
        if not self.job.whisper or BEAMS in inputs or PAST_LENGTH not in inputs:
            return PassResult()
        found, length, beams = interface_of(model), inputs[PAST_LENGTH], ir.Value(name=BEAMS)
        beams.dtype, beams.shape = ir.DataType.INT32, ir.Shape(["sounds", "num_beams", "max_length"])
        model.graph.inputs.append(beams)
        patch = Editor(model).at(model.graph[0])
        past, tokens = patch.cast(length, INT64), found.of_kind(InputKind.TOKENS)[0].value
        spare, one = patch.op("Sub", _capacity(patch, found), past), patch.ints([1])
        several = patch.cast(patch.op("Greater", patch.size(tokens, 1), one), INT64)
        faults = {
            NO_BEAMS: patch.op("Sub", patch.size(beams, 1), one),
            NO_PIECES: patch.op("Mul", past, several),
        }
        refuse(patch, length, {name: patch.op("Mul", spare, fault) for name, fault in faults.items()})
        return PassResult(True)


def _capacity(patch: Patch, found: Interface) -> ir.Value:
    return patch.size(next(state.past for state in found.states if state.is_cache), 2)
