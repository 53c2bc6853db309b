"""Models in and out: loading and checking them, and atomic writes."""

from fuser.io.read.loading import Loadable, load
from fuser.io.source import Source
from fuser.io.write.atomic import check_output, write_text
from fuser.io.write.saving import save

__all__ = ["Loadable", "Source", "check_output", "load", "save", "write_text"]
