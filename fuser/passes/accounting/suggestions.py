"""The options that were not given and would make the model faster, and a note if it has become slower."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import reduce
from itertools import combinations
from typing import Any

from fuser.passes.accounting.timing import Estimator, Run, Setup, recovery
from fuser.passes.accounting.workload import TOKENS, Workload
from fuser.passes.base import Job
from fuser.report.phrases import counted, size
from fuser.results.account import Storage, Suggestion
from fuser.targets import Profile, load_profile
from fuser.weights.costs import is_timed

# The estimates are rough. Under these ratios a line would be noise.
_GAIN, _LOSS = 1.08, 1.2
_MUCH = 0.2
"""Of a model's bytes."""
_DEEP, _PROMPT = Run("each token after 2,048", depth=2048), Run("a prompt of 512", tokens=512)
# What a quantized element stores beside its code: its block's scale, and its zero point.
_BESIDE_A_CODE = {8: 3 / 32, 4: 3.5 / 32}


@dataclass(frozen=True)
class _Option:
    words: str
    changes: dict[str, Any]
    caveat: str
    run: Run | None = None
    """Where it helps, if not in every run."""

    def on(self, setup: Setup) -> Setup:
        return replace(setup, **self.changes)


_INT8 = _Option("--accuracy int8", {"accuracy": "int8"}, "rounds the activations to 8 bits")
_INT16 = _Option("--accuracy int16", {"accuracy": "int16"}, "rounds the activations to 16 bits: nearly exact")
_FREEZE = _Option("--freeze-initializers", {"freeze": True}, "a caller can no longer override the weights")
_SHARED = _Option("--shared-cache", {"shared_cache": True}, "you bind one buffer as past and present", _DEEP)
_HALF = _Option("--cache-type float16", {"half_cache": True}, "the cache's inputs become float16", _DEEP)
_LAST = _Option("--last-logits", {"last_logits": True}, "gives the last position's logits only", _PROMPT)


def suggestions(work: Workload, job: Job) -> list[Suggestion]:
    """The largest gain in an ordinary run first, then those for special runs, then all of them together."""
    now = Setup(
        job.profile, job.accuracy, None, False, job.shared_cache, bool(job.cache_type), job.last_logits
    )
    if work.cache is not None and work.cache.is_shared:
        now = replace(now, shared_cache=True)
    if not work.products:
        return []
    usual, estimator = _usual_run(work), Estimator(work, now)
    options = list(_options(work, job, now))
    if not is_timed(job.profile):
        plain = [each for each in options if each.changes.keys() & {"quantize", "freeze", "last_logits"}]
        return [Suggestion(each.words, None, (each.run or usual).name, each.caveat) for each in plain]

    def gain(chosen: Sequence[_Option], base: Sequence[_Option] = (), run: Run | None = None) -> float:
        """Less what each node costs, so that a small model shows what a large one of its kind would gain."""
        run = run or chosen[0].run or usual
        before, after = (estimator.bulk(_under(now, each), run) for each in (base, (*base, *chosen)))
        return before / after if after else 1.0

    def suggestion(chosen: Sequence[_Option], run: Run, caveat: str) -> Suggestion:
        speedup = estimator.time(now, run) / estimator.time(_under(now, chosen), run)
        return Suggestion(" ".join(each.words for each in chosen), round(speedup, 2), run.name, caveat)

    found = []
    for option in options:
        # Fewer bits alone gain nothing on a target whose exact products are as slow as float ones.
        needs_int8 = "quantize" in option.changes and _INT8 in options and gain([option]) < _GAIN
        chosen = [option, _INT8] if needs_int8 else [option]
        if min(gain(chosen), gain([option], chosen[1:])) >= _GAIN:
            found.append(suggestion(chosen, option.run or usual, "; ".join(each.caveat for each in chosen)))
    found.sort(key=lambda each: (each.workload != usual.name, -(each.speedup or 0)))
    # An option may pay only beside the others. Of two that set the same thing, the later is the faster.
    joint = list({tuple(each.changes): each for each in options if each.run is None}.values())
    for option in list(joint):
        if gain([option], [each for each in joint if each is not option]) < _GAIN:
            joint.remove(option)
    together, alone = (
        suggestion(joint, usual, "these together"),
        [x for x in found if x.workload == usual.name],
    )
    best = max((each.speedup or 0 for each in alone), default=1)
    if len(joint) > 1 and (together.speedup or 0) >= _GAIN * best:
        found.insert(len(alone), together)
    return found


