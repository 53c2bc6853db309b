"""The options that were not given and would make the model faster or smaller, and what they cost.

No gain is estimated: `bench` measures that. The profiles' costs say only which of two kernels is the faster.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace

from fuser.accounting.ledger import LedgerEntry
from fuser.backends import backend_for
from fuser.contracts.outcomes import PassResult, WeightOutcome
from fuser.contracts.passes import Job
from fuser.contracts.weights import WeightBackend
from fuser.formats import BLOCK, LAST_LOGITS
from fuser.passes.integers import opens_integers
from fuser.quantize.quantizing import bits_for
from fuser.quantize.sparing import quantizable
from fuser.registry import interface_of
from fuser.report.phrases import counted, size
from fuser.results.report import Storage, Suggestion
from fuser.targets import Form, load_profile
from matchers.graph.dag import Dag
from matchers.weights.activation_codes import pair_of
from matchers.weights.integer_products import integer_parts, may_round

# The costs are too rough to warn of a smaller ratio.
_SLOWER = 1.2
_MUCH = 0.2
"""Of a model's bytes."""
# What a quantized element stores beside its code: its block's scale, and its zero point.
_BESIDE_A_CODE = {8: 3 / 32, 4: 3.5 / 32}
_EVERY_RUN, _LONG_CONTEXT = "every run", "each token of a long context"
_CAVEATS = {
    "--target fuser": "the model then needs onnx-fuser's library",
    "--accuracy int16": "rounds the activations to 16 bits: nearly exact",
    "--accuracy int8": "rounds the activations to 8 bits",
    "--freeze-initializers": "a caller can no longer override the weights",
    "--shared-cache": "you bind one buffer as past and present",
    "--cache-type float16": "the cache's inputs become float16",
    "--skip-padding": "gives zeros at padded positions",
    "--last-logits": "gives the last position's logits only",
}


@dataclass(frozen=True)
class _Kernels:
    """A target and an accuracy, and the options that would choose them."""

    backend: WeightBackend
    accuracy: str
    options: tuple[str, ...] = ()

    def cost(self, form: Form) -> float:
        """The time at one row. It is infinite for a form that these kernels do not take."""
        profile, form = self.backend.profile, replace(form, accuracy=self.accuracy)
        return math.inf if profile.rejects(form) else profile.cost(form)

    def beat_float(self, form: Form, padding: float = 1.0) -> bool:
        cost = self.cost(form) * padding
        return self.backend.beats_float(replace(form, accuracy=self.accuracy), cost, padding)


