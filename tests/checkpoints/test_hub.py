"""`hf:OWNER/NAME`, against a hub on this machine. None of it needs torch."""

import hashlib
import importlib.util
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import fuser
from fuser.checkpoints.files import Repository
from fuser.cli import main
from fuser.errors import FuserError
from tests.fusing.building import CONFIG, put, visible
from tests.io.models import unpack_chain
from tests.models.exports import export

COMMIT = "c" * 40
CHECKPOINT = ["config.json", "model.safetensors"]
REFUSALS = {
    "/api/models/owner/misspelt": (401, "RepoNotFound"),
    "/api/models/owner/busy": (503, ""),
    "/api/models/owner/name/revision/old": (404, "RevisionNotFound"),
    "/owner/gated/resolve/": (401, "GatedRepo"),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["User-Agent"]))
        status, code = next((x for start, x in REFUSALS.items() if self.path.startswith(start)), (200, ""))
        if self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.server.files]
            body = json.dumps({"id": "owner/name", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = self.server.files[self.path.split("/", 5)[5]]
        self.send_response(status)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest(), "X-Error-Code": code}
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked, address = [], f"http://127.0.0.1:{server.server_port}"
    server.files = {
        "config.json": json.dumps(CONFIG).encode(),
        "tokenizer.json": b"{}",
        "model.safetensors": b"",
        "modeling.py": b"",
        "onnx/model.onnx": unpack_chain().SerializeToString(),
        "onnx/model_q4.onnx": b"",
    }
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    settings |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.slow
def test_a_repository_with_onnx_files_is_fused_from_the_plain_one(tmp_path, hub, capfd):
    report = fuser.fuse("hf:owner/name", tmp_path / "out", report=tmp_path / "report.json").report
    wanted = {"config.json", "tokenizer.json", "onnx/model.onnx"}
    assert set(visible(tmp_path / "out")) == wanted and report.count("fused") == 1
    assert {path.split("/", 5)[5] for path, _ in hub.asked if "/resolve/" in path} == wanted
    assert report.source == "hf:owner/name" and "snapshots" not in (tmp_path / "report.json").read_text()
    assert not any("torch" in agent or "agent/" in agent for _, agent in hub.asked)
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_another_revision_replaces_the_output_and_another_model_does_not(tmp_path, hub):
    fuser.fuse("hf:owner/name", tmp_path / "out")
    hub.files |= {"onnx/model.onnx": unpack_chain(1).SerializeToString(), "README.md": b"new"}
    with pytest.raises(FuserError, match="written from another input"):
        fuser.fuse("hf:owner/other", tmp_path / "out")
    fuser.fuse("hf:owner/name@v2", tmp_path / "out")
    assert visible(tmp_path / "out")["README.md"] == b"new"


@pytest.mark.slow
def test_a_decoder_gets_a_config_for_genai_or_a_note(tmp_path, hub):
    hub.files["onnx/model.onnx"] = export("optimum_llama").SerializeToString()
    assert "genai_config.json" in fuser.fuse("hf:owner/name", tmp_path / "out").report.copied
    del hub.files["tokenizer.json"]
    report = fuser.fuse("hf:owner/name", tmp_path / "out").report
    assert set(visible(tmp_path / "out")) == {"config.json", "onnx/model.onnx"}
    assert report.notes[0].startswith("--genai is left out: hf:owner")


@pytest.mark.slow
def test_a_setting_that_genai_refuses_costs_only_its_config(tmp_path, hub):
    hub.files["onnx/model.onnx"] = export("optimum_llama").SerializeToString()
    hub.files["generation_config.json"] = b'{"num_beams": 100}'
    report = fuser.fuse("hf:owner/name", tmp_path / "out").report
    assert "genai_config.json" not in report.copied and "num_beams must be" in report.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(("target", "shares"), [("onnxruntime", True), ("migraphx", False)])
def test_fast_names_the_shared_cache_that_genai_needs(tmp_path, hub, target, shares):
    hub.files["onnx/model.onnx"] = export("optimum_llama").SerializeToString()
    report = fuser.fuse("hf:owner/name", tmp_path / "out", fast=True, target=target).report
    assert ("--shared-cache" in report.models[0].fast) == ("genai_config.json" in report.copied) == shares
    assert any("--skip-padding (" in note for note in report.models[0].notes)


@pytest.mark.parametrize(
    ("path", "ending"),
    [
        ("owner/name-1.7B", "write hf:owner/name-1.7B"),
        ("https://huggingface.co/owner/name", "write hf:owner/name"),
        ("owner/model.onnx", "no such file"),
        ("here/name", "no such file"),
    ],
)
def test_a_name_without_its_prefix_gets_a_hint(tmp_path, monkeypatch, path, ending):
    monkeypatch.chdir(put(tmp_path, {"here/a.txt": ""}))
    with pytest.raises(FuserError, match=f"{ending}$"):
        fuser.explain(path)


@pytest.mark.slow
def test_without_a_network_only_what_was_downloaded_is_there(hub):
    fuser.explain("hf:owner/name")
    hub.shutdown()
    hub.server_close()
    assert fuser.explain("hf:owner/name").count("fused") == 1
    with pytest.raises(FuserError, match="hf:owner/other: cannot reach the hub"):
        fuser.explain("hf:owner/other")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/misspelt", "the hub has no such model"),
        ("owner/gated", "this model is gated"),
        ("owner/name@old", "the repository has no such revision"),
        ("owner/busy", "the hub answered with the status 503"),
        ("owner/name/cpu", "the repository has no .onnx file at 'cpu'"),
        ("gpt2", "name a model as hf:OWNER/NAME"),
    ],
)
def test_a_refusal_is_one_line(tmp_path, hub, capfd, name, message):
    assert main(["fuse", f"hf:{name}", str(tmp_path / "out")]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith(f"onnx-fuser: hf:{name}: {message}") and not (tmp_path / "out").exists()


def test_a_bad_output_is_refused_before_the_hub_is_asked(tmp_path, hub):
    with pytest.raises(FuserError, match="does not exist"):
        fuser.fuse("hf:owner/name", tmp_path / "missing" / "out")
    assert not hub.asked


@pytest.mark.parametrize(
    ("weights", "message"),
    [("model.safetensors", r"needs mobius; .*\.\[checkpoints\]"), ("pytorch_model.bin", "pickles")],
)
def test_a_checkpoint_that_cannot_be_built_says_what_to_do(tmp_path, monkeypatch, weights, message):
    monkeypatch.setattr(importlib.util, "find_spec", lambda *_: None)
    with pytest.raises(FuserError, match=message):
        fuser.explain(put(tmp_path, {"config.json": CONFIG, weights: ""}))


@pytest.mark.parametrize(
    ("chosen", "others", "part"),
    [
        (["onnx/model.onnx"], ["onnx/model_O3.onnx", "onnx/model_qint8_arm64.onnx", "old/model.onnx"], ""),
        (
            ["onnx/decoder_model_merged.onnx", "onnx/encoder_model.onnx"],
            ["onnx/decoder_model.onnx", "onnx/decoder_with_past_model.onnx", "onnx/encoder_model_fp16.onnx"],
            "",
        ),
        (["decoder/model.onnx", "encoder/model.onnx"], [], ""),
        ([], ["onnx/model_q4f16.onnx", *CHECKPOINT], ""),
        (["model_quantized.onnx"], [], ""),
        (["onnx/model_q4.onnx"], ["onnx/model.onnx", *CHECKPOINT], "onnx/model_q4.onnx"),
        (["cpu-int4/model.onnx"], ["cuda-int4/model.onnx"], "cpu-int4"),
    ],
)
def test_the_plain_float_models_are_chosen(chosen, others, part):
    assert Repository("", [*others, *chosen], None).models(part) == chosen


def test_the_user_chooses_among_variants_without_a_plain_one():
    with pytest.raises(FuserError, match=r"such as /cpu-int4/model\.onnx"):
        Repository("", ["cpu-int4/model.onnx", "cuda-int4/model.onnx"], None).models()


def test_a_model_brings_its_own_data_and_the_later_layers_of_sentence_transformers(tmp_path):
    data, text = (
        ["a.onnx_data", "a.onnx_data_1"],
        ["modules.json", "spiece.model", "2_Dense/model.safetensors"],
    )
    others = ["a.onnx", "a_fp16.onnx_data", "model.safetensors", "run.py", "step-9/config.json"]
    put(tmp_path, {"modules.json": [{"path": ""}, {"path": "2_Dense"}]})
    found = Repository("", [*data, *text, *others, "model.safetensors.index.json"], lambda _: tmp_path)
    assert (found.data_of(["a.onnx"]), found.companions()) == (data, text)
