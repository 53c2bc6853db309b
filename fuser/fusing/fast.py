"""The options that `--fast` stands for, as far as the target and the other options tell.

What depends on the model is left out later: by `members.py` in a folder, and by the passes.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from fuser.backends import backend_for
from fuser.formats import BLOCK
from fuser.kernels import library
from fuser.targets import Form

if TYPE_CHECKING:
    from fuser.fusing.options import Options

T = TypeVar("T", bound="Options")
NO_PADDING_IN_GENAI = "it is only for an encoder with a mask"


def with_fast(options: T, *, has_target: bool) -> T:
    """An option that was given stays as it is. So does one that such an option needs."""
    if not has_target:
        options = _implying(options, "target", "fuser")
        if reason := library.missing():
            left_out = {"target": f"{reason}; this is the fastest for stock onnxruntime"}
            options = replace(options, target="onnxruntime", implied=frozenset(), left_out=left_out)
    profile, caches = options.profile, backend_for(options.profile).caches
    wanted: dict[str, object] = {"accuracy": "int8", "skip_padding": True}
    wanted |= {"quantize": "int8"} if options.bits is None else {}
    wanted |= {"cache_type": "float16", "last_logits": True} if options.genai else {}
    if options.cache_type is None:
        wanted["shared_cache"] = True
    elif not options.shared_cache:
        options = replace(options, shared_cache=True, needed=frozenset({"shared_cache"}))
    for name, value in wanted.items():
        options = options if getattr(options, name) else _implying(options, name, value)

    accuracy = "int8" if "int8" in profile.accuracies else "exact"
    forms = (Form("matmul", 8, BLOCK, "float32", zeros, accuracy) for zeros in ("none", "packed"))
    gains = any(not profile.rejects(form) and profile.cost(form) < 1 for form in forms)
    gains |= bool(options.keep_float or options.calibrate)
    reasons = {
        "accuracy": accuracy != "int8" and f"{profile.name} has no int8 mode",
        "quantize": not gains and f"{profile.name} has no 8-bit product that is known to beat a float one",
        "shared_cache": "attention" in options.skip and "--skip names the attention",
        "cache_type": not caches.converts_caches and "only --target fuser converts a cache",
        "skip_padding": options.genai and NO_PADDING_IN_GENAI,
    }
    return options.without({name: why for name, why in reasons.items() if why and name in options.implied})


def _implying(options: T, name: str, value: object) -> T:
    return replace(options, implied=options.implied | {name}, **{name: value})  # type: ignore[arg-type]