class Advisor:
    """Gives the suggestions and the notes for one finished model."""

    def __init__(self, dag: Dag, job: Job, done: PassResult, entries: Sequence[LedgerEntry]) -> None:
        self._dag, self._job, self._done = dag, job, done
        self._products = [each for each in done.weights if "Gather" not in each.report.consumer]
        self._attentions = [each.report for each in done.layers.values() if each.report.kind == "attention"]
        widths = dict(sorted((id(x.tensor), bits_for(x.kind, "int4")) for x in quantizable(done.floats)))
        # The matrices that `--quantize` would take, each with the bits that int4 would give it.
        self._floats = [
            (entry, widths[id(entry.tensor)])
            for entry in entries
            if entry.kind in ("float", "in_operators") and id(entry.tensor) in widths
        ]
        self._widths = (8, 4) if any(bits == 4 for _, bits in self._floats) else (8,)
        self._now = _Kernels(job.backend.weights, job.accuracy or "exact")
        self._others = list(_other_kernels(self._now)) if job.backend.weights.is_timed else []

    def suggestions(self) -> tuple[Suggestion, ...]:
        found = [*self._for_integers(), *self._for_kernels(), *self._for_floats(), *self._for_decoders()]
        found = [each for n, each in enumerate(found) if all(x.options != each.options for x in found[:n])]
        if self._done.could_skip_padding:
            found.append(_suggestion(["--skip-padding"], "a padded batch"))
        if any(_reason(each) == "overridable" for each in self._products):
            found.insert(0, _suggestion(["--freeze-initializers"], _EVERY_RUN))
        if self._now.backend.is_timed:
            return tuple(found)
        return tuple(replace(each, caveat=f"{each.caveat}; not timed on this target") for each in found)

    def _for_integers(self) -> Iterator[Suggestion]:
        """Without `--accuracy`, a dynamically or statically quantized model keeps its products."""
        dag = self._dag
        if opens_integers(self._job) or not self._now.backend.is_timed or not may_round(dag.model):
            return
        # A weight between pairs has been fused by now, and the pairs are still there.
        is_fused = any(each.form for each in self._products)
        if integer_parts(dag).count or (is_fused and any(pair_of(dag, node) for node in dag.graph)):
            target = ["--target fuser"] * (not self._job.backend.layers.opens_integers)
            own = {"--accuracy int8": "replaces the model's own rounding of activations by a finer one"}
            caveats = {option: _CAVEATS[option] for option in target} | own
            yield _suggestion((), _EVERY_RUN, caveats)

    def _for_kernels(self) -> Iterator[Suggestion]:
        """Each single option under which an attention, or a product that is or was low-bit, runs faster."""
        expanded = [each for each in self._products if _is_expanded(each)]
        forms = {each.form for each in self._products if each.form and not _is_expanded(each)}
        has_attention = any(each.status != "left" for each in self._attentions)
        recovering = self._recovering()
        for kernels in (each for each in self._others if len(each.options) == 1):
            is_other_target = kernels.backend is not self._now.backend
            faster = [x for x in forms if kernels.cost(x) < replace(self._now, accuracy=x.accuracy).cost(x)]
            if kernels in recovering or (is_other_target and (expanded or has_attention)):
                yield _suggestion(kernels.options, _EVERY_RUN)
            elif workload := self._workload(kernels, faster):
                yield _suggestion(kernels.options, workload)

    def _for_floats(self) -> Iterator[Suggestion]:
        """A table in which a run only looks rows up gets smaller, and no faster."""
        readers = (node for entry, _ in self._floats for node in entry.readers.values())
        if self._job.quantizes or all(node.op_type == "Gather" for node in readers):
            return
        for bits in self._widths:
            form = Form("matmul", bits, BLOCK, "float32", "packed" if bits == 4 else "none")
            loss = f"{size(self._float_bytes())} of floats become about {self._size_in(bits)}, at some loss"
            # Fewer bits alone gain nothing where exact low-bit products are as slow as float ones.
            # Rounded activations are then the first remedy, since the model stays on its target.
            for kernels in sorted(
                [self._now, *self._others], key=lambda x: x.backend is not self._now.backend
            ):
                if workload := self._workload(kernels, [form]) if kernels.backend.is_timed else _EVERY_RUN:
                    yield _suggestion(kernels.options, workload, {f"--quantize int{bits}": loss})
                    break

    def _for_decoders(self) -> Iterator[Suggestion]:
        job, cache = self._job, self._done.cache
        if cache and cache.can_share and job.backend.weights.is_timed:
            yield _suggestion(["--shared-cache"], _LONG_CONTEXT)
        can_convert = job.backend.caches.converts_caches and job.shared_cache and not job.cache_type
        if cache and cache.is_float32 and can_convert:
            yield _suggestion(["--cache-type float16"], _LONG_CONTEXT)
        if _has_all_logits(self._dag):
            yield _suggestion(["--last-logits"], "a prompt")

    def _workload(self, kernels: _Kernels, forms: Sequence[Form]) -> str | None:
        """The runs in which those kernels beat a float product, on one of these forms."""
        if any(map(kernels.beat_float, forms)):
            return _EVERY_RUN
        if all(kernels.cost(form) >= 1 for form in forms):
            return None
        if self._done.cache:
            return "each token"
        # An attention without a cache is an encoder's, which takes many tokens at once.
        return None if self._attentions else "a run of few rows"

    def _recovering(self) -> list[_Kernels]:
        """Those under which a float matrix of low-bit values would go back to that form."""
        products = {
            each.folded for each in self._done.floats if each.folded and each.folded[0].op == "matmul"
        }
        return [kernels for kernels in self._others if any(kernels.beat_float(*each) for each in products)]

    def slower_note(self) -> Iterator[str]:
        """Where onnxruntime would have run the original's weights faster than it runs the fused ones."""
        before = after = 0.0
        for each in self._products:
            if each.cost and each.cost_before:
                elements = (each.report.k or 1) * (each.report.n or 1)
                before += elements * each.cost_before
                after += elements * each.cost
        if self._now.backend.is_timed and after > _SLOWER * before:
            remedy = " or ".join(each.options for each in self._for_kernels())
            yield (
                "for one token, the fused products will be slower than the original's, which onnxruntime "
                "runs with int8 activations or as float weights" + (remedy and f"; for speed, use {remedy}")
            )

    def folded_note(self) -> Iterator[str]:
        """Which options would recover the folded weights that stay float for speed."""
        if count := len({id(each.tensor) for each in self._done.floats if each.folded}):
            choices = [each.options for each in self._recovering()]
            fewest = " or ".join(" ".join(each) for each in choices if len(each) == len(choices[0]))
            remedy = f"{fewest} would gain speed and size" if fewest else "--quantize int8 would gain size"
            yield (
                f"{counted(count, 'float weight')} with low-bit values stayed float, which is faster on "
                f"this target and accuracy; {remedy}, with the same values"
            )

    def float_note(self, stored: Storage, *, all_float: bool) -> Iterator[str]:
        """What `--quantize` would do, for a float model and for one that is float in large part."""
        if self._job.quantizes or not (all_float or self._float_bytes() > _MUCH * sum(astuple(stored))):
            return
        start = "the weights are float, and stay exactly as they are; " * all_float
        if not self._floats:
            yield f"{start}--quantize would take none: it is for the large matrices of products and Gathers"
            return
        sizes = ", or ".join(f"{self._size_in(bits)} by --quantize int{bits}" for bits in self._widths)
        yield f"{start}{size(self._float_bytes())} of floats could shrink, at some loss, to about {sizes}"

    def _float_bytes(self) -> int:
        return sum(entry.tensor.nbytes for entry, _ in self._floats)

    def _size_in(self, bits: int) -> str:
        widths = [(entry.tensor.size, max(bits, least)) for entry, least in self._floats]
        return size(round(sum(count * (width / 8 + _BESIDE_A_CODE[width]) for count, width in widths)))


