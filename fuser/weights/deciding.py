"""Decides for every weight of a model, on several threads. A thread writes to nothing but the spool."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import TypeVar

import onnx_ir as ir

from fuser.contracts.outcomes import Quantization
from fuser.contracts.passes import Job, Stage
from fuser.kernels.native import usable_cores
from fuser.operators.lowbit.packed import Packed
from fuser.weights.fitting.fitter import Fitter
from fuser.weights.planning import Decision, Planner, Verdict
from fuser.weights.sources import ChainSource, FloatSource, NodeSource, left_unread
from matchers.graph.constants import origin
from matchers.graph.dag import CODE_TYPES
from matchers.weights.consumers.use import OUTPUT, Site, Use
from matchers.weights.inputs import Samples
from matchers.weights.routes import dequantized_rows
from matchers.weights.sites import WeightSites, tensor_bytes

Reader = Site | Packed
T = TypeVar("T")
R = TypeVar("R")

# Each thread holds one weight's codes, and numpy leaves the interpreter lock too seldom to feed more.
MOST_THREADS = 4
# Below this many stored bytes a weight is all interpreter time, which threads only fight over.
_THREADED_BYTES = 1 << 16


def for_each_tensor(
    work: Callable[[T], Sequence[R]], readers: Mapping[ir.Value, T], job: Job, stage: Stage
) -> list[R]:
    """Works on the readers of each stored tensor together."""
    # The largest first: the output head would otherwise run alone at the end.
    tensors = sorted(readers, key=tensor_bytes, reverse=True)
    is_large = bool(tensors) and tensor_bytes(tensors[0]) >= _THREADED_BYTES
    with ThreadPoolExecutor(min(usable_cores(), MOST_THREADS) if is_large else 1) as pool:
        futures = [pool.submit(work, readers[tensor]) for tensor in tensors]
        try:
            for done, future in enumerate(as_completed(futures), 1):
                future.result()
                job.advance(stage, done, len(futures))
        finally:
            pool.shutdown(cancel_futures=True)
    return [result for future in futures for result in future.result()]


@dataclass(frozen=True)
class Decider:
    job: Job
    sites: WeightSites
    quantization: Quantization | None

    @property
    def _reads_floats(self) -> bool:
        return "recover" not in self.job.skip or self.quantization is not None

    def decide_all(self, existing: Sequence[Sequence[Packed]]) -> list[Verdict]:
        """The readers of one stored tensor are decided together, so that they can share its packing."""
        sites = self.sites
        readers: defaultdict[ir.Value, list[Reader]] = defaultdict(list)
        for weights in existing:
            readers[origin(weights[0].b)] += weights
        for tensor, group in sites.by_tensor(floats=self._reads_floats).items():
            readers[tensor] += group
        too_deep = (site for site in sites.sites if site in sites.too_deep)
        unread = [left_unread(sites.dag, site, sites.largest_leaf(site)) for site in too_deep]
        return [*unread, *for_each_tensor(self._decide, readers, self.job, "fusing")]

    def _decide(self, readers: Sequence[Reader]) -> list[Verdict]:
        """Whether one reader's choice stores the weight twice shows only once all have chosen."""
        verdicts, repeated = self._attempt(readers, set(), force=False)
        decisions = [each for each in verdicts if isinstance(each, Decision)]
        written = [each.plan for each in decisions if each.plan and each.plan.proof]
        scaled = bool(repeated) and any(plan.epilogue.scale is not None for plan in written)
        # If one output or node leaves the stored tensor, all must, or it would stay too.
        split = bool(written) and any(each.keeps for each in decisions)
        return self._attempt(readers, repeated, force=split)[0] if scaled or split else verdicts

    def _attempt(
        self, readers: Sequence[Reader], unscaled: Set[bytes], *, force: bool
    ) -> tuple[list[Verdict], Set[bytes]]:
        job, tied = self.job, any(map(_is_lookup, readers))
        shared = len({reader.node if isinstance(reader, Packed) else reader for reader in readers}) > 1
        splits = self.sites.kinds.of_experts.isdisjoint(reader.node for reader in readers)
        fitter = Fitter(job.backend.weights, job.spool, shared, tied, unscaled, splits)
        # Products choose the packing, since their speed depends on it. A tied embedding follows.
        planner = Planner(job, self.sites.dag, self.sites.kinds, fitter, force)
        verdicts = self._verdicts(planner, sorted(readers, key=_is_lookup))
        return [verdict for verdict in verdicts if verdict is not None], fitter.repeated()

    def _verdicts(self, planner: Planner, readers: Sequence[Reader]) -> Iterator[Verdict | None]:
        previous = None
        for reader in readers:
            if isinstance(reader, Packed):
                yield planner.decide(NodeSource(self.sites.dag, self.job.backend.weights, reader))
                continue
            for source in self._sources(reader):
                if previous is not None and previous is not source.cone:
                    source.cone.continue_from(previous)
                previous = source.cone
                if (verdict := planner.decide(source)) is not None:
                    yield verdict
                    break

    def _sources(self, site: Site) -> Iterator[ChainSource | FloatSource]:
        """What the site may be. The first that turns out to hold a weight counts."""
        dag, profile = self.sites.dag, self.job.profile
        holds_codes = site.is_lookup and dag.dtype(site.weight) in CODE_TYPES
        if holds_codes and (rows := dequantized_rows(dag, site.node, self.sites.routes)):
            if rows.stack is not site.weight:
                return  # These are the zero points of other codes.
            last = Site(rows.value.producer() or site.node, OUTPUT, rows.stack, is_consumer=True, route=rows)
            use = Use("gather", rows.indices, (0,), (1,), column_axis=None, rank=rows.rank)
            yield ChainSource(last, last.cone(dag, Samples(0)), profile, use)
        cone = site.cone(dag, Samples(0))
        if not site.is_float:
            yield ChainSource(site, cone, profile)
        if site.is_consumer and dag.is_stored(site.weight) and self._reads_floats:
            is_kept = self.job.kept.pattern_for(site.node, [*cone.nodes, *cone.leaves])
            recover = "recover" not in self.job.skip and not is_kept
            yield FloatSource(site, cone, self.sites.kinds, self.quantization, recover=recover)


def _is_lookup(reader: Reader) -> bool:
    return reader.is_lookup if isinstance(reader, Site) else reader.form.op == "gather"
