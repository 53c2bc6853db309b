"""How the forms word lossy weights, the library and the options."""

from dataclasses import replace

import pytest

from fuser.report.explanation import render_explanation
from fuser.report.summary import PrintableFolderReport, render_summary
from fuser.results.report import Matrix, Storage, Suggestion
from tests.report import samples
from tests.report.test_files import Page, written
from tests.report.test_terminal import words

LIBRARY = "/a/" + "long/" * 30 + "libonnx_fuser.so"


@pytest.fixture(params=["summary", "explanation", "page"])
def show(request, tmp_path):
    if request.param == "page":
        return lambda report: Page(written(report, tmp_path / "report.html")).text
    return lambda report: words({"summary": render_summary}.get(request.param, render_explanation)(report))


def quantized(name, bits, error):
    return replace(samples.fused(name, 64, 8), from_float="quantized", bits=bits, error=error)


def test_quantized_weights_are_lossy_whatever_their_proof(show):
    weights = quantized("a", 4, 0.08), quantized("b", 4, 0.1), quantized("head", 8, 0.005)
    text = show(samples.report(*weights, weights[-1], quantize="int4"))
    assert "Quantized 4 float weights" in text
    assert "2 at 4 bits, 2 at 8" in text
    assert "quantizing is lossy, and the weights changed by 4.8% on average and 10% at most" in text
    assert not any(word in text for word in ("bit-exact", "unchanged", "Fused"))


def test_recovered_weights_are_proved_like_others(show):
    report = samples.report(replace(samples.fused("w", 64, 8), from_float="recovered"))
    assert "1 float weight held 4-bit values" in words(render_explanation(report))
    text = show(report)
    assert all(part in text for part in ("Fused 1 of 1", "bit-exact"))
    assert "lossy" not in text


def test_the_bytes_the_float_matrices_and_the_options(tmp_path):
    report = samples.report(
        samples.fused("w", 64, 8),
        bytes_after=173_000_000,
        storage=Storage(59_900_000, 113_000_000, 0, 100_000),
        matrices=(
            Matrix(
                "embed", "float32", (49152, 576), 113_000_000, ("Gather", "MatMul"), "n", reason="a table"
            ),
        ),
        suggestions=(Suggestion("--quantize int8", None, "each token", "at some loss"),),
    )
    for text in (words(render_explanation(report)), Page(written(report, tmp_path / "report.html")).text):
        for part in (
            "59.9 MB (35%) low-bit",
            "113 MB (65%) still float",
            "Gather, MatMul",
            "a table",
            "each token",
        ):
            assert part in text
    assert "173 MB, of which 113 MB is still float" in str(report)


def test_a_model_with_our_operators_says_how_to_load_it(tmp_path):
    report = samples.report(samples.fused("w", 64, 8), output="out/fused.onnx", library=LIBRARY)
    for text in (str(report), Page(written(report, tmp_path / "report.html")).text):
        assert 'fuser.session("out/fused.onnx")' in text
        assert f'register_custom_ops_library("{LIBRARY}")' in text
        assert "Node" in text
    assert "register_custom_ops_library" not in str(replace(report, library=None))


def test_a_folder_names_the_library_beside_its_model():
    model = samples.report(source="in/onnx/m.onnx", output="out/onnx/m.onnx", library=LIBRARY)
    folder = PrintableFolderReport("in", "out", (model,), ("onnx/libonnx_fuser.so",))
    assert 'register_custom_ops_library("out/onnx/libonnx_fuser.so")' in str(folder)
    assert len(repr(folder)) < 100


def test_a_report_prints_as_its_summary(capsys):
    report = samples.llama(refused=(3,))
    print(report)
    assert " ".join(capsys.readouterr().out.split()) == words(render_summary(report))
    assert len(repr(report)) < 100
