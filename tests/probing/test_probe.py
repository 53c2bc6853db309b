"""The probe, and the shipped profiles against it."""

import os
import time
from functools import partial
from importlib.util import find_spec

import pytest

from fuser import FuserError
from fuser.probing.judging import Judge
from fuser.probing.probe import Survey, probe, profile_from, survey
from fuser.probing.runtimes import CPU, OpenVino, Provider
from fuser.probing.trials import Finding, Trial, base_forms
from fuser.targets import load_profile
from fuser.targets.profile_files import profile_from_text, to_toml
from fuser.targets.versions import version_key
from tests.targets.builders import form

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def found():
    with Judge(partial(Provider, CPU)) as judge:
        return survey(judge)


def broken_promises(profile, version, findings):
    """Which int8 kernels exist depends on the CPU, and an ignored level still gives a right result."""
    promised = [
        case
        for case in findings
        if not profile.rejects(case.form)
        and version_key(profile.version_needed(case.form)) <= version_key(version)
    ]
    assert promised
    return {case: findings[case] for case in promised if findings[case].verdict not in ("ok", "ignored")}


def test_the_shipped_profile_promises_nothing_that_a_fresh_probe_denies(found):
    shipped, probed = load_profile("onnxruntime"), profile_from(found, CPU)
    assert len(found.findings) > 500
    assert broken_promises(shipped, found.version, found.findings) == {}
    assert set(shipped.accuracies) <= set(probed.accuracies)
    assert set(shipped.scales_ranks) <= set(probed.scales_ranks)
    assert set(shipped.zero_point_ranks) <= set(probed.zero_point_ranks)
    assert shipped.fuses_at_load == probed.fuses_at_load


def test_the_probed_profile_loads_and_agrees_with_every_finding(found):
    profile = profile_from_text(to_toml(profile_from(found, CPU)), "text")
    assert (profile.evidence, profile.matmul.costs) == ("probed", load_profile("onnxruntime").matmul.costs)
    for case, finding in found.findings.items():
        assert (profile.rejects(case.form) is None) == (finding.verdict == "ok"), (case, finding)


def test_the_shipped_layer_operators_pass_a_fresh_probe(found):
    shipped, probed = load_profile("onnxruntime"), profile_from(found, CPU)
    ran = {form: finding for form, finding in found.layers.items() if finding.verdict != "unwritten"}
    promised = {form: finding for form, finding in ran.items() if shipped.allows(form)}
    assert len(promised) > 100
    assert {form: finding for form, finding in promised.items() if finding.verdict != "ok"} == {}
    assert all(probed.allows(form) == (finding.verdict == "ok") for form, finding in ran.items())


def test_openvino_keeps_its_promises():
    if find_spec("openvino") is None:
        pytest.skip("openvino is not installed")
    profile = load_profile("openvino")
    forms = [base for base in base_forms() if base.dtype == "float32" and not profile.rejects(base)]
    forms += [form(dtype="float16", bias=True, partial_block=True), form(variable=["scales"], block_size=256)]
    with Judge(OpenVino) as judge:
        if version_key(judge.version) < (2026, 5):
            pytest.skip("this openvino is older than the profile")
        assert (
            broken_promises(profile, judge.version, {Trial(f): judge.finding(Trial(f)) for f in forms}) == {}
        )


class Faulty(Provider):
    def run(self, model, feeds):
        os.write(1, b"chatter on standard output\n")
        block_size = next(a.i for a in model.graph.node[0].attribute if a.name == "block_size")
        if block_size == 16:
            os._exit(7)
        if block_size == 64:
            time.sleep(600)
        scale = {128: 1.01, 256: float("nan")}.get(block_size, 1)
        return [[output * scale for output in run] for run in super().run(model, feeds)]


def test_a_crash_and_a_wrong_answer_are_findings():
    with Judge(partial(Faulty, CPU)) as judge:
        findings = [judge.finding(Trial(form(block_size=size))) for size in (16, 32, 128, 256, 8)]
    assert [finding.verdict for finding in findings] == ["crashed", "ok", "wrong", "wrong", "refused"]
    assert findings[0].detail == "the runtime crashed with exit code 7"


def test_a_hang_is_a_finding():
    with Judge(partial(Faulty, CPU), timeout=0.2) as judge:
        assert judge.finding(Trial(form(block_size=64))) == Finding("crashed", "the runtime hung for 0.2 s")


def test_a_runtime_that_cannot_start_or_runs_nothing_is_an_error():
    with pytest.raises(FuserError, match=f"cannot probe 'Nothing': the installed onnxruntime has .*{CPU}"):
        probe("Nothing")
    dying = Judge(partial(os._exit, 3))
    with (
        pytest.raises(FuserError, match="before it ran any model, the runtime crashed with exit code 3"),
        dying,
    ):
        pass
    nothing = Survey("1.0", {Trial(base): Finding("refused", "no kernel") for base in base_forms()}, False)
    with pytest.raises(FuserError, match="ran no form of MatMulNBits correctly; the simplest: no kernel"):
        profile_from(nothing, "OtherExecutionProvider")
