"""Says what a file is, when it is not an ONNX model."""

import re

_EXPORT = "not an ONNX model; export the model to ONNX first"
_KINDS = (
    (rb"version https://git-lfs", "this is a Git LFS pointer, not the file itself; run `git lfs pull`"),
    (rb"GGUF", f"this is a GGUF file, {_EXPORT}"),
    (rb"....ORTM", "this is an .ort file, not an ONNX model; use the .onnx file that it was made from"),
    (rb"....TFL3", f"this is a TensorFlow Lite file, {_EXPORT}"),
    (rb"....\0\0\0\0\{\s*[\"}]", f"this is a safetensors file, {_EXPORT}"),
    (rb"PK\x03\x04", f"this is a PyTorch checkpoint or another zip archive, {_EXPORT}"),
    (rb"\x80[\x02-\x05]", f"this is a PyTorch checkpoint or another pickle, {_EXPORT}"),
    (rb"\x89HDF", f"this is an HDF5 file, {_EXPORT}"),
    (rb"\x1f\x8b", "this is a gzip archive, not an ONNX model; unpack it first"),
    (rb"\s*<(?i:!doctype html|html)", "this is a web page, not an ONNX model; download the file itself"),
    (rb"\s*(\{\s*\"|ir_version:|<\s*ir_version)", "this is text, not a binary ONNX model"),
)

HEAD_BYTES = 64
POINTER = b"version https://git-lfs"


def other_format(head: bytes) -> str | None:
    return next((cause for magic, cause in _KINDS if re.match(magic, head, re.DOTALL)), None)