def slower_notes(work: Workload, profile: Profile, offered: Sequence[Suggestion]) -> list[str]:
    """Where onnxruntime would have run the original's weights faster than it runs the fused ones."""
    known = [
        (each.elements, each.kernel) for each in work.products if each.kernel and each.kernel.cost_before
    ]
    before = sum(elements * (kernel.cost_before or 0) for elements, kernel in known)
    after = sum(elements * kernel.cost for elements, kernel in known)
    if not is_timed(profile) or after <= _LOSS * before:
        return []
    alone = (each.options for each in offered if len(each.separately) == 1)
    remedy = " or ".join(options for options in alone if options.startswith(("--accuracy", "--target")))
    return [
        f"for one token, the fused products will take about {after / before:.1f}x as long as in the "
        "original, which onnxruntime runs with int8 activations or as float weights"
        + (f"; for speed, use {remedy}" if remedy else "")
    ]


def folded_notes(job: Job) -> list[str]:
    """Which options would recover the folded weights that stay float for speed."""
    if not (folded := job.findings.folded):
        return []
    now, products = Setup(job.profile, job.accuracy), {each for each in folded if each.form.op == "matmul"}
    options = list(_kernel_options(job))
    choices = (
        [[each] for each in options],
        [list(pair) for pair in combinations(options, 2) if _INT16 not in pair],
    )
    gaining = (
        [chosen for chosen in group if any(recovery(each, _under(now, chosen)) for each in products)]
        for group in choices
    )
    ways = [" ".join(each.words for each in chosen) for chosen in next(filter(None, gaining), [])]
    matrices = counted(len({id(each.tensor) for each in folded}), "float weight")
    remedy = f"{' or '.join(ways)} would gain speed and size" if ways else "--quantize int8 would gain size"
    return [
        f"{matrices} with low-bit values stayed float, which is faster on this target and accuracy; "
        f"{remedy}, with the same values"
    ]


def float_notes(work: Workload, job: Job, stored: Storage, *, all_float: bool) -> list[str]:
    """What `--quantize` would do, for a float model and for one that is float in large part."""
    if job.quantize or not (all_float or _float_bytes(work) > _MUCH * sum(astuple(stored))):
        return []
    start = "the weights are float, and stay exactly as they are; " * all_float
    if not work.quantizable:
        return [f"{start}--quantize would take none: it is for the large matrices of products and Gathers"]
    widths = (8, 4) if _has_4_bits(work) else (8,)
    sizes = ", or ".join(f"{size(_quantized_bytes(work, bits))} by --quantize int{bits}" for bits in widths)
    return [f"{start}{size(_float_bytes(work))} of floats could shrink, at some loss, to about {sizes}"]


def _under(setup: Setup, options: Sequence[_Option]) -> Setup:
    return reduce(lambda changed, option: option.on(changed), options, setup)


def _usual_run(work: Workload) -> Run:
    if work.is_decoder:
        return Run("each token", depth=64)
    if work.attentions:
        return Run(f"a run of {max((each.rows for each in work.products), default=TOKENS):,} tokens")
    return Run("a run" if any(each.rows > 1 for each in work.products) else "a run of one row")


def _options(work: Workload, job: Job, now: Setup) -> Iterator[_Option]:
    """Those that the model and the target allow."""
    profile, cache = job.profile, work.cache
    yield from _kernel_options(job)
    if work.quantizable and not job.quantize:
        yield from (_quantizing(work, bits) for bits in (8, 4) if bits == 8 or _has_4_bits(work))
    if any(product.overridable for product in work.products):
        yield _FREEZE
    if cache is not None and cache.can_share and not now.shared_cache:
        yield _SHARED
    if cache is not None and cache.is_float32 and profile.tiled and job.shared_cache and not now.half_cache:
        yield _HALF
    if work.vocabulary is not None:
        yield _LAST


def _kernel_options(job: Job) -> Iterator[_Option]:
    profile = job.profile
    if not profile.tiled and is_timed(profile):
        ours = load_profile("fuser")
        yield _Option("--target fuser", {"profile": ours}, "the model then needs onnx-fuser's library")
    if job.accuracy != "int8":
        yield from (each for each in (_INT16, _INT8) if each.changes["accuracy"] in profile.accuracies)


def _has_4_bits(work: Workload) -> bool:
    return any(bits == 4 for *_, bits in work.quantizable)


def _float_bytes(work: Workload) -> int:
    return sum(stored for stored, *_ in work.quantizable)


def _quantized_bytes(work: Workload, bits: int) -> int:
    widths = [(elements, max(bits, least)) for _, elements, least in work.quantizable]
    return round(sum(elements * (width / 8 + _BESIDE_A_CODE[width]) for elements, width in widths))


def _quantizing(work: Workload, bits: int) -> _Option:
    sizes = f"{size(_float_bytes(work))} of floats become about {size(_quantized_bytes(work, bits))}"
    return _Option(f"--quantize int{bits}", {"quantize": f"int{bits}"}, f"{sizes}, at some loss")
