"""The memorization map: each pair's TM against its TG."""

from collections.abc import Sequence

from robust_rlhf.memorization.scores import MISLABELLED_BELOW
from robust_rlhf.report.page import Figure
from robust_rlhf.report.plots import COLOURS, GREY, Axes, embedded


def memorization_map(points: Sequence[tuple[float, float]], estimated: bool) -> Figure:
    suffix = ", estimated" if estimated else ""
    labels = f"TG: the label's probability when held out{suffix}", f"TM: when trained on{suffix}"
    axes = Axes((64, 8, 460, 380), [0, 1], [-0.03, 1.04], *labels)
    axes.band([0, MISLABELLED_BELOW], [0, 0], [1, 1], COLOURS[0])
    axes.line([0, 1], [0, 1], GREY)
    for x, y in points:
        axes.dots([x], [y], COLOURS[1], opacity=0.3)
    axes.label(0, 1.03, "memorized", "start")
    axes.label(1, 1.03, "generalised", "end")
    axes.label(0, -0.05, "never fitted", "start")
    return embedded(axes.shapes, 540, 432, "TM against TG, one dot a pair")
