"""The file format, its errors, and what the shipped profiles say."""

from pathlib import Path

import pytest

from fuser import FuserError
from fuser.kernels.tiled import TILE_N
from fuser.targets import SHIPPED, load_profile
from fuser.targets.profile_files import profile_from_text, to_toml
from tests.targets.builders import form

FORMAT_1 = Path(__file__).parent / "data" / "format1.toml"
TEXT = FORMAT_1.read_text()


def test_format_1_keeps_its_meaning():
    profile = load_profile(FORMAT_1)
    assert (profile.name, profile.runtime, profile.tile_columns is not None, profile.fallback) == (
        "acme-npu",
        "Acme RT",
        False,
        None,
    )
    assert (profile.block_sizes, profile.preferred_block_size) == ((32, 64), 64)
    assert (profile.scales_ranks, profile.zero_point_ranks) == ((1,), (1, 2))
    assert profile.rejects(form(bias=True, accuracy="int8")) is None
    assert profile.rejects(form(bits=8, dtype="float16", variable=["scales"])) is None
    assert profile.rejects(form("gather", 8, zero_point="packed")) is None
    assert [profile.cost(f) for f in (form(), form(bits=8), form(bits=8, zero_point="packed"))] == [0.5, 2, 3]
    assert (profile.matmul.costs[0].measured, profile.matmul.factors[0].measured) == (True, False)
    assert [profile.version_needed(f) for f in (form(), form(bias=True), form("gather"))] == [
        "2.9",
        "2.10",
        None,
    ]


@pytest.mark.parametrize(
    ("rejected", "sentence"),
    [
        (form(bits=2), "acme-npu does not take 2-bit weights"),
        (form(block_size=16), "acme-npu does not take blocks of 16"),
        (form(dtype="bfloat16"), "acme-npu does not take bfloat16"),
        (form(zero_point="float"), "acme-npu does not take float zero points"),
        (form(partial_block=True), "acme-npu does not take a partial last block"),
        (form(g_idx=True), "acme-npu does not take g_idx"),
        (form(accuracy="int16"), "acme-npu has no int16 mode"),
        (form(variable=["b"]), "acme-npu needs constant packed weights"),
        (form(accuracy="int8", variable=["scales"]), "acme-npu gives wrong results: int8 reads stale scales"),
        (form(bits=8, dtype="float16"), "acme-npu does not support this: 8 bits need float32"),
        (form("gather", 8), "on an embedding, acme-npu does not take a weight without zero points"),
    ],
)
def test_rejections_say_why(rejected, sentence):
    assert load_profile(FORMAT_1).rejects(rejected) == sentence


def test_a_minimal_profile_promises_only_what_it_lists():
    lists = 'bits = 4\nblock_sizes = [32, 64]\ndtypes = "float32"\nzero_points = "none"'
    profile = profile_from_text(f'format = 1\nname = "small"\n[matmul]\n{lists}', "text")
    assert (profile.rejects(form()), profile.cost(form()), profile.preferred_block_size) == (None, 1, 64)
    for extra in ({"bias": True}, {"partial_block": True}, {"accuracy": "int8"}, {"variable": ["scales"]}):
        assert profile.rejects(form(**extra))
    assert profile.rejects(form("gather")) == "small has no low-bit embedding operator"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "block_sizes = [32, 64]",
            "blocksizes = [32]",
            'matmul: unknown key "blocksizes"; did you mean "block_sizes"?',
        ),
        ("[gather]", "[Gather]", 'unknown key "Gather"; did you mean "gather"?'),
        ("[gather]", "[gather]\nbias = true", "[gather] takes neither bias nor g_idx"),
        ("[gather]", '[gather]\n"two\\nlines" = 1', 'gather: unknown key "two\\nlines"'),
        ("fuses_at_load = false", 'release = "1.24"', 'unknown key "release"'),
        ("bits = [4, 8]", "bits = [4, 7]", "matmul.bits has 7; expected one of 2, 3, 4, 5, 6, 8"),
        ("bits = [4, 8]", "bits = [4, 5]", "bits has 5, which no stock operator takes"),
        ("bits = [4, 8]", "bits = [4, 4.0]", "matmul.bits[1]: Expected `int`, got `float`"),
        ("bits = [4, 8]", "bits = []", "matmul.bits: Expected `array` of length >= 1"),
        ("bits = [4, 8]\n", "", "matmul: Object missing required field `bits`"),
        ("[32, 64]", "[48, 64]", "matmul: block_sizes has 48; expected a power of 2 from 16"),
        ('"float32", "float16"', '"Float32"', '"float64"; did you mean "float32"?'),
        ("partial_block = false", 'partial_block = "no"', "partial_block: Expected `bool`, got `str`"),
        ("scales_ranks = [1]", "scales_ranks = true", "scales_ranks[0]: Expected `int`, got `bool`"),
        ("size = 64", "size = 128", "preferred_block_size has 128, not one of [32, 64]"),
        ("value = 0.5", "value = nan", "matmul.cost[1].value: Expected `float` > 0"),
        ("value = 0.5", "value = inf", "matmul.cost[1].value: Expected `float` <="),
        ('needs = "2.10"', "needs = 2.10", "needs: Expected `str`, got `float`"),
        ('needs = "2.10"', 'needs = "v2"', "needs: Expected `str` matching"),
        ('"acme-npu"', '" "', "name: Expected `str` of length >= 1"),
        ('dtype = "float16"', 'dtypes = "float16"', '[0]: unknown key "dtypes"; did you mean "dtype"?'),
        ("[[matmul.wrong]]", "[matmul.wrong]", "matmul.wrong: Expected `array`, got `object`"),
        ('accuracy = "int8"\nvariable = ["scales", "zero_points"]\n', "", "the rule has no condition"),
        ('["exact", "int8"]', '["int8"]', 'accuracies must include "exact"'),
        ('["exact", "int8"]', '["exact", "int16"]', "only tiled targets have it"),
        ("fuses_at_load = false", "tile_columns = 16", "tile_columns and fallback go together"),
        ("fuses_at_load = false", 'tile_columns = 16\nfallback = "fuser"', 'fallback has "fuser"'),
        (
            "format = 1\n",
            "format = 2\nnovelty = 3\n",
            "a format 2 profile, and this onnx-fuser reads format 1",
        ),
        ("format = 1\n", "", "missing required field `format`"),
        ("format = 1\n", "format =\u00a01\n", '(at line 2, column 9): "format =\\u00a01"'),
        ('"acme-npu"', "acme-npu", "is not valid TOML: Invalid value (at line 3, column 8)"),
    ],
)
def test_mistakes_get_one_line(old, new, message, tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(TEXT.replace(old, new, 1))
    with pytest.raises(FuserError) as caught:
        load_profile(str(path))
    assert message in str(caught.value)
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value)


