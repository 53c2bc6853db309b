"""What `--version`, `info` and `targets` say about this installation."""

import platform
from importlib import metadata


def version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(not installed as a package)"


def version_rows() -> list[tuple[str, str]]:
    # Its GPU builds have other distribution names, so ask the module.
    import onnxruntime

    return [
        ("onnx-fuser", version("onnx-fuser")),
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        *((name, version(name)) for name in ("numpy", "onnx", "onnx-ir")),
        ("onnxruntime", onnxruntime.__version__),
        ("providers", ", ".join(onnxruntime.get_available_providers())),
    ]


def target_rows() -> list[tuple[str, str, str, str]]:
    from fuser.targets import shipped

    return [
        (
            profile.name,
            profile.runtime,
            ", ".join(profile.accuracies),
            f"{min(profile.block_sizes)} to {max(profile.block_sizes)}",
        )
        for profile in shipped()
    ]
