"""Reports as JSON, whose fields the manual lists, and as the file that `--report` names."""

import json
from collections import Counter
from os import PathLike
from pathlib import Path
from typing import get_args

from fuser.errors import FuserError
from fuser.io import check_output, write_text
from fuser.registry import KINDS
from fuser.report.grouping import total
from fuser.report.page import report_html
from fuser.results.report import FORMAT_VERSION, FolderReport, Report, Status


def check_report_form(path: str | PathLike[str]) -> None:
    if Path(path).suffix.lower() not in (".json", ".html"):
        raise FuserError(f"{path}: a report's name must end in .json or .html")


def check_report_path(path: str | PathLike[str]) -> None:
    """Fail before the work is done, not after it."""
    check_report_form(path)
    check_output(Path(path))


def write_report(report: Report | FolderReport, path: str | PathLike[str]) -> None:
    check_report_path(path)
    render = report_json if Path(path).suffix.lower() == ".json" else report_html
    write_text(Path(path), render(report))


def report_json(report: Report | FolderReport) -> str:
    return dump_json(_with_counts(report))


def _with_counts(report: Report | FolderReport) -> dict[str, object]:
    layers = total(report).layers
    counts = {status: report.count(status) for status in get_args(Status)}
    found = Counter((layer.kind, layer.status) for layer in layers)
    layer_counts = {kind.name: {status: found[kind.name, status] for status in counts} for kind in KINDS}
    form = {
        "format_version": FORMAT_VERSION,
        "counts": counts,
        "layer_counts": layer_counts,
        **vars(report),
    }
    if isinstance(report, FolderReport):
        form["models"] = [_with_counts(model) for model in report.models]
    return form


def dump_json(value: object) -> str:
    """Write nested dataclasses. The text is ASCII, so it is safe in any terminal and encoding."""
    return json.dumps(value, indent=2, default=vars) + "\n"
