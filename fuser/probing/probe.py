"""Builds a profile by running tiny models on an installed runtime, against a float64 reference."""

import platform
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from msgspec import structs

from fuser.contracts.passes import Progress
from fuser.errors import FuserError
from fuser.operators.lowbit.matmul_nbits import OPERATOR as PRODUCT
from fuser.probing import layer_cases
from fuser.probing.judging import Judge
from fuser.probing.rules import operators_from, support_from
from fuser.probing.runtimes import CPU, WEBGPU, OpenVino, Provider
from fuser.probing.trials import BASE_BLOCK_SIZE, Finding, Trial, base_forms, mixtures, variations
from fuser.targets.profile import Profile
from fuser.targets.profile_files import load_profile, to_toml
from fuser.targets.schema import FORMAT, Form, LayerForm, LowBitSupport, Requirement

_PROVIDERS = {
    "onnxruntime": CPU,
    "cuda": "CUDAExecutionProvider",
    "webgpu": WEBGPU,
    "directml": "DmlExecutionProvider",
    "migraphx": "MIGraphXExecutionProvider",
    "openvino": "openvino",
}
_MIXTURES = 200
_LAYER_MIXTURES = 3  # for each operator and type


@dataclass(frozen=True)
class Survey:
    """What one runtime did with each trial."""

    version: str
    findings: Mapping[Trial, Finding]
    fuses_at_load: bool
    layers: Mapping[LayerForm, Finding] = field(default_factory=dict)
    device: str = ""


def probe(runtime: str = "onnxruntime", progress: Progress | None = None) -> str:
    """The profile, as TOML, of an onnxruntime provider or of "openvino". A target's name will do too."""
    provider = _PROVIDERS.get("onnxruntime" if runtime.lower() == "cpu" else runtime.lower(), runtime)
    if runtime == "fuser":
        raise FuserError("cannot probe fuser: its operators are our own; `onnx-fuser info` describes them")
    with Judge(OpenVino if provider == "openvino" else partial(Provider, provider)) as judge:
        found = survey(judge, progress)
    count = sum(each.verdict != "unwritten" for each in (*found.findings.values(), *found.layers.values()))
    header = f"# Probed with {count} models. Nothing was timed: the costs are the shipped ones.\n"
    return header + to_toml(profile_from(found, provider))


def survey(judge: Judge, progress: Progress | None = None) -> Survey:
    """Try the base forms, then vary those that work."""
    findings: dict[Trial, Finding] = {}

    def run(trials: Iterable[Trial], report: Progress | None = None) -> None:
        fresh = [trial for trial in dict.fromkeys(trials) if trial not in findings]
        for done, trial in enumerate(fresh, 1):
            findings[trial] = judge.finding(trial)
            if report:
                report(done, len(fresh))

    run(map(Trial, base_forms()))
    if bases := [trial.form for trial, finding in findings.items() if finding.verdict == "ok"]:
        forms = [form for base in bases for form in variations(base)] + list(mixtures(bases, _MIXTURES))
        products = [base for base in bases if base.op == "matmul"]
        flat = [Trial(base, scales_rank=1) for base in products]
        flat += [Trial(base, zero_point_rank=1) for base in products if base.zero_point != "none"]
        run([*map(Trial, forms), *flat], progress)
    return Survey(
        judge.version, findings, judge.fuses_at_load(), survey_layers(judge, progress), judge.device
    )


def survey_layers(judge: Judge, progress: Progress | None = None) -> dict[LayerForm, Finding]:
    """Each operator on its plainest layer, with each trait, and with several."""
    findings: dict[LayerForm, Finding] = {}

    def verdict(form: LayerForm) -> str:
        if form not in findings:
            findings[form] = judge.finding(form)
        return findings[form].verdict

    bases = layer_cases.base_layers()
    for done, base in enumerate(bases, 1):
        if verdict(base) == "ok":
            # The other traits are tried on long prompts too, unless those fail by themselves.
            base = longer if verdict(longer := layer_cases.with_many_queries(base)) == "ok" else base
            working = [form for form in layer_cases.layer_variations(base) if verdict(form) == "ok"]
            for form in layer_cases.layer_mixtures(base, working, _LAYER_MIXTURES):
                # Take traits away while it still fails, so that the rule names the cause.
                for trait in sorted(form.traits) if verdict(form) not in ("ok", "unwritten") else ():
                    fewer = layer_cases.without(form, trait)
                    form = fewer if verdict(fewer) == verdict(form) else form
        if progress:
            progress(done, len(bases))
    return findings


def profile_from(found: Survey, provider: str) -> Profile:
    name = next((name for name, known in _PROVIDERS.items() if known == provider), None)
    shipped = None if name is None else load_profile(name)
    runtime = "OpenVINO" if provider == "openvino" else "onnxruntime"
    need = Requirement(version=".".join(found.version.split(".")[:2]))
    forms = {trial.form: finding for trial, finding in found.findings.items() if trial == Trial(trial.form)}

    def support(op: str, known: LowBitSupport | None) -> LowBitSupport | None:
        probed = support_from({form: finding for form, finding in forms.items() if form.op == op})
        if probed is None:
            return None
        costs, factors = (known.costs, known.factors) if known else ((), ())
        row_axis = known is not None and known.needs_row_axis
        return structs.replace(
            probed, costs=costs, factors=factors, versions=(need,), needs_row_axis=row_axis
        )

    def ranks(field: str) -> tuple[int, ...]:
        flat = [finding for trial, finding in found.findings.items() if getattr(trial, field) == 1]
        return (2, 1) if all(finding.verdict == "ok" for finding in flat) else (2,)

    matmul = support("matmul", shipped.matmul if shipped else None)
    if matmul is None:
        example = forms[Form("matmul", 4, BASE_BLOCK_SIZE, "float32", "none")].detail
        raise FuserError(f"{provider} ran no form of {PRODUCT.name} correctly; the simplest: {example}")
    int8 = any(form.accuracy == "int8" and finding.verdict == "ok" for form, finding in forms.items())
    preferred = shipped.preferred_block_size if shipped else BASE_BLOCK_SIZE
    return Profile(
        format=FORMAT,
        name=name or provider,
        runtime=shipped.runtime if shipped else runtime,
        description=shipped.description if shipped else f"onnxruntime's {provider}",
        evidence="probed",
        checked=f"{runtime} {found.version}, {found.device or provider}, {platform.machine()}",
        accuracies=("exact", "int8") if int8 else ("exact",),
        preferred_block_size=preferred if preferred in matmul.block_sizes else BASE_BLOCK_SIZE,
        scales_ranks=ranks("scales_rank"),
        zero_point_ranks=ranks("zero_point_rank"),
        fuses_at_load=found.fuses_at_load,
        matmul=matmul,
        gather=support("gather", shipped.gather if shipped else None),
        operators=operators_from(found.layers, shipped.operators if shipped else {}),
        oldest_supported=need.version,
    )