def test_optional_text_may_be_empty():
    assert profile_from_text(TEXT.replace("An invented accelerator", ""), "text").description == ""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_files_saved_by_other_editors(encoding, newline, tmp_path):
    (tmp_path / "mine.toml").write_text(TEXT, encoding, newline=newline)
    assert load_profile(tmp_path / "mine.toml") == load_profile(FORMAT_1)


def test_names_and_paths_that_lead_nowhere(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\x0a\n\xff\x80")
    for given, message in (
        ("CUDA", 'unknown target "CUDA": give one of onnxruntime, .*did you mean "cuda"'),
        ("", 'unknown target ""'),
        (str(tmp_path / "absent.toml"), "cannot read profile .*absent.toml"),
        (tmp_path, "cannot read profile"),
        (tmp_path / "model.onnx", "is not UTF-8 text at line 3"),
        (None, "not NoneType"),
    ):
        with pytest.raises(FuserError, match=message):
            load_profile(given)


@pytest.mark.parametrize("name", [*SHIPPED, FORMAT_1])
def test_writing_and_reading_loses_nothing(name):
    profile = load_profile(name)
    assert profile_from_text(to_toml(profile), "text") == profile


def test_targets_that_were_never_run_say_so_and_claim_no_measurement():
    assert tuple(profile.name for profile in map(load_profile, SHIPPED)) == SHIPPED
    never_run = [profile for profile in map(load_profile, SHIPPED) if profile.evidence == "source"]
    assert [profile.name for profile in never_run] == ["cuda", "directml", "migraphx"]
    assert not any(cost.measured for profile in never_run for cost in profile.matmul.costs)


def test_the_tiled_target_matches_the_kernel():
    profile = load_profile("fuser")
    assert (profile.tile_columns, profile.fallback) == (TILE_N, load_profile("onnxruntime"))
    assert profile.rejects(form("gather", zero_point="float")) is None
    assert profile.rejects(form(variable=["scales"])) == "fuser needs constant scales"


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("onnxruntime", form(accuracy="int8", variable=["scales"])),
        ("onnxruntime", form(accuracy="int8", zero_point="packed", variable=["zero_points"])),
        ("onnxruntime", form(g_idx=True, zero_point="packed")),
        ("onnxruntime", form(block_size=512)),
        ("migraphx", form(bias=True)),
        ("openvino", form(g_idx=True)),
        ("cuda", form("gather", zero_point="packed", partial_block=True)),
    ],
)
def test_silent_wrong_answers_are_named(name, wrong):
    assert "gives wrong results" in load_profile(name).rejects(wrong)


@pytest.mark.parametrize("profile", list(map(load_profile, SHIPPED)), ids=SHIPPED)
def test_no_cost_rewards_a_wider_weight_for_nothing(profile):
    for accuracy in profile.accuracies:
        for kind in ("none", "packed"):
            narrow, wide = (form(bits=bits, accuracy=accuracy, zero_point=kind) for bits in (4, 8))
            assert profile.cost(narrow) <= profile.cost(wide)
