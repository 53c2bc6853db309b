"""The commands. Each imports what it runs, so that `--help` loads neither onnx nor numpy."""

import platform
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option, Typer

import fuser
from fuser.cli import flags
from fuser.cli.console import emit, progress_bar, show, show_rows
from fuser.errors import CheckError, FuserError
from fuser.report.measurements import render_bench, render_verification
from fuser.report.phrases import counted
from fuser.report.terminal import text
from fuser.results.report import FolderReport, FolderResult, Report
from fuser.results.runs import Verification

app = Typer(
    add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
)
targets_app = Typer(rich_markup_mode=None)


def _version(distribution: str) -> str:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(not installed as a package)"


def _print_version(asked: bool) -> None:
    if asked:
        emit(f"onnx-fuser {_version('onnx-fuser')}\n")
        raise Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Fuse the low-bit weights and the layers of ONNX models into a few fast, checked nodes.

    Exit codes: 0 done, 1 a check failed and nothing was written, 2 bad usage or bad input.
    """


@app.command()
@flags.with_choices
def fuse(
    model: flags.ModelOrFolder,
    out: Annotated[
        Path | None, Argument(metavar="OUT", help="Where to write. Without it, only report.")
    ] = None,
    output: Annotated[Path | None, Option("-o", "--output", metavar="OUT", help="The same as OUT.")] = None,
    check: Annotated[bool, Option("--check", help="Run both models, and write only if they agree.")] = False,
    input_shapes: flags.InputShapes = None,
    inputs: flags.Inputs = None,
    rtol: flags.Rtol = None,
    atol: flags.Atol = None,
    strict: Annotated[bool, Option("--strict", help="Write only if no low-bit weight is left.")] = False,
    save_as_external_data: flags.ExternalData = False,
    report: Annotated[
        Path | None, Option(metavar="X.json|X.html", help="Also write the full report to this file.")
    ] = None,
    verbose: Annotated[
        bool, Option("--verbose", help="Before the summary, show every weight, layer, note and check.")
    ] = False,
    **choices: Any,
) -> None:
    """Fuse a model, or every model of a folder, and say what was left."""
    if out and output:
        raise FuserError("the output is given twice: use OUT or -o, not both")
    shapes = flags.parse_shapes(input_shapes)
    try:
        with progress_bar("Fusing", waits=model.startswith("hf:")) as progress:
            result = fuser.fuse(
                model,
                out or output,
                strict=strict,
                check=check,
                input_shapes=shapes,
                inputs=inputs,
                rtol=rtol,
                atol=atol,
                save_as_external_data=save_as_external_data,
                report=report,
                progress=progress,
                **choices,
            )
    except CheckError as error:
        checks = {"": error.verification} if error.verification else {}
        _show_run(error.report and replace(error.report, output=None), checks, verbose=verbose, failed=True)
        raise
    if isinstance(result, FolderResult):
        checks = {**result.verifications, **result.wholes}
    else:
        checks = {"": result.verification} if result.verification else {}
    _show_run(result.report, checks, verbose=verbose, failed=False)


def _show_run(
    report: Report | FolderReport | None, checks: Mapping[str, Verification], *, verbose: bool, failed: bool
) -> None:
    from fuser.report.explanation import render_explanation
    from fuser.report.summary import render_summary

    if verbose and report:
        show(render_explanation(report), "")
    for name, verification in checks.items() if verbose or not report else ():
        show(text(f"Check of {name}" if name else "Check", "bold underline"))
        show(render_verification(verification), "")
    if report:
        show(render_summary(report, checks, failed=failed, is_alone=not verbose))


@app.command()
@flags.with_choices
def explain(model: flags.ModelOrFolder, json: flags.Json = False, **choices: Any) -> None:
    """Show each low-bit weight: what it is, and fused or why not."""
    from fuser.report.explanation import render_explanation
    from fuser.report.files import report_json

    with progress_bar("Reading", waits=model.startswith("hf:")) as progress:
        report = fuser.explain(model, progress=progress, **choices)
    if json:
        emit(report_json(report))
    else:
        show(render_explanation(report))


@app.command()
def verify(
    a: Annotated[Path, Argument(metavar="A", help="The original, run with optimization off.")],
    b: Annotated[Path, Argument(metavar="B", help="The result, run as it will be deployed.")],
    input_shapes: flags.InputShapes = None,
    inputs: flags.Inputs = None,
    rtol: flags.Rtol = None,
    atol: flags.Atol = None,
) -> None:
    """Run two models, or two folders of an encoder-decoder, and compare their outputs."""
    shapes = flags.parse_shapes(input_shapes)
    verification = fuser.verify(a, b, input_shapes=shapes, inputs=inputs, rtol=rtol, atol=atol)
    show(render_verification(verification))
    if verification.inconclusive:
        raise CheckError(f"inconclusive: these runs cannot tell whether {b} matches {a}")
    if not verification.passed:
        raise CheckError(f"{b} does not match {a}")


@app.command()
def unfuse(
    model: flags.Model,
    out: Annotated[Path, Argument(metavar="OUT", help="Where to write.")],
    style: Annotated[
        str, Option(metavar="qdq|unpack", help="Low-bit tensors, or bytes that the graph unpacks.")
    ] = "qdq",
    save_as_external_data: flags.ExternalData = False,
) -> None:
    """Turn fused nodes back into standard ONNX operators."""
    result = fuser.unfuse(model, out, style=style, save_as_external_data=save_as_external_data)
    layers = f" and {counted(result.layers, 'layer part')}" if result.layers else ""
    show(text(f"Unfused {counted(result.count, 'weight')}{layers}, and wrote {out}"))


@app.command()
def bench(
    models: Annotated[list[Path], Argument(metavar="MODEL...", help="Ratios are to the first.")],
    depth: Annotated[str, Option(metavar="N,N", help="Context lengths at which to time a decoder.")] = "0",
    threads: Annotated[int | None, Option(metavar="N", help="Threads for each model.")] = None,
    rounds: Annotated[int, Option(metavar="N", help="Turns that each model takes.")] = 15,
    profile: Annotated[bool, Option("--profile", help="Also show the time by operator type.")] = False,
    input_shapes: flags.InputShapes = None,
    inputs: flags.Inputs = None,
    json: flags.Json = False,
) -> None:
    """Compare the load time, memory and speed of models, or of encoder-decoders' folders."""
    depths, shapes = flags.parse_depths(depth), flags.parse_shapes(input_shapes)
    from fuser.report.files import dump_json

    result = fuser.bench(
        *models,
        depth=depths,
        profile=profile,
        threads=threads,
        rounds=rounds,
        input_shapes=shapes,
        inputs=inputs,
    )
    if json:
        emit(dump_json(result))
    else:
        show(render_bench(result))


