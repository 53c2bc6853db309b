"""Speed against KL, as an SVG that reads on light and on dark pages."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.models.hub import MissingError

LLAMA_CPP = "llama.cpp"
_LOOKS = {
    "--target fuser": ("#2f81f7", "o"),
    "--target onnxruntime": ("#2da44e", "D"),
    LLAMA_CPP: ("#d9730d", "s"),
}
_GREY = "#7d8590"
_MARK = 4
_SIDES = (
    ((0, 6), "center", "bottom"),
    ((0, -7), "center", "top"),
    ((7, 0), "left", "center"),
    ((-7, 0), "right", "center"),
)
_STYLE = {
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], _GREY),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "",  # the same figures give the same file
}


@dataclass(frozen=True)
class Point:
    family: str
    name: str
    kl: float
    rate: float


def plot(title: str, panels: Mapping[str, Sequence[Point]], path: Path) -> None:
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise MissingError("--plots needs matplotlib: pip install '.[benchmarks]'") from error
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10, 4), layout="constrained")
        for index, (heading, points) in enumerate(panels.items(), start=1):
            axes = figure.add_subplot(1, len(panels), index, title=f"{title}, {heading}")
            _draw(axes, points)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
        figure.draw_without_rendering()
        for axes, points in zip(figure.axes, panels.values(), strict=True):
            _label(axes, points)
        figure.savefig(path, transparent=True, metadata={"Date": None})


def _draw(axes: Any, points: Sequence[Point]) -> None:
    for family, (colour, marker) in _LOOKS.items():
        if not (own := sorted((x for x in points if x.family == family), key=lambda x: x.kl)):
            continue
        best = [x for index, x in enumerate(own) if all(x.rate > better.rate for better in own[:index])]
        axes.plot([x.kl for x in best], [x.rate for x in best], color=colour, linewidth=1)
        axes.scatter([x.kl for x in own], [x.rate for x in own], color=colour, marker=marker, label=family)
    axes.set(xscale="log", xlabel="KL from the float model (lower is better)", ylabel="tokens a second")
    axes.set_ylim(0, 1.12 * max(x.rate for x in points))
    axes.margins(x=0.12)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(color=_GREY, alpha=0.2)


def _label(axes: Any, points: Sequence[Point]) -> None:
    """Each name takes the side of its point on which it covers the fewest points and other names."""
    from matplotlib.transforms import Bbox

    centres = axes.transData.transform([(x.kl, x.rate) for x in points])
    taken = [Bbox([each - _MARK, each + _MARK]) for each in centres]
    for x in points:
        style = {"color": _LOOKS[x.family][0], "fontsize": 8, "textcoords": "offset points"}
        labels = [
            axes.annotate(textwrap.fill(x.name, 12), (x.kl, x.rate), xytext=at, ha=ha, va=va, **style)
            for at, ha, va in _SIDES
        ]
        labels.sort(key=lambda label: label.get_window_extent().count_overlaps(taken))
        taken.append(labels[0].get_window_extent().padded(2))
        for label in labels[1:]:
            label.remove()
