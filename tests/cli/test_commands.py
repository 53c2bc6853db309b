import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

from fuser.cli.flags import parse_shapes, spread_shapes
from tests.weights.checking import operators


def new_files():
    return sorted(path.name for path in Path().iterdir() if path.stem not in ("good", "other", "mixed"))


@pytest.mark.parametrize(
    "line", ["good.onnx out.onnx", "good.onnx -o out.onnx", "--output out.onnx good.onnx"]
)
def test_fuse_writes_and_says_what_it_did(cli, line):
    code, out, err = cli(f"fuse {line}")
    assert (code, err) == (0, "")
    assert "Fused 2 of 2" in out
    assert "Wrote out.onnx" in out
    assert operators(onnx.load("out.onnx")) == {"MatMulNBits": 2}


def test_fuse_with_no_output_only_reports(cli):
    code, out, _ = cli("fuse mixed.onnx")
    assert (code, new_files()) == (0, [])
    assert "non-linear" in out
    assert "No model was written" in out


def test_nothing_to_fuse_is_no_error(cli):
    cli("fuse good.onnx out.onnx")
    code, out, _ = cli("fuse out.onnx --strict")
    assert code == 0
    assert "2 low-bit weights needed no change" in out


def test_strict_exits_1_with_the_reason_and_writes_nothing(cli):
    code, out, err = cli("fuse mixed.onnx out.onnx --strict")
    assert (code, new_files(), err.count("\n")) == (1, [], 1)
    assert "non-linear" in out
    assert "Wrote" not in out


def test_flags_reach_the_pipeline(cli):
    line = "fuse good.onnx out.onnx --target fuser --accuracy int16 --save-as-external-data --report r.json"
    assert cli(line).code == 0
    assert new_files() == ["out.onnx", "out.onnx.data", "r.json"]
    report = json.loads(Path("r.json").read_text())
    assert (report["target"], report["weights"][0]["accuracy"]) == ("fuser", "int16")


def test_an_html_report(cli):
    assert cli("fuse mixed.onnx --report r.html").code == 0
    assert "non-linear" in Path("r.html").read_text("utf-8")


def test_check_takes_several_shapes_before_the_paths(cli):
    code, out, _ = cli("fuse --check --input-shapes x:5,64 y:0:7,64 good.onnx out.onnx")
    assert (code, new_files()) == (0, ["out.onnx"])
    assert "passed" in out


@pytest.mark.slow
def test_verbose_gives_the_explanation_and_the_check_above_the_summary(cli):
    short, long = (cli(f"fuse mixed.onnx out.onnx --check {flag}").out for flag in ("", "--verbose"))
    details = "Tanh (at fault)", "largest error"
    assert not any(part in short for part in details)
    assert long.index(details[0]) < long.index(details[1]) < long.index("Wrote out.onnx")


@pytest.mark.parametrize(
    "typed",
    ["y=7,64", "y=7", "y:[7,64]", "y[7]", "y:batch,64", "y:7x64", "y;7,64", "7,64", "7x64", "/a/y.0=7"],
)
def test_a_mistyped_second_shape_is_not_the_output(cli, typed):
    code, _, err = cli("fuse good.onnx --check --input-shapes x:5,64", typed)
    assert (code, new_files()) == (2, [])
    assert f"{typed!r} is not a name and its sizes" in err


@pytest.mark.parametrize("path", ["out", "bits=4.onnx", "a,b.onnx", "copy (2).onnx", "./y=7", r"C:\models\a"])
def test_a_path_after_a_shape_is_a_path(path):
    assert spread_shapes(["--input-shapes", "x:1", path]) == ["--input-shapes", "x:1", path]


@pytest.mark.slow
def test_a_failed_check_exits_1_and_writes_nothing(cli):
    code, out, err = cli("fuse good.onnx out.onnx --accuracy int8 --check --rtol 0 --atol 0")
    assert (code, new_files(), err.count("\n")) == (1, [], 1)
    assert "failed" in out
    assert "Next" not in out


def test_explain(cli):
    code, out, err = cli("explain mixed.onnx")
    assert (code, err, new_files()) == (0, "", [])
    assert "Tanh (at fault)" in out
    assert "64 x 24" in out


def test_explain_as_json_is_the_report_file(cli):
    cli("fuse mixed.onnx --report r.json")
    assert json.loads(cli("explain mixed.onnx --json").out) == json.loads(Path("r.json").read_text())


