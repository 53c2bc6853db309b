import gc
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx_ir as ir
import psutil
import pytest

import fuser
from fuser import io
from fuser.io.write import saving
from fuser.probing.model_builder import model_of
from fuser.storage import spool
from fuser.storage.spool import Spool
from tests.io.models import (
    assert_computes,
    contents,
    first_output,
    info,
    point_to,
    tensor,
    unpack_chain,
    write,
)


def copy(given, output, **options):
    source = io.load(given)
    io.save(source.model, output, source=source, **options)


def holding(sizes):
    tensors = [tensor(f"t{i}", np.full(size, i, np.uint8)) for i, size in enumerate(sizes)]
    return model_of([], [], [info(item.name, item.dims, item.data_type) for item in tensors], tensors)


def entries(path):
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    return [{entry.key: entry.value for entry in item.external_data} for item in tensors]


def test_data_is_aligned_and_small_tensors_stay_inline(tmp_path):
    model = holding([1023, 1025, 1027, 4099, 5001, (1 << 20) + 1])
    copy(model, tmp_path / "m.onnx", external_data=True)
    small, *large = entries(tmp_path / "m.onnx")
    assert small == {}
    assert [int(entry["offset"]) for entry in large] == [0, 1088, 4096, 12288, 65536]
    assert {entry["location"] for entry in large} == {"m.onnx.data"}
    loaded = onnx.load(tmp_path / "m.onnx").graph.initializer
    assert [item.raw_data for item in loaded] == [item.raw_data for item in model.graph.initializer]


def test_a_model_past_the_limit_gets_a_data_file(tmp_path, monkeypatch):
    for limit, expected in ((5000, ["m.onnx"]), (4001, ["m.onnx", "m.onnx.data"]), (5000, ["m.onnx"])):
        monkeypatch.setattr(saving, "LARGEST_FILE", limit)
        copy(holding([2000, 2000]), tmp_path / "m.onnx")
        assert sorted(contents(tmp_path)) == expected


