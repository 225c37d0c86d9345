"""The two kinds of plot that reports use."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import matplotlib.figure
import matplotlib.rcsetup
import numpy as np

from robust_rlhf.report.page import Figure
from robust_rlhf.stats.intervals import Estimate

STYLE: Any = {
    "axes.prop_cycle": matplotlib.rcsetup.cycler(color=["#d6602d", "#2166ac", "#6b7683", "#1b9e77", "#8e5aa8"]),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    # Labels hold users' names, in which a dollar sign is not mathematics.
    "text.parse_math": False,
}


@dataclass(frozen=True)
class Panel:
    """Each line is its x values and its y values, which may have intervals."""

    x_label: str
    y_label: str
    lines: Mapping[str, tuple[Sequence[float], Sequence[float | Estimate]]]


def line_plot(panels: Sequence[Panel]) -> Figure:
    with matplotlib.rc_context(STYLE):
        figure = matplotlib.figure.Figure(figsize=(min(9, 4.6 * len(panels)), 2.9), layout="constrained")
        for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
            for name, (x, y) in panel.lines.items():
                values, low, high = _bounds(y)
                (line,) = axes.plot(x, values, marker="o" if len(x) < 20 else "", markersize=3, label=_short(name))
                axes.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
            axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
            if len(panel.lines) > 1:
                axes.legend()
        return embedded(figure, "; ".join(f"{panel.y_label} against {panel.x_label}" for panel in panels))


def interval_plot(labels: Sequence[str], series: Mapping[str, Sequence[Estimate]], x_label: str) -> Figure:
    """One row a label, with a dot and a bar for each series."""
    slots = max(4, len(series) + 2)
    with matplotlib.rc_context(STYLE):
        figure = matplotlib.figure.Figure(figsize=(8, 0.9 + 0.075 * slots * len(labels)), layout="constrained")
        axes = figure.subplots()
        axes.axvline(0, color="#b9c0c9", linewidth=1)
        for number, (name, estimates) in enumerate(series.items()):
            rows = np.arange(len(labels)) + (number - (len(series) - 1) / 2) / slots
            values, low, high = _bounds(estimates)
            (dots,) = axes.plot(values, rows, "o", markersize=4, label=_short(name))
            axes.hlines(rows, low, high, color=dots.get_color())
        axes.set(xlabel=x_label, yticks=range(len(labels)), yticklabels=labels, ylim=(len(labels) - 0.4, -0.6))
        if len(series) > 1:
            figure.legend(loc="outside upper center", ncols=len(series))
        return embedded(figure, x_label)


def _short(name: str) -> str:
    """A checkpoint's whole path in a legend would leave no room for the plot."""
    return name if len(name) <= 28 else "..." + name[-25:]


def _bounds(values: Sequence[float | Estimate]) -> np.ndarray:
    rows = [(v.value, v.low, v.high) if isinstance(v, Estimate) else (v, None, None) for v in values]
    return np.array(rows, dtype=float).reshape(-1, 3).T


def embedded(figure: matplotlib.figure.Figure, description: str) -> Figure:
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    return Figure("data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode(), description)