@pytest.mark.slow
def test_verify(cli):
    np.savez("inputs.npz", **{name: np.ones((2, 64), np.float32) for name in ("x", "y:0")})
    assert cli("verify good.onnx good.onnx --inputs inputs.npz").code == 0
    code, out, err = cli("verify good.onnx other.onnx")
    assert (code, err) == (1, "onnx-fuser: other.onnx does not match good.onnx\n")
    assert "Failed" in out
    assert cli("verify good.onnx other.onnx --atol 1000").code == 0


@pytest.mark.parametrize("style", ["qdq", "unpack"])
def test_unfuse(cli, style):
    cli("fuse good.onnx fused.onnx")
    code, out, _ = cli(f"unfuse fused.onnx back.onnx --style {style}")
    assert code == 0
    assert "2 weights" in out
    assert operators(onnx.load("back.onnx"))["MatMul"] == 2


@pytest.mark.slow
def test_bench_as_json(cli):
    code, out, _ = cli("bench good.onnx --rounds 1 --threads 1 --json")
    result = json.loads(out)
    assert (code, result["rounds"], result["threads"]) == (0, 1, 1)
    assert result["loads"][0]["model"] == "good.onnx"


def test_targets(cli):
    names = {line.split()[0] for line in cli("targets").out.splitlines()}
    assert {"onnxruntime", "fuser", "cuda", "webgpu", "directml", "migraphx", "openvino"} <= names


def test_info(cli):
    code, out, _ = cli("info")
    assert code == 0
    assert onnx.__version__ in out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fuse", "IN"),
        ("melt good.onnx", "melt"),
        ("fuse good.onnx --quick", "--quick"),
        ("fuse good.onnx --target", "--target"),
        ("fuse missing.onnx out.onnx", "missing.onnx"),
        ("fuse good.onnx a.onnx -o b.onnx", "twice"),
        ("fuse good.onnx out.onnx --target abacus", "abacus"),
        ("fuse good.onnx out.onnx --accuracy int3", "int3"),
        ("fuse good.onnx out.onnx --accuracy int16", "int16"),
        ("fuse good.onnx out.onnx --report r.txt", "r.txt"),
        ("fuse good.onnx out.onnx --check --rtol much", "--rtol"),
        ("fuse good.onnx out.onnx --check --input-shapes x:1,64 y:0:1x64", "1x64"),
        ("verify good.onnx good.onnx --input-shapes x:1,64 x:2,64", "twice"),
        ("verify good.onnx good.onnx --input-shapes nobody:1", "nobody"),
        ("unfuse good.onnx out.onnx --style fancy", "fancy"),
        ("bench good.onnx --depth 0,deep", "--depth"),
        ("targets probe NoSuchProvider", "NoSuchProvider"),
        ("explain good.onnx --runtime-version latest", "--runtime-version"),
        ("fuse good.onnx out.onnx --runtime-version 1", "--runtime-version"),
        ("verify . good.onnx", "folder"),
    ],
)
def test_bad_usage_gets_one_line_and_exit_code_2(cli, line, cause):
    code, out, err = cli(line)
    assert (code, out, new_files(), err.count("\n")) == (2, "", [], 1)
    assert err.startswith("onnx-fuser: ")
    assert cause in err


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line(cli, monkeypatch):
    def describe():
        warnings.warn("the cache is damaged", stacklevel=1)
        return []

    monkeypatch.setattr("fuser.kernels.info.describe", describe)
    code, _, err = cli("info")
    assert (code, err) == (0, "onnx-fuser: warning: the cache is damaged\n")


def test_escape_codes_in_an_error_stay_text(cli):
    err = cli("explain", "[red]\x1b[2J\nx.onnx").err
    assert "[red]" in err
    assert err.removesuffix("\n").isprintable()


def test_names_from_the_model_stay_text(cli):
    model = onnx.load("mixed.onnx")
    for node in model.graph.node:
        node.name += "[/bold]\x1b]0;title\x07"
    onnx.save(model, "mixed.onnx")
    for command in ("fuse --verbose", "explain"):
        out = cli(f"{command} mixed.onnx").out
        assert "[/bold]\\x1b]0;title\\x07" in out
        assert "\x1b" not in out


def test_shapes():
    assert spread_shapes(["--input-shapes=x:1", "y:2,3", "a.onnx", "z:4"]) == [
        *("--input-shapes=x:1", "--input-shapes", "y:2,3", "a.onnx", "z:4")
    ]
    assert parse_shapes(["input:0:1,8", "flag:"]) == {"input:0": (1, 8), "flag": ()}
