"""Reports as JSON. docs/reference/report.md lists the fields."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import get_args

from fuser.report import folders
from fuser.results.folder import FolderReport
from fuser.results.report import FORMAT_VERSION, Kind, Report, Status


def report_json(report: Report | FolderReport) -> str:
    return dump_json(_with_counts(report))


def _with_counts(report: Report | FolderReport) -> dict[str, object]:
    layers = report.layers if isinstance(report, Report) else folders.total(report).layers
    counts = {status: report.count(status) for status in get_args(Status)}
    found = Counter((layer.kind, layer.status) for layer in layers)
    layer_counts = {kind: {status: found[kind, status] for status in counts} for kind in get_args(Kind)}
    form = {
        "format_version": FORMAT_VERSION,
        "counts": counts,
        "layer_counts": layer_counts,
        **_plain(report),
    }
    if isinstance(report, FolderReport):
        form["models"] = [_with_counts(model) for model in report.models]
    return form


def dump_json(value: object) -> str:
    """Write nested dataclasses. The text is ASCII, so it is safe in any terminal and encoding."""
    return json.dumps(value, indent=2, default=_encode) + "\n"


def _encode(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else _plain(value)


def _plain(value: object) -> dict[str, object]:
    if isinstance(value, Mapping):
        return dict(value)
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    raise TypeError(f"a {type(value).__name__} has no JSON form")
