"""Fuses every model of a folder, and gives the output all else that a runtime needs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

from fuser.backends import backend_for
from fuser.errors import CheckError, FuserError, shown
from fuser.fusing.genai.configs import Configs
from fuser.fusing.members import Member, decoders_among, options_for_each
from fuser.fusing.model import fuse_model
from fuser.fusing.options import Options
from fuser.io.folders import record
from fuser.io.folders.listing import Listing, is_model
from fuser.io.folders.record import Ownership
from fuser.io.folders.writing import check_apart, copy, lies_in, writing
from fuser.kernels import library
from fuser.report.files import check_report_form, check_report_path, write_report
from fuser.report.summary import PrintableFolderReport
from fuser.results.report import FolderReport, FolderResult, Report
from fuser.results.runs import Verification


def fuse_folder(root: Path, output: Path | None, options: Options) -> FolderResult:
    listing = Listing.of(root)
    if output is not None:
        check_apart(root, listing.names, output)
        if is_model(output.name) and not output.is_dir():
            raise FuserError(
                f"{shown(root)}: this is a folder, so the output must be one too; to write "
                f"{shown(output)}, name a model file, such as {listing.models[0]!r}"
            )
    run = _FolderJob(listing, output, options)
    if options.report is not None:
        _check_report(Path(options.report), listing, output, run.planned)
    if output is None:
        run.fuse_models()
    else:
        with writing(output, run.origin(), run.planned) as (stage, ownership):
            run.fuse_models(stage, ownership)
            for name, source in run.copies.items():
                copy(source, stage / name)
            run.configs.write(stage)
    result = FolderResult(run.report(), run.verifications)
    if options.report is not None:
        write_report(result.report, options.report)
    return result


class _FolderJob:
    """All that can be refused before the work is refused when this is made."""

    def __init__(self, listing: Listing, output: Path | None, options: Options) -> None:
        self._listing, self._output = listing, output
        self._is_for_genai = options.genai
        members = [Member.of(listing, name) for name in listing.models]
        decoders = decoders_among(members, options)
        self._work = list(options_for_each(options, members, decoders))
        self.configs = Configs(listing, decoders, options)
        copied, self._left_out = listing.companions({path for each in members for path in each.data_files})
        self.copies = {name: listing.root / name for name in copied if name not in self.configs.names}
        if output is not None and backend_for(options.profile).caches.needs_library:
            beside = (PurePosixPath(member.name).with_name(library.FILE_NAME) for member in members)
            self.copies |= dict.fromkeys(map(str, beside), Path(library.path()))
        self.planned = {**dict.fromkeys([*listing.models, *self.configs.names]), **self.copies}
        self._reports: list[Report] = []
        self.verifications: dict[str, Verification] = {}

    def origin(self) -> record.Origin:
        read = [name for name in self._listing.names if name not in self._left_out]
        return record.Origin.of(self._listing.root, read)

    def fuse_models(self, stage: Path | None = None, ownership: Ownership | None = None) -> None:
        for member, options, _ in self._work:
            staged, suffix = stage and stage / member.name, member.data_suffix
            if staged is not None and ownership is not None:
                staged.parent.mkdir(parents=True, exist_ok=True)
                suffix = ownership.data_suffix(member.name, suffix)
            self._fuse(member, staged, options, suffix)

    def _fuse(self, member: Member, staged: Path | None, options: Options, suffix: str) -> None:
        """Keeps only the findings, so that memory and temporary files are those of one model."""
        others = [other.path for other, _, _ in self._work if other is not member]
        try:
            result = fuse_model(member.path, staged, options, suffix, others)
        except FuserError as error:
            message = str(error)
            if place := self._place(member.name):
                message = message.replace(str(staged), place)
            if self._is_for_genai:
                message = message.replace(
                    "--shared-cache cannot", "--shared-cache, which --genai implies, cannot"
                )
            if member.path.name not in message:
                message = f"{shown(member.path)}: {message}"
            if isinstance(error, CheckError):
                raise CheckError(message, error.report, error.verification) from error
            raise FuserError(message) from error
        self._reports.append(replace(result.report, output=self._place(member.name)))
        if result.verification is not None:
            self.verifications[member.name] = result.verification

    def _place(self, name: str = "") -> str | None:
        return None if self._output is None else str(self._output / name)

    def report(self) -> FolderReport:
        notes = [
            f"{member.name} is fused without {' and '.join(flags)}, as it is no such decoder"
            for member, _, flags in self._work
            if flags
        ]
        return PrintableFolderReport(
            str(self._listing.root),
            self._place(),
            tuple(self._reports),
            tuple(sorted([*self.copies, *self.configs.names])) if self._output else (),
            (*notes, *self.configs.notes),
            {k: v for k, v in self._left_out.items() if k not in self.copies} if self._output else {},
        )


def _check_report(report: Path, listing: Listing, output: Path | None, planned: Mapping[str, object]) -> None:
    if lies_in(report.parent, listing.root) or any(lies_in(listing.root / x, report) for x in listing.names):
        raise FuserError(f"{shown(report)}: the report cannot go into the input, which is never changed")
    if output is not None and report.resolve() in {(output / x).resolve() for x in (*planned, record.NAME)}:
        raise FuserError(f"{shown(report)}: the report would overwrite a file of the output")
    if output is not None and report.resolve() == output.resolve():
        raise FuserError(f"{shown(report)}: the report and the output folder cannot have one name")
    if output is not None and not output.exists() and report.parent.resolve() == output.resolve():
        check_report_form(report)
    else:
        check_report_path(report)
