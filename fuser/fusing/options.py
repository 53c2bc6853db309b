"""The keywords of `fuse`, checked before any work is done."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fuser.backends import backend_for
from fuser.contracts.passes import Job, PassOptions
from fuser.errors import FuserError, flag
from fuser.formats import ACCURACIES
from fuser.fusing.fast import with_fast
from fuser.pipeline import skipped, words_of
from fuser.registry import check_traits
from fuser.storage.spool import Spool
from fuser.targets import Profile, load_profile

if TYPE_CHECKING:
    from fuser.run.inputs.given import Inputs, InputShapes

StrPath = str | PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Options(PassOptions):
    target: StrPath
    runtime_version: str | None
    calibrate: StrPath | None
    strict: bool
    input_shapes: "InputShapes | None"
    inputs: "Inputs | None"
    rtol: float | None
    atol: float | None
    save_as_external_data: bool
    report: StrPath | None
    is_built: bool = False
    """The input was built from a checkpoint, so no program counts on its inputs and outputs yet."""

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """From the arguments of a call to `fuse`."""
        given = {each.name: arguments[each.name] for each in fields(cls) if each.name in arguments}
        given["shared_cache"] = given["shared_cache"] or given["genai"]
        given["skip"] = skipped(() if given["skip"] is None else given["skip"])
        given["keep_float"] = words_of(given["keep_float"] or (), "keep_float takes patterns")
        has_target = given["target"] is not None
        options = cls(**given if has_target else given | {"target": "onnxruntime"})
        options = with_fast(options, has_target=has_target) if options.fast else options
        options._validate()
        return options

    @cached_property
    def profile(self) -> Profile:
        profile = load_profile(self.target)
        check_traits(profile)
        return profile if self.runtime_version is None else profile.for_release(self.runtime_version)

    @property
    def limits(self) -> dict[str, Any]:
        """The keywords that `check` gives to `verify`."""
        return {name: getattr(self, name) for name in ("input_shapes", "inputs", "rtol", "atol")}

    def job(self, source: Path | None, output: Path | None) -> Job:
        shared = {each.name: getattr(self, each.name) for each in fields(PassOptions)}
        return Job(**shared, backend=backend_for(self.profile), spool=Spool(output), path=source)

    def _validate(self) -> None:
        self._validate_accuracy()
        self._validate_cache()
        if self.quantize not in (None, "int8", "int4"):
            raise FuserError(f"--quantize must be int8 or int4, and not {self.quantize!r}")
        if self.bits is not None:
            if self.quantize is not None:
                raise FuserError("--bits chooses the widths itself, so it cannot be given with --quantize")
            if not isinstance(self.bits, int | float) or not 2 <= self.bits <= 16:
                raise FuserError(f"--bits must be a number from 2 to 16, and not {self.bits!r}")
        if self.calibrate is not None and not self.quantizes:
            raise FuserError("--calibrate has no effect without --quantize or --bits")
        if not isinstance(self.calibrate, str | PathLike | None):
            raise FuserError(f"calibrate must be self, none or a file, and not {self.calibrate!r}")
        if self.calibrate is not None and self.calibrate not in ("self", "none"):
            from fuser.fusing.sampling.files import check_file  # it loads onnxruntime

            check_file(Path(self.calibrate))
        if not self.check and (unused := [name for name, value in self.limits.items() if value is not None]):
            raise FuserError(f"{flag(unused[0])} has no effect without --check")

    def _validate_accuracy(self) -> None:
        profile, accuracy = self.profile, self.accuracy
        if accuracy is not None and accuracy not in ACCURACIES:
            raise FuserError(f"accuracy must be exact, int16 or int8, and not {accuracy!r}")
        if accuracy is not None and accuracy not in profile.accuracies:
            offered = " and ".join(profile.accuracies)
            raise FuserError(
                f"target {profile.name} has no {accuracy} mode, only {offered}; --target fuser has it"
            )

    def _validate_cache(self) -> None:
        if self.cache_type not in (None, "float16", "int8"):
            raise FuserError(f"--cache-type must be float16 or int8, and not {self.cache_type!r}")
        if self.cache_type is not None and not self.shared_cache:
            raise FuserError("--cache-type has no effect without --shared-cache")
        if self.shared_cache and "attention" in self.skip:
            raise FuserError(
                "--shared-cache cannot be applied: it needs the attention pass, which --skip leaves out"
            )