def test_bytes_shared_in_the_input_are_written_once(tmp_path):
    model = holding([2048, 2048])
    (tmp_path / "w.bin").write_bytes(bytes(2048))
    for item in model.graph.initializer:
        point_to(item, location="w.bin")
    copy(write(model, tmp_path / "m.onnx"), tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").stat().st_size == 2048


@pytest.mark.parametrize("external", [False, True])
def test_a_repeated_run_writes_the_same_files(external, tmp_path):
    fuser.fuse(unpack_chain(), tmp_path / "m.onnx", save_as_external_data=external)
    first = contents(tmp_path)
    fuser.fuse(unpack_chain(), tmp_path / "m.onnx", save_as_external_data=external)
    assert contents(tmp_path) == first


@pytest.mark.parametrize("location", [None, "m.onnx.data", "own.bin"])
def test_output_is_the_input(location, tmp_path):
    path = write(unpack_chain(), tmp_path / "m.onnx", location and (lambda name: location))
    path.chmod(0o640)
    mode = path.stat().st_mode
    result = fuser.fuse(path, path)
    assert_computes(path, unpack_chain())
    assert result.model == onnx.load(path, load_external_data=False)
    used = {entry["location"] for entry in entries(path) if entry}
    assert set(contents(tmp_path)) == {"m.onnx", *used, *({location} & {"own.bin"})}
    assert {(tmp_path / name).stat().st_mode for name in ("m.onnx", *used)} == {mode}


def test_data_that_the_input_needs_is_never_touched(tmp_path):
    output = write(unpack_chain(), tmp_path / "out.onnx", lambda name: "out.onnx.data")
    given = tmp_path / "renamed.model"
    given.write_bytes(output.read_bytes())
    data = (tmp_path / "out.onnx.data").read_bytes()
    fuser.fuse(given, output)
    assert (tmp_path / "out.onnx.data").read_bytes() == data
    assert_computes(output, given)
    with pytest.raises(fuser.FuserError, match="the input's weights are in this file"):
        fuser.fuse(given, tmp_path / "out.onnx.data")


def test_data_of_a_backup_or_a_model_in_memory_is_kept(tmp_path):
    path = write(unpack_chain(), tmp_path / "a" / "m.onnx", lambda name: "m.onnx.data")
    path.with_name("m.onnx.bak").write_bytes(path.read_bytes())
    fuser.fuse(path, path)
    assert path.with_name("m.onnx.data").exists()
    path = write(unpack_chain(), tmp_path / "b" / "m.onnx", lambda name: "m.onnx.data")
    fuser.fuse(ir.load(path), path)
    assert path.with_name("m.onnx.data").exists()


def test_a_link_is_replaced_and_its_target_stays_whole(tmp_path):
    target = write(unpack_chain(), tmp_path / "target", lambda name: "m.onnx.data")
    before = contents(tmp_path)
    (tmp_path / "m.onnx").symlink_to("target")
    fuser.fuse(tmp_path / "m.onnx", tmp_path / "m.onnx")
    assert contents(tmp_path).items() > before.items()
    assert_computes(tmp_path / "m.onnx", target)


def test_check_sees_a_loadable_copy_and_can_stop_the_save(tmp_path):
    path = write(unpack_chain(), tmp_path / "m.onnx", lambda name: "m.onnx.data")
    before = contents(tmp_path)

    def check(staged):
        np.testing.assert_array_equal(first_output(staged), first_output(unpack_chain(seed=1)))
        # Another run in this folder must not take the copy for abandoned.
        io.write_text(tmp_path / "note", "text")
        (tmp_path / "note").unlink()
        assert staged.exists()
        raise fuser.CheckError("stop")

    with pytest.raises(fuser.CheckError):
        copy(unpack_chain(seed=1), path, external_data=True, check=check)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (".", "is a folder"),
        ("absent/m.onnx", "does not exist"),
        ("m" * 300, "too long"),
        ("a\0", "valid path"),
    ],
    ids=lambda value: value[:12].strip("\0"),
)
def test_unwritable_output(name, cause, tmp_path):
    with pytest.raises(fuser.FuserError, match=cause):
        fuser.fuse(unpack_chain(), tmp_path / name)
    assert not contents(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("external", [False, True])
def test_memory_follows_the_largest_tensor(external, tmp_path):
    size = 2 << 20
    path = write(holding([size] * 12), tmp_path / "m.onnx", (lambda name: "w.bin") if external else None)
    tracemalloc.start()
    try:
        copy(path, tmp_path / "out.onnx")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * size


def open_files(folder):
    """On Windows a temporary file has a name until it is closed."""
    return len(list(folder.iterdir())) if sys.platform == "win32" else psutil.Process().num_fds()


@pytest.mark.slow
def test_spool_spills_to_a_nameless_file_that_lives_as_long_as_its_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 10_000)
    gc.collect()
    before = open_files(tmp_path)
    arrays = [
        np.random.default_rng(seed).standard_normal((40, 30)).astype(np.float32).T for seed in range(16)
    ]
    add = Spool(tmp_path / "out.onnx").add
    with ThreadPoolExecutor(2) as pool:
        tensors = list(pool.map(add, map(iter, arrays), [ir.DataType.FLOAT] * 16, [(30, 40)] * 16))
        del add
        np.testing.assert_array_equal(list(pool.map(np.asarray, tensors)), arrays)
    assert open_files(tmp_path) == before + 1
    assert sys.platform == "win32" or not contents(tmp_path)
    del tensors
    gc.collect()
    assert open_files(tmp_path) == before


def test_spool_takes_raw_bytes_of_the_right_size():
    packed = np.array([0x21, 0x0F], np.uint8)
    assert Spool(None).add(packed, ir.DataType.INT4, [3]).numpy().astype(int).tolist() == [1, 2, -1]
    for count in (2, 5):
        with pytest.raises(ValueError, match="bytes"):
            Spool(None).add(packed, ir.DataType.INT4, [count])