@targets_app.callback(invoke_without_command=True)
def targets(context: Context) -> None:
    """List the targets, or probe a runtime for a new profile."""
    if context.invoked_subcommand is None:
        from fuser.targets import SHIPPED, load_profile

        rows = [
            (x.name, x.runtime, ", ".join(x.accuracies), f"{min(x.block_sizes)} to {max(x.block_sizes)}")
            for x in map(load_profile, SHIPPED)
        ]
        show_rows(rows, ("target", "runtime", "accuracy", "blocks"))


@targets_app.command()
def probe(
    runtime: Annotated[
        str, Argument(metavar="RUNTIME", help="A target, or an onnxruntime execution provider.")
    ] = "onnxruntime",
) -> None:
    """Test what an installed runtime computes correctly, and print its profile."""
    from fuser.probing.probe import probe as probe_runtime

    with progress_bar("Probing") as progress:
        profile = probe_runtime(runtime, progress)
    emit(profile)


app.add_typer(targets_app, name="targets")


@app.command()
def tune() -> None:
    """Time the kernels on this machine, and keep the best settings."""
    from fuser.kernels.tuning import tune as tune_kernels

    with progress_bar("Tuning") as progress:
        rows = tune_kernels(progress=progress)
    show_rows(rows)


@app.command()
def info() -> None:
    """Show the versions and kernels in use, and what is missing."""
    import onnxruntime

    from fuser.kernels.info import describe

    versions = [
        ("onnx-fuser", _version("onnx-fuser")),
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        *((name, _version(name)) for name in ("numpy", "onnx", "onnx-ir")),
        # Its GPU builds have other distribution names, so ask the module.
        ("onnxruntime", onnxruntime.__version__),
        ("providers", ", ".join(onnxruntime.get_available_providers())),
    ]
    show_rows([*versions, *describe()])
