"""`--shared-cache`: past and present may be one buffer, into which the new keys and values are written.

The buffer's length is then a capacity, and whatever read the past's length from the cache's shape reads it
from another input instead. A static cache is such a buffer already. The states of convolutions and
recurrences keep their size, and states.py sees to them.
"""

from collections.abc import Sequence

import onnx_ir as ir

from fuser.contracts.backend import CannotShare
from fuser.contracts.outcomes import Cache, PassResult
from fuser.contracts.passes import Pass
from fuser.formats import SHARED_CACHE
from fuser.graph.editing import Editor, data_type, set_inputs
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In
from fuser.operators.layer import FLOAT
from fuser.passes.decoding import buffers
from fuser.passes.decoding.attentions import lengths_of
from fuser.passes.decoding.caches import Route, grows, route_of, writers_of
from fuser.passes.decoding.lengths import LengthSource
from fuser.passes.decoding.padding import fit_inputs, fit_to_padding
from fuser.passes.decoding.states import declare_states
from fuser.registry import analyse, interface_of
from fuser.results.report import Caution
from matchers.graph.ops import describe, operand
from matchers.graph.scopes import all_nodes
from matchers.interface.description import Interface
from matchers.layers.analysis import Analysis


class ShareCache(Pass):
    def run(self, model: ir.Model) -> PassResult:
        job, backend = self.job, self.job.backend.caches
        ours = [x for x in all_nodes(model) if attention.OPERATOR.describes(x) and operand(x, In.PAST_KEY)]
        notes = [*backend.notes_on_shared([node for node in ours if lengths_of(node)])]
        if not job.shared_cache and not ours:
            return PassResult()
        analysis, interface = analyse(model), interface_of(model)
        is_float32 = all(
            analysis.dtype(node.inputs[In.PAST_KEY] or node.outputs[0]) == FLOAT for node in ours
        )
        if not job.shared_cache:
            return PassResult(notes=notes, cache=Cache(is_float32, self._could_share(analysis, interface)))
        try:
            routes = self._routes(interface)
            writers = writers_of(routes)
            reason = job.cache_type and self._why_not_converted(writers)
            done = self.step_back("cache_type", reason) if reason else PassResult()
            attentions = [node for node in writers if grows(node) or lengths_of(node)]
            for node in (node for node in writers if node not in attentions):
                backend.check_static(node)
            source = self._prepare(analysis, interface, list(filter(grows, writers)))
        except CannotShare as error:
            return PassResult(notes=notes).then(self.step_back("shared_cache", error.reason))
        job = job.without(done.left_out)
        cache_type, sizes = job.cache_type, [buffers.head_size_of(x) if job.cache_type else 0 for x in routes]
        # genai gives all caches one type.
        if cache_type == "int8" and (reason := next(filter(None, map(buffers.why_not_int8, routes)), None)):
            cache_type = "float16"
            notes.append(Caution(f"the cache is float16, and not int8, as {reason}"))
        notes += filter(None, [source.note if source and not job.whisper else None])
        masked = [*attentions, *buffers.borrowers_of(routes)]
        if job.genai and (attentions or not routes):
            notes += fit_to_padding(analysis, interface, masked, source)
        if source is not None:
            self._share(analyse(model) if job.genai else analysis, [x for x in routes if x.grows], source)
        editor = Editor(model)
        for route, size in zip(routes, sizes, strict=True):
            if cache_type is not None:
                buffers.convert(editor, route, data_type(cache_type), size)
            buffers.write_outputs_directly(editor, route)
        if job.genai:
            fit_inputs(model, interface)
            declare_states(model, interface_of(model) if cache_type == "int8" else interface)
        model.metadata_props[SHARED_CACHE] = "1"
        notes += backend.sharing_notes if attentions else ()
        return done.then(PassResult(True, notes, cache=Cache(is_float32, False) if ours else None))

    def _why_not_converted(self, writers: Sequence[ir.Node]) -> str | None:
        if not self.job.backend.caches.converts_caches:
            return "only the attention of --target fuser converts its cache"
        others = (node for node in writers if not attention.OPERATOR.describes(node))
        return next((f"{describe(node)} stays, and keeps its cache's type" for node in others), None)

    def _prepare(
        self, analysis: Analysis, interface: Interface, growing: Sequence[ir.Node]
    ) -> LengthSource | None:
        """The last step that may raise CannotShare, and the first that may change the model."""
        if not growing:
            return None
        model = analysis.dag.model
        source = LengthSource.of(analysis, interface, growing, genai=self.job.genai)
        if "shared_cache" in self.job.implied and source.adds_input(model) and model.ir_version < 4:
            raise CannotShare("it needs a new input, which cannot be optional below IR version 4")
        self.job.backend.caches.prepare_sharing(analysis, source.mask, growing)
        return source

    def _routes(self, interface: Interface) -> list[Route]:
        """Raises CannotShare, with the cause of an attention that is not fused if there is one."""
        try:
            routes = [route_of(state, interface.flow) for state in interface.states if state.is_cache]
            if routes or interface.mixing_states:
                return routes
        except CannotShare as error:
            reports = (each.report for each in self.earlier.layers.values())
            left = ((x.node, x.reason.message) for x in reports if x.kind == "attention" and x.reason)
            for node, why in left:
                raise CannotShare(f"{error.reason}; the attention at {node!r} is left, as {why}") from None
            raise
        raise CannotShare("no attention of the model has a cache that it takes and returns")

    def _could_share(self, analysis: Analysis, interface: Interface) -> bool:
        """All that can be told without changing the model."""
        try:
            growing = list(filter(grows, writers_of(self._routes(interface))))
            if not growing:
                return False
            LengthSource.of(analysis, interface, growing)
        except CannotShare:
            return False
        return all(self.job.backend.caches.could_share(analysis, node) for node in growing)

    def _share(self, analysis: Analysis, routes: Sequence[Route], source: LengthSource) -> None:
        editor, backend = Editor(analysis.dag.model), self.job.backend.caches
        measures = [(route, reader) for route in routes for reader in buffers.measures_of(route)]
        keeps_inputs = self.job.keeps_inputs or "shared_cache" in self.job.implied
        own_length = (routes[0].past, routes[0].axis) if keeps_inputs else None
        lengths = source.write(editor.at(editor.model.graph[0]), own_length)
        for route, reader in measures:
            buffers.answer(editor, route, reader, lengths)
        for node in writers_of(routes):
            set_inputs(node, {In.PAST_LENGTHS: lengths.past, In.TOTAL_LENGTH: lengths.total})
            backend.check_shared(analysis, node)
        borrowers = buffers.borrowers_of(routes) if backend.lends_caches else []
        for route in routes:
            buffers.cut_for_readers(editor, route, lengths.total, but=borrowers)
            buffers.start_in_the_buffer(editor, route, lengths)
        for node in borrowers:
            buffers.lend(editor.at(node), node, lengths.total)
