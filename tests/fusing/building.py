"""Small folders of models."""

import json
import os

import onnx
import pytest

from tests.io.models import unpack_chain, write
from tests.models.exports import export

CONFIG = {"max_position_embeddings": 128, "eos_token_id": 1}


def put(folder, files):
    """Text as it is, a dict as JSON, and a model as a file."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, onnx.ModelProto):
            onnx.save(content, folder / name)
        else:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def two_models(folder):
    """One of them is in a subfolder, and has a data file."""
    write(unpack_chain(1), folder / "onnx" / "b.onnx", lambda _: "weights.bin")
    return put(folder, {"a.onnx": unpack_chain(), "config.json": CONFIG, "tokenizer/vocab.txt": "a b"})


def decoder(folder, name="optimum_llama", **config):
    return put(folder, {"model.onnx": export(name), "config.json": CONFIG | config, "tokenizer.json": {}})


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.symlink_to(os.path.relpath(target, path.parent), target_is_directory=target.is_dir())
    except OSError:
        pytest.skip("this system makes no symbolic links")
    if not path.is_symlink():  # Wine reports success
        pytest.skip("this system makes no symbolic links")


def visible(folder):
    """The bytes of each file that is not hidden."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if "/." not in f"/{name}"}
