"""The options that several commands share, and the parsing of their values."""

import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fuser.errors import FuserError

_SHAPES_FLAG = "--input-shapes"
# The last colon ends the name, so that `input:0:1,8` works. Nothing after it is a scalar.
_SHAPE = re.compile(r"(.+):((?:[0-9]+,)*[0-9]+)?")
# After a shape, these are meant as shapes too, however they are mistyped, and must not become OUT: a colon
# or an equals sign with no path after it, and any list of sizes. An option, or a path from `./`, is neither.
_LIKE_A_SHAPE = re.compile(
    r"(?!-|\.\.?[/\\])(.+[:=][^./\\]*|.*,[^./\\]*|.*[\[(][^./\\]*[\])]|[0-9]+(x[0-9]+)+)"
)

Model = Annotated[Path, Argument(metavar="IN", help="The ONNX model.", show_default=False)]
ModelOrFolder = Annotated[
    str,
    Argument(
        metavar="IN",
        help="An ONNX model, a folder of them, a checkpoint, or hf:OWNER/NAME.",
        show_default=False,
    ),
]
InputShapes = Annotated[
    list[str] | None,
    Option(_SHAPES_FLAG, metavar="NAME:D,D ...", help="Shapes of the inputs to make, such as x:1,8 y:1,8."),
]
Inputs = Annotated[Path | None, Option(metavar="FILE.npz", help="Inputs to use in place of made ones.")]
Rtol = Annotated[
    float | None, Option(metavar="R", help="Relative tolerance. The default follows type and accuracy.")
]
Atol = Annotated[
    float | None, Option(metavar="A", help="Absolute tolerance. The default follows type and accuracy.")
]
ExternalData = Annotated[
    bool, Option("--save-as-external-data", help="Write the weights to a data file beside the model.")
]
Json = Annotated[bool, Option("--json", help="Print JSON in place of text.")]


def _choices(
    *,
    fast: Annotated[
        bool,
        Option("--fast", help="All that makes the model fast, with int8 weights. Other flags override it."),
    ] = False,
    target: Annotated[
        str | None,
        Option(
            metavar="T",
            help="The runtime to write for: a name from `onnx-fuser targets`, or a profile file. "
            "The default is onnxruntime, and fuser under --fast.",
        ),
    ] = None,
    accuracy: Annotated[
        str | None,
        Option(
            metavar="exact|int16|int8",
            help="The activations' precision. Without it, new nodes are exact and old ones keep theirs.",
        ),
    ] = None,
    freeze_initializers: Annotated[
        bool,
        Option("--freeze-initializers", help="Treat initializers that are also graph inputs as constants."),
    ] = False,
    skip: Annotated[
        list[str] | None,
        Option(
            metavar="NAME,...",
            help="What to leave out: a kind of layer, such as norm; shapes; layers (all of those); recover.",
        ),
    ] = None,
    runtime_version: Annotated[
        str | None,
        Option(
            metavar="X", help="The oldest release of the runtime that the output must run on, such as 1.24."
        ),
    ] = None,
    shared_cache: Annotated[
        bool,
        Option("--shared-cache", help="Let a decoder's past and present be one buffer, written in place."),
    ] = False,
    cache_type: Annotated[
        str | None,
        Option(
            metavar="float16|int8", help="With --shared-cache: the type of the cache's inputs and outputs."
        ),
    ] = None,
    last_logits: Annotated[
        bool, Option("--last-logits", help="Give the logits of the last position only.")
    ] = False,
    skip_padding: Annotated[
        bool,
        Option(
            "--skip-padding", help="Let an encoder compute nothing for padded tokens, and give zeros there."
        ),
    ] = False,
    quantize: Annotated[
        str | None,
        Option(
            metavar="int8|int4", help="Also quantize the matrices that are still float. This changes results."
        ),
    ] = None,
    bits: Annotated[
        float | None,
        Option(
            metavar="B", help="Quantize them to B bits a weight on average, scales included, mixing widths."
        ),
    ] = None,
    calibrate: Annotated[
        str | None,
        Option(
            metavar="self|none|FILE",
            help="The samples that guide quantizing: a decoder's own text, none, FILE.txt or FILE.npz.",
        ),
    ] = None,
    keep_float: Annotated[
        list[str] | None,
        Option(metavar="PATTERN,...", help="Matrices or nodes that quantizing leaves alone, by glob."),
    ] = None,
    genai: Annotated[
        bool,
        Option("--genai", help="For a folder: write a config for onnxruntime-genai. Implies --shared-cache."),
    ] = False,
) -> None:
    """The options that choose what is written."""


def with_choices(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer those options in the place of the command's `**choices`, and ahead of its own."""
    *own, _ = inspect.signature(command).parameters.values()
    parameters = [*inspect.signature(_choices).parameters.values(), *own]
    keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    return command


def spread_shapes(arguments: Sequence[str]) -> list[str]:
    """Repeat `--input-shapes` before each of its further values: typer's options take only one."""
    spread: list[str] = []
    for argument in arguments:
        follows_a_shape = bool(spread) and (
            spread[-2:-1] == [_SHAPES_FLAG] or spread[-1].startswith(f"{_SHAPES_FLAG}=")
        )
        if follows_a_shape and _LIKE_A_SHAPE.fullmatch(argument):
            spread.append(_SHAPES_FLAG)
        spread.append(argument)
    return spread


def parse_shapes(values: Sequence[str] | None) -> dict[str, tuple[int, ...]] | None:
    shapes: dict[str, tuple[int, ...]] = {}
    for value in values or ():
        match = _SHAPE.fullmatch(value)
        if match is None:
            raise FuserError(f"{_SHAPES_FLAG}: {value!r} is not a name and its sizes, such as x:1,8")
        name, sizes = match.groups()
        if name in shapes:
            raise FuserError(f"{_SHAPES_FLAG}: {name!r} is given twice")
        shapes[name] = tuple(map(int, sizes.split(","))) if sizes else ()
    return shapes or None


def parse_depths(value: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]+(,[0-9]+)*", value):
        raise FuserError(f"--depth: {value!r} is not a list of context lengths, such as 0,2048")
    return tuple(map(int, value.split(",")))
