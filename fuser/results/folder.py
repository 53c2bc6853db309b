"""The report of a run on a folder. Its fields are the JSON form's, so they only ever grow."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from fuser.results.report import Report, Status
from fuser.results.verification import Verification

Omission = Literal["checkpoint", "stale-data", "library", "hidden", "link"]


@dataclass(frozen=True)
class FolderReport:
    """Every model of a folder and of its subfolders, and the files that went with them."""

    source: str
    output: str | None
    models: tuple[Report, ...]
    """Each one's `source` and `output` are paths inside this report's."""
    copied: tuple[str, ...] = ()
    """The other files of the output, by their paths inside it."""
    notes: tuple[str, ...] = ()
    left_out: Mapping[str, Omission] = field(default_factory=dict, hash=False)
    """Each file or folder of the input that the output lacks, and why."""

    def count(self, status: Status) -> int:
        return sum(model.count(status) for model in self.models)

    def __str__(self) -> str:
        from fuser.report.summary import PrintableFolderReport

        return str(PrintableFolderReport(**vars(self)))

    def __repr__(self) -> str:
        return f"<FolderReport of {self.source}: {len(self.models)} models>"


@dataclass(frozen=True)
class FolderResult:
    report: FolderReport
    verifications: Mapping[str, Verification]
    """What `check` found, by each model's path inside the folder."""
