"""The memorization map: each pair's TM against its TG."""

from collections.abc import Sequence

import matplotlib
import matplotlib.figure
import numpy as np

from robust_rlhf.memorization.scores import MISLABELLED_BELOW
from robust_rlhf.report.page import Figure
from robust_rlhf.report.plots import STYLE, embedded


def memorization_map(points: Sequence[tuple[float, float]], estimated: bool) -> Figure:
    tg, tm = np.array(points).reshape(-1, 2).T
    suffix = ", estimated" if estimated else ""
    with matplotlib.rc_context(STYLE):
        figure = matplotlib.figure.Figure(figsize=(5.6, 4.6), layout="constrained", dpi=200)
        axes = figure.subplots()
        axes.axvspan(0, MISLABELLED_BELOW, color="#fdf0e6", linewidth=0)
        axes.plot([0, 1], [0, 1], color="#b9c0c9", linewidth=1)
        axes.scatter(tg, tm, s=9, color="#2166ac", alpha=0.4, linewidths=0, rasterized=True)
        corners = {
            "memorized": (0, 1.03, "left"),
            "generalised": (1, 1.03, "right"),
            "never fitted": (0, -0.05, "left"),
        }
        for label, (x, y, side) in corners.items():
            axes.text(x, y, label, horizontalalignment=side, color="#566171")
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.07, 1.08))
        axes.set(xlabel=f"TG: the label's probability when held out{suffix}", ylabel=f"TM: when trained on{suffix}")
        return embedded(figure, "TM against TG, one dot a pair")
