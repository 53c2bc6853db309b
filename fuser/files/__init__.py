"""Models in and out: loading and checking them, their types, and atomic writes."""

from fuser.files.atomic import check_output, write_text
from fuser.files.inference import infer_types
from fuser.files.loading import Loadable, load
from fuser.files.saving import save
from fuser.files.source import Source
from fuser.files.spool import Spool
from fuser.files.tensors import stored_bytes

__all__ = [
    "Loadable",
    "Source",
    "Spool",
    "check_output",
    "infer_types",
    "load",
    "save",
    "stored_bytes",
    "write_text",
]
