"""`--report`: write a report in the form that the file's suffix names."""

from os import PathLike
from pathlib import Path

from fuser.errors import FuserError
from fuser.io import check_output, write_text
from fuser.report.json_form import report_json
from fuser.report.page import report_html
from fuser.results.folder import FolderReport
from fuser.results.report import Report

_FORMS = {".json": report_json, ".html": report_html}


def check_report_form(path: str | PathLike[str]) -> None:
    if Path(path).suffix.lower() not in _FORMS:
        raise FuserError(f"{path}: a report's name must end in .json or .html")


def check_report_path(path: str | PathLike[str]) -> None:
    """Fail before the work is done, not after it."""
    check_report_form(path)
    check_output(Path(path))


def write_report(report: Report | FolderReport, path: str | PathLike[str]) -> None:
    check_report_path(path)
    write_text(Path(path), _FORMS[Path(path).suffix.lower()](report))