def _other_kernels(now: _Kernels) -> Iterator[_Kernels]:
    """Our own kernels and rounded activations, each alone and then together."""
    ours, usual = backend_for(load_profile("fuser")).weights, Form("matmul", 4, BLOCK, "float32", "none")
    target = _Kernels(ours, now.accuracy, ("--target fuser",))
    is_faster = target.cost(usual) < now.cost(usual)
    if is_faster:
        yield target
    if now.accuracy == "int8":
        return
    for accuracy in ("int16", "int8"):
        if accuracy != now.accuracy and accuracy in now.backend.profile.accuracies:
            yield _Kernels(now.backend, accuracy, (f"--accuracy {accuracy}",))
    if is_faster:
        yield _Kernels(ours, "int8", ("--target fuser", "--accuracy int8"))


def _suggestion(options: Sequence[str], workload: str, first: dict[str, str] | None = None) -> Suggestion:
    caveats = (first or {}) | {option: _CAVEATS[option] for option in options}
    return Suggestion(" ".join(caveats), None, workload, "; ".join(caveats.values()))


def _reason(outcome: WeightOutcome) -> str | None:
    return outcome.report.reason.code if outcome.report.reason else None


def _is_expanded(product: WeightOutcome) -> bool:
    """Whether it is a codebook, from which the target makes a float matrix on every run, at any accuracy."""
    return _reason(product) == "codebook" or any(node.op_type == "MatMulBnb4" for node in product.nodes)


def _has_all_logits(dag: Dag) -> bool:
    if LAST_LOGITS in dag.model.metadata_props or dag.opset < 10 or len(dag.model.graph.outputs) < 2:
        return False
    found = interface_of(dag.model)
    shape = dag.shape(found.logits) if found.is_decoder and found.logits is not None else None
    return shape is not None and len(shape) == 3 and shape[1] != 1
