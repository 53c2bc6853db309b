"""Fuses every model of a folder, and gives the output all else that a runtime needs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from fuser.accounting.building import fast_note
from fuser.backends import backend_for
from fuser.errors import CheckError, FuserError, OptionError, shown
from fuser.fusing.genai.configs import Configs
from fuser.fusing.genai.whisper import check_pair, is_whisper
from fuser.fusing.members import (
    Member,
    applicable,
    decoders_among,
    members_of,
    options_for_each,
    pairs_of,
    passes_caches,
)
from fuser.fusing.model import FuseResult, fuse_model
from fuser.fusing.options import Options
from fuser.fusing.rewiring.folder import rewired
from fuser.io.folders import record
from fuser.io.folders.listing import Listing, is_model
from fuser.io.folders.writing import check_apart, check_folder, copy, lies_in, writing
from fuser.kernels import library
from fuser.report.files import check_report_form, check_report_path, write_report
from fuser.report.summary import PrintableFolderReport
from fuser.results.report import Caution, FolderResult, Report, Suggestion
from fuser.results.runs import Verification

_WHISPER_IN_GENAI = Suggestion(
    "--genai", None, "each token", "onnxruntime-genai then runs the folder, and optimum no longer does"
)


def check_destinations(listing: Listing, output: Path | None, options: Options) -> None:
    """What can be refused before any model is read, or built."""
    if output is not None:
        check_apart(listing.root, listing.names, output)
        if is_model(output.name) and not output.is_dir():
            hint = f"; to write {shown(output)}, name a model file, such as "
            hint = f"{hint}{listing.models[0]!r}" if listing.models else ""
            raise FuserError(f"{shown(listing.root)}: this is a folder, so the output must be one too{hint}")
        check_folder(output)
    if options.report is not None:
        _check_report(Path(options.report), listing, output, {})


def fuse_folder(
    listing: Listing, output: Path | None, options: Options, earlier: Sequence[str] = ()
) -> FolderResult:
    """`earlier` has notes on where the folder came from."""
    check_destinations(listing, output, options)
    originals = members_of(listing, options)
    if options.genai and (pairs := pairs_of(originals)):
        check_pair(listing, pairs[0])
    with rewired(originals, options, listing.root.parent if options.is_built else None) as (members, notes):
        return _fuse_members(listing, output, options, originals, members, [*earlier, *notes])


def _fuse_members(
    listing: Listing,
    output: Path | None,
    options: Options,
    originals: list[Member],
    members: list[Member],
    notes: list[str],
) -> FolderResult:
    """`members` stand in for the `originals` of their names, and for those that they lack."""
    names = [each.name for each in members]
    options = applicable(options, members)
    notes += fast_note(options.left_out) if len(members) > 1 else ()
    decoders = decoders_among(members, options)
    if options.cache_type == "int8" and passes_caches(members, decoders):
        options = replace(options, cache_type="float16")
        notes.append(
            Caution("the caches are float16, and not int8, as a decoder continues another model's work")
        )
    work = list(options_for_each(options, members, decoders))
    try:
        configs = Configs(listing, members, decoders, options)
    except FuserError as error:
        raise OptionError(*error.args) from None
    copied, left_out = listing.companions({path for each in originals for path in each.data_files})
    copies = {name: listing.root / name for name in copied if name not in configs.names}
    if output is not None and backend_for(options.profile).caches.needs_library:
        beside = (PurePosixPath(member.name).with_name(library.FILE_NAME) for member in members)
        copies |= dict.fromkeys(map(str, beside), Path(library.path()))
    planned = {**dict.fromkeys([*names, *configs.names]), **copies}
    if options.report is not None:
        _check_report(Path(options.report), listing, output, planned)

    # All that can be refused before the work has been refused.
    if output is None:
        done, wholes = _fuse_all(
            listing.root, originals, work, None, None, lambda each: each.data_suffix, notes
        )
    else:
        read = [name for name in listing.names if name not in left_out]
        with writing(output, record.Origin.of(listing, read), planned) as (stage, ownership):
            done, wholes = _fuse_all(
                listing.root,
                originals,
                work,
                stage,
                output,
                lambda x: ownership.data_suffix(x.name, x.data_suffix),
                notes,
            )
            for name, source in copies.items():
                copy(source, stage / name)
            used = (x.fast for member, (x, _) in zip(members, done, strict=True) if member in decoders)
            if "shared_cache" in options.implied and any("--shared-cache" not in flags for flags in used):
                configs = Configs(listing, members, decoders, replace(options, shared_cache=False))
            configs.write(stage)
    left_out |= {name: "replaced" for name in listing.models if name not in names}
    notes += [
        f"{member.name} is fused without {' and '.join(flags)}, as it is no such decoder"
        for member, _, flags in work
        if flags
    ]
    reports = [
        replace(x, source=str(Path(listing.name, name))) for name, (x, _) in zip(names, done, strict=True)
    ]
    for pair in pairs_of(members)[:1] if options.fast and not options.genai else ():
        step = reports[place := names.index(pair.step)]
        if step.shared_cache and is_whisper(listing, pair):
            reports[place] = replace(step, suggestions=(_WHISPER_IN_GENAI, *step.suggestions))
    report = PrintableFolderReport(
        listing.name,
        str(output) if output else None,
        tuple(reports),
        tuple(sorted([*copies, *configs.names])) if output else (),
        (*notes, *configs.notes),
        {name: reason for name, reason in left_out.items() if name not in copies} if output else {},
    )
    if options.report is not None:
        write_report(report, options.report)
    checks = zip(names, done, strict=True)
    return FolderResult(report, {name: found for name, (_, found) in checks if found is not None}, wholes)


def _fuse_all(
    root: Path,
    originals: list[Member],
    work: list[tuple[Member, Options, list[str]]],
    stage: Path | None,
    output: Path | None,
    suffix: Callable[[Member], str],
    notes: list[str],
) -> tuple[list[tuple[Report, Verification | None]], dict[str, Verification]]:
    """The findings for each model and for each encoder-decoder. Adds to the `notes`."""
    done, check, sampled = [], None, {}
    with ExitStack() as stack:
        if work[0][1].quantizes:
            from fuser.fusing.sampling.sampled import sampled_together  # it loads onnxruntime

            models = {member.name: (member.path, own) for member, own, _ in work}
            sampled = stack.enter_context(sampled_together(models, root, stage))
        if len(work) > 1 and work[0][1].check:
            from fuser.fusing.checking import FolderCheck  # it loads onnxruntime

            scratch = Path(stack.enter_context(TemporaryDirectory(prefix="onnx-fuser-")))
            check = FolderCheck(originals, [(member, own) for member, own, _ in work], scratch)
            stage = stage or (scratch / "fused" if check.pairs else None)
        for member, own, _ in work:
            if staged := stage and stage / member.name:
                staged.parent.mkdir(parents=True, exist_ok=True)
            samples = check.samples(member.name) if check else None
            reference = check.reference(member.name) if check else None
            given = samples, reference, sampled.get(member.name)
            fuse = partial(fuse_model, member.path, staged, own, suffix(member), *given)
            done.append(_fuse(fuse, member, own, staged, str(output / member.name) if output else None))
        return done, dict(check.wholes(stage, notes)) if check and stage else {}


def _fuse(
    fuse: Callable[[], FuseResult], member: Member, options: Options, staged: Path | None, place: str | None
) -> tuple[Report, Verification | None]:
    """Keeps only the findings, so that memory is that of one model."""
    try:
        result = fuse()
    except FuserError as error:
        message = str(error).replace(str(staged), place) if place else str(error)
        if options.genai:
            message = message.replace(
                "--shared-cache cannot", "--shared-cache, which --genai implies, cannot"
            )
        if member.path.name not in message:
            message = f"{shown(member.path)}: {message}"
        if isinstance(error, CheckError):
            raise CheckError(message, error.report, error.verification) from error
        raise (OptionError if isinstance(error, OptionError) else FuserError)(message) from error
    return replace(result.report, output=place), result.verification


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
