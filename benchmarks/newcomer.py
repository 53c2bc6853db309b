"""An encoder and a speech model, as int4 QDQ, through the commands a new user would type.

python -m benchmarks.newcomer [--models NAME...] [--no-bench]
"""

import argparse
import contextlib
import shutil
import tempfile
from pathlib import Path

from benchmarks.hub import CACHE, cached, export_with_optimum, quantize_to_qdq
from fuser import cli

FOLDER = CACHE / "newcomer"


def float_minilm() -> Path:
    return cached(FOLDER / "minilm_float.onnx", _download_minilm)


def float_whisper() -> Path:
    """The folder of one export, which gives both the encoder and the merged decoder."""
    folder = FOLDER / "whisper-float"
    if not (folder / "decoder_model_merged.onnx").exists():  # optimum writes it last
        export_with_optimum("openai/whisper-tiny", "automatic-speech-recognition-with-past", folder)
    return folder


def _download_minilm(output: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), output)


def _minilm(output: Path) -> None:
    quantize_to_qdq(float_minilm(), output)


def _whisper(output: Path) -> None:
    quantize_to_qdq(float_whisper() / output.name.removeprefix("whisper_"), output)


MODELS = {"minilm": _minilm, "whisper_encoder_model": _whisper, "whisper_decoder_model_merged": _whisper}


def walk_through(model: Path, *, bench: bool) -> bool:
    """Whether every command succeeded."""
    commands = [["explain", str(model)]]
    for target in ("onnxruntime", "fuser"):
        commands.append(["fuse", str(model), f"{target}.onnx", "--target", target])
        commands.append(["verify", str(model), f"{target}.onnx"])
        commands.append(
            ["fuse", str(model), f"{target}_int8.onnx", "--target", target, "--accuracy", "int8", "--check"]
        )
    if bench:
        commands.append(["bench", str(model), *(command[2] for command in commands if command[0] == "fuse")])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        failures = sum(_run(command) != 0 for command in commands)
    return not failures


def _run(command: list[str]) -> int:
    print("\n$ onnx-fuser", *command, flush=True)
    return cli.main(command)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.newcomer", description=__doc__.splitlines()[0]
    )
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--no-bench", action="store_true", help="check the models, and time nothing")
    options = parser.parse_args()
    failed = [
        name
        for name in options.models
        if not walk_through(cached(FOLDER / f"{name}.onnx", MODELS[name]), bench=not options.no_bench)
    ]
    if failed:
        raise SystemExit(f"a command failed for {', '.join(failed)}")


if __name__ == "__main__":
    main()
