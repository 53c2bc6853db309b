"""Operators without weights in a profile, and `--runtime-version`."""

from pathlib import Path

import pytest

import fuser
from fuser import FuserError
from fuser.targets import load_profile
from fuser.targets.profile_files import profile_from_text, to_toml
from tests.targets.builders import error, form, one_node, weights

FORMAT_1 = (Path(__file__).parent / "data" / "format1.toml").read_text()
TEXT = f"""oldest_supported = "2.9"
{FORMAT_1}
[operators.Attention]
dtypes = ["float32", "float16"]
needs = "2.4"
cost = 0.4
measured = true
why = "one pass over the keys"

[operators.Norm]
dtypes = "float32"
"""


def profile(text=TEXT):
    return profile_from_text(text, "text")


def test_only_what_is_listed_is_offered():
    attention, norm = (
        profile().operator("Attention", "float16"),
        profile().operator("Norm", "float32"),
    )
    assert (attention.cost, attention.measured, norm.cost, norm.measured) == (0.4, True, 1, False)
    assert (attention.version, norm.version) == ("2.4", None)
    for asked in (("Rotary", "float32"), ("Norm", "float16")):
        assert profile().for_release("9.0").operator(*asked) is None
    assert profile(FORMAT_1).operator("Attention", "float32") is None


@pytest.mark.parametrize(
    ("release", "offered"),
    [
        (None, ["plain", "norm"]),
        ("2.3", []),
        ("2.4", ["plain"]),
        ("2.9.7", ["plain", "norm"]),
        ("2.10", ["plain", "norm"]),
    ],
)
def test_the_release_limits_operators(release, offered):
    limited = profile() if release is None else profile().for_release(release)
    found = {
        "plain": limited.operator("Attention", "float32"),
        "norm": limited.operator("Norm", "float32"),
    }
    assert [name for name, support in found.items() if support] == offered


def test_operator_tables_survive_writing():
    assert profile(to_toml(profile())) == profile()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('dtypes = "float32"\n', "", "operators.Norm: .*missing required field `dtypes`"),
        ('needs = "2.4"', 'need = "2.4"', 'unknown key "need"; did you mean "needs"'),
        ("cost = 0.4", "cost = 0", "operators.Attention.cost: Expected `float` > 0"),
        ("[operators.Norm]", "[operators]", "operators.dtypes: Expected `object`"),
        ("[operators.Norm]", '[operators."com.microsoft.Norm"]', "is not an operator type"),
        ('supported = "2.9"', "supported = 2.9", "oldest_supported: Expected `str.*, got `float`"),
    ],
)
def test_mistakes_in_an_operator_table(old, new, message):
    head, _, tail = TEXT.rpartition(old)
    with pytest.raises(FuserError, match=message):
        profile(head + new + tail)


def test_an_unknown_operator_gets_no_other_operators_rules():
    stock, unknown = load_profile("onnxruntime"), form("experts")
    assert stock.rejects(form("gather")) is None
    assert stock.rejects(unknown) == "onnxruntime has no low-bit experts operator"
    assert (stock.version_needed(unknown), stock.cost(unknown)) == (None, 1)


@pytest.mark.parametrize("version", ["", "latest", "1", "v1.24", "1.24.", "1.24rc1", "1,24", 1.3])
def test_a_bad_version_is_an_error(version):
    with pytest.raises(FuserError, match=r'--runtime-version: .* is not a release of onnxruntime.*"1\.24"'):
        fuser.explain(one_node().model(), runtime_version=version)


def test_the_fallback_obeys_the_release_too():
    assert "needs onnxruntime 1.24" in load_profile("fuser").for_release("1.23").fallback.rejects(
        form(bits=2)
    )


@pytest.mark.parametrize(
    ("fields", "release"),
    [
        ({"bits": 2}, "1.23"),
        ({"bits": 2, "dtype": "float16"}, "1.24"),
        ({"bits": 2, "zero_point": "float"}, "1.24.1"),
        ({"op": "gather", "bits": 2}, "1.24"),
    ],
)
def test_a_node_that_the_release_lacks_is_rewritten(fields, release):
    built, limited = one_node(**fields), load_profile("onnxruntime").for_release(release)
    assert limited.rejects(form(**fields))
    result = fuser.fuse(built.model(), runtime_version=release)
    assert [weight.status for weight in result.report.weights] == ["rewritten"]
    assert [limited.rejects(packed.form) for packed in weights(result.model)] == [None]
    assert error(result.model, built) < 2e-3


def test_a_weight_with_no_form_in_the_release_is_left():
    chain = fuser.unfuse(one_node(op="gather").model()).model
    (weight,) = fuser.explain(chain, runtime_version="1.22").weights
    assert (weight.status, weight.reason.code) == ("left", "target")
    assert "needs onnxruntime 1.23 for this, and 1.22 was asked for" in weight.reason.message
