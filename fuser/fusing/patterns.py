"""Refuses a pattern of `--keep-float` that matches nothing, before any long work."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from fuser import io
from fuser.contracts.outcomes import PassResult
from fuser.errors import FuserError
from fuser.fusing.options import Options
from fuser.graph.editing import constant_initializers
from fuser.pipeline import OPENING, apply
from matchers.weights.naming import glob, items_of, names_of


def check_patterns(models: Sequence[io.Loadable], options: Options) -> None:
    """A report also names the nodes that come from opening a layer or a function, so those count too."""
    if options.keep_float and not options.quantizes:
        raise FuserError("--keep-float has no effect without --quantize or --bits")
    unmatched, names = list(options.keep_float), set[str]()
    for is_opened, given in ((is_opened, given) for is_opened in (False, True) for given in models):
        if not unmatched:
            return
        source = io.load(given)
        if is_opened:
            with constant_initializers(source.model):
                apply(OPENING, source.model, options.job(source.path, None), PassResult())
        names |= (own := {name for item in items_of(source.model) for name in names_of(item)})
        unmatched = [pattern for pattern in unmatched if not any(map(glob(pattern).match, own))]
    for pattern in unmatched:
        raise FuserError(f"--keep-float: {pattern!r} matches no matrix and no node{_hint(pattern, names)}")


def _hint(pattern: str, names: set[str]) -> str:
    """A pattern must match a whole name, which is the usual mistake."""
    wider = f"*{pattern.strip('*')}*"
    parts = {f"*{part}*" for name in names for part in re.split(r"[/.]", name)}
    fits = any(map(glob(wider).match, names))
    close = (
        [wider] if fits else get_close_matches(wider, parts, 1, 0.75) or get_close_matches(pattern, names, 1)
    )
    return f'; did you mean "{close[0]}"?' if close else "; `explain` and Netron show the names"
