"""The output is whole or absent, the input is never touched, and other people's files stay."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fuser
from fuser.io.folders import record, writing
from fuser.kernels.library import FILE_NAME
from tests.fusing.building import link, put, two_models, visible
from tests.fusing.interrupter import NEW, OLD, THEIRS, write_folder
from tests.io.models import assert_computes, contents, unpack_chain, write

HERE = Path(__file__).parent


@pytest.fixture
def source(tmp_path):
    return two_models(tmp_path / "top" / "in")


def refused(tmp_path, cause, *arguments, **options):
    before = contents(tmp_path)
    with pytest.raises(fuser.FuserError, match=cause):
        fuser.fuse(*arguments, **options)
    assert contents(tmp_path) == before


def cannot_exchange(*folders):
    raise OSError


@pytest.mark.parametrize("output", [".", "fused", "onnx/fused", "..", "../..", "../in"])
def test_an_output_that_overlaps_the_input_is_refused(tmp_path, source, output):
    refused(tmp_path, "is never changed", source, source / output)


def test_links_do_not_hide_an_overlap(tmp_path, source):
    link(tmp_path / "alias", source)
    refused(tmp_path, "is never changed", source, tmp_path / "alias" / "fused")
    link(tmp_path / "out" / "onnx", source / "onnx")
    refused(tmp_path, "this is a link", source, tmp_path / "out")
    fuser.fuse(source, tmp_path / "other")
    link(source / "c.onnx", tmp_path / "other" / "a.onnx")
    refused(tmp_path, "a link into this folder", source, tmp_path / "other")


def test_other_bad_places_are_refused(tmp_path, source):
    out = tmp_path / "out"
    refused(tmp_path, "does not exist", source, out / "deeper")
    refused(tmp_path, "this is a file", source, put(tmp_path, {"file": ""}) / "file")
    refused(tmp_path, "the output must be one too", source, tmp_path / "fused.onnx")
    refused(tmp_path, "cannot go into the input", source, out, report=source / "config.json")
    refused(tmp_path, "would overwrite a file of the output", source, out, report=out / "config.json")
    refused(tmp_path, "would overwrite a file of the output", source, out, report=out / record.NAME)
    refused(tmp_path, "cannot have one name", source, tmp_path / "x.json", report=tmp_path / "x.json")
    refused(tmp_path, "must end in", source, out, report=out / "report.txt")


@pytest.mark.parametrize("exchanges", [True, False])
def test_a_second_run_replaces_only_what_the_first_wrote(tmp_path, source, monkeypatch, exchanges):
    if not exchanges:
        monkeypatch.setattr(writing, "_exchange", cannot_exchange)
    theirs = {
        "notes.txt": "mine",
        "old.onnx.data": "mine",
        "config.json": (source / "config.json").read_text(),
    }
    out = put(tmp_path / "out", theirs)
    monkeypatch.chdir(out)
    fuser.fuse(source, ".", target="fuser")
    (out / "tokenizer/vocab.txt").write_text("edited")
    shutil.rmtree(source)
    smaller = put(source, {"a.onnx": unpack_chain(2)})
    fuser.fuse(smaller, ".")
    fuser.fuse(smaller, tmp_path / "fresh")
    kept = {name: text.encode() for name, text in {**theirs, "tokenizer/vocab.txt": "edited"}.items()}
    assert visible(out) == visible(tmp_path / "fresh") | kept
    assert Path.cwd().samefile(out) and not (out / "onnx").exists()
    assert [path.name for path in (*tmp_path.glob(".*"), *out.glob(".*"))] == [record.NAME]


@pytest.mark.parametrize("name", ["a.onnx", "config.json", "onnx/b.onnx.data", "onnx", "a.onnx/inside"])
def test_a_file_that_we_did_not_write_is_never_replaced(tmp_path, source, name):
    refused(tmp_path, "in the way|a link or a file", source, put(tmp_path / "out", {name: "mine"}))


def test_nor_is_one_that_was_edited(tmp_path, source):
    fuser.fuse(source, tmp_path / "out")
    refused(tmp_path, "has changed since", source, put(tmp_path / "out", {"config.json": "edited"}))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it has no such names")
@pytest.mark.parametrize("name", ["a:b.txt", "c\\..\\d"])
def test_a_second_run_knows_its_files_by_any_name(tmp_path, source, name):
    for text in ("first", "second"):
        fuser.fuse(put(source, {name: text}), tmp_path / "out")
        assert (tmp_path / "out" / name).read_text() == text


def test_each_input_keeps_its_own_results_in_one_output(tmp_path):
    out, files = tmp_path / "out", {"config.json": "shared"}
    first, second = (put(tmp_path / x, {f"{x}.onnx": unpack_chain(), f"{x}.txt": x, **files}) for x in "ab")
    for source in (first, second):
        fuser.fuse(source, out, target="fuser")
    before = visible(out)
    assert before.keys() == {"a.onnx", "a.txt", "b.onnx", "b.txt", "config.json", FILE_NAME}
    assert str(tmp_path) not in (out / record.NAME).read_text()
    for source, left in ((first, {"b.txt", "config.json", FILE_NAME}), (second, set())):
        for name in (f"{source.name}.txt", "config.json"):
            (source / name).unlink()
        fuser.fuse(source, out)
        assert visible(out).keys() == {"a.onnx", "b.onnx", *left}


@pytest.mark.parametrize(
    "files", [{"a.onnx": unpack_chain(2)}, {"c.onnx": unpack_chain(), "config.json": ""}]
)
def test_another_input_cannot_take_a_name(tmp_path, source, files):
    fuser.fuse(source, tmp_path / "out")
    refused(tmp_path, "written from another input", put(tmp_path / "other", files), tmp_path / "out")


def test_an_input_that_was_moved_is_the_same_one(tmp_path, source):
    fuser.fuse(source, tmp_path / "out", target="fuser")
    fuser.fuse(source.rename(tmp_path / "moved"), tmp_path / "out")
    fuser.fuse(tmp_path / "moved", tmp_path / "fresh")
    assert visible(tmp_path / "out") == visible(tmp_path / "fresh")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kept.onnx", "backup", ".hidden"])
def test_a_copy_of_a_model_keeps_its_data_until_it_is_gone(tmp_path, source, name):
    out = tmp_path / "out"
    fuser.fuse(source, out)
    first, kept = visible(out).keys(), shutil.copy(out / "onnx/b.onnx", out / "onnx" / name)
    write(unpack_chain(2), source / "onnx" / "b.onnx", lambda _: "other.bin")
    (source / "onnx" / "weights.bin").unlink()
    for _ in range(2):
        fuser.fuse(source, out)
        assert_computes(kept, unpack_chain(1))
        assert_computes(out / "onnx/b.onnx", unpack_chain(2))
    kept.unlink()
    fuser.fuse(source, out)
    assert visible(out).keys() == first


@pytest.mark.slow
def test_a_copy_of_a_model_keeps_the_library_that_it_needs(tmp_path, source):
    out = tmp_path / "out"
    fuser.fuse(source, out, target="fuser")
    kept = shutil.copy(out / "a.onnx", out / "kept.onnx")
    for target in ("onnxruntime", "fuser", "onnxruntime"):
        fuser.fuse(source, out, target=target)
        assert (out / FILE_NAME).exists()
    assert not (out / "onnx" / FILE_NAME).exists()
    kept.unlink()
    fuser.fuse(source, out)
    assert not (out / FILE_NAME).exists()


def test_an_edited_model_of_a_record_of_version_1_keeps_its_companions(tmp_path, source):
    out = put(tmp_path / "out", {"old.onnx": "edited", "vocab.txt": "a b"})
    files = {"old.onnx": "0" * 64, "vocab.txt": record.digest(out / "vocab.txt")}
    put(out, {record.NAME: {"format_version": 1, "sha256": files}})
    for _ in range(2):
        fuser.fuse(source, out)
        assert (out / "vocab.txt").exists()
    refused(tmp_path, "has changed since", put(tmp_path / "old", {"old.onnx": unpack_chain()}), out)


def test_an_edited_model_keeps_its_data_when_the_input_drops_it(tmp_path, source):
    fuser.fuse(source, tmp_path / "out")
    with (tmp_path / "out/onnx/b.onnx").open("ab") as file:
        file.write(b"\x32\x04mine")  # a doc string
    shutil.rmtree(source / "onnx")
    fuser.fuse(source, tmp_path / "out")
    assert_computes(tmp_path / "out/onnx/b.onnx", unpack_chain(1))


def test_a_run_on_one_file_takes_no_data_from_another_model(tmp_path, source):
    out = tmp_path / "out" / "onnx"
    fuser.fuse(source, out.parent)
    refused(tmp_path, "the weights of 'b.onnx' are in this file", unpack_chain(), out / "b.onnx.data")
    kept = shutil.copy(out / "b.onnx", out / "b.bak")
    fuser.fuse(unpack_chain(2), out / "b.onnx", save_as_external_data=True)
    assert_computes(kept, unpack_chain(1))


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_the_record_of_another_input_is_carried_on(tmp_path, source, version):
    text = (HERE / "data" / f"record_v{version}.json").read_text().replace("notes.txt", "model.onnx")
    out = put(tmp_path / "out", {"old/model.onnx": "old", record.NAME: text})
    for _ in range(2):
        fuser.fuse(source, out)
        assert (out / "old/model.onnx").read_text() == "old"
    assert [*record.read(out)[0].sha256] == ["old/model.onnx"]


def test_a_record_of_version_1_is_read_and_cannot_reach_outside(tmp_path, source):
    text = (HERE / "data" / "record_v1.json").read_text()
    out = put(tmp_path / "out", {"old/notes.txt": "old", record.NAME: text})
    fuser.fuse(source, out)
    assert not (out / "old").exists()
    put(tmp_path, {"notes.txt": "old", f"second/{record.NAME}": text.replace("old/", "../")})
    fuser.fuse(source, tmp_path / "second")
    assert (tmp_path / "notes.txt").exists()
    refused(tmp_path, "needs a newer", source, put(out, {record.NAME: {"format_version": 3}}))
    refused(tmp_path, "damaged", source, put(out, {record.NAME: "[]"}))


@pytest.mark.parametrize("exists", [False, True])
def test_a_failure_in_the_last_model_leaves_nothing(tmp_path, source, exists):
    def fail_late(done, total):
        if done > total // 2:
            raise fuser.CheckError("it failed")

    if exists:
        fuser.fuse(source, tmp_path / "out", target="fuser")
    refused(tmp_path, r"b\.onnx: it failed", source, tmp_path / "out", progress=fail_late)


def test_a_file_in_use_undoes_the_moves_before_it(tmp_path, source, monkeypatch):
    fuser.fuse(source, tmp_path / "out", target="fuser")
    rename = Path.rename

    def as_on_windows(path, target):
        if path.name == "config.json" and target.parent.name == "old":
            raise PermissionError(13, "used by another process")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", as_on_windows)
    refused(tmp_path, "used by another process", source, tmp_path / "out")


@pytest.mark.skipif(sys.platform == "win32", reason="it exchanges no folders")
def test_a_file_that_arrives_during_the_update_is_kept(tmp_path):
    out = put(tmp_path / "out", {"one": "1"})
    with writing.swapped_out(out, (), put(tmp_path / "new", {"two": "2"})):
        put(out, {"late/three": "3"})
    assert visible(out) == {"one": b"1", "late/three": b"3"}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it needs fork and signals")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
@pytest.mark.parametrize("start", ["absent", "written", "unexchangeable"])
def test_a_signal_after_every_system_call(tmp_path, name, start):
    command = [sys.executable, "-m", "tests.fusing.interrupter", name, start, tmp_path]
    subprocess.run(command, cwd=HERE.parents[1], check=True)
    old, new = ({}, NEW) if start == "absent" else (OLD | THEIRS, NEW | THEIRS)
    states = [visible(tmp_path / str(moment) / "out") for moment in range(len(list(tmp_path.iterdir())))]
    assert states[0] == old and states[-1] == new and len(states) > 10
    for moment, state in enumerate(states):
        if (name, start) == ("SIGKILL", "unexchangeable"):
            # Some files may be missing. A model that is there has all else, and from its own run.
            whole = next(each for each in (old, new) if state.items() <= each.items())
            models = {name for name in whole if name.endswith(".onnx")}
            assert THEIRS.items() <= state.items()
            assert not models & state.keys() or whole.keys() - models <= state.keys()
        else:
            assert state in (old, new)
        if state and state != states[moment - 1]:
            write_folder(tmp_path / str(moment) / "out", {"again.onnx": b""})
            assert visible(tmp_path / str(moment) / "out").keys() - THEIRS.keys() == {"again.onnx"}
