"""Draw the README's picture from a finished testbed.

python benchmarks/headline_plot.py out/testbed/result.json docs/results/testbed.png
"""

import sys

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from robust_rlhf.auditing.comparison import BASELINE
from robust_rlhf.io.storage import read_json
from robust_rlhf.report.plots import COLOURS
from robust_rlhf.testbed.toy import CHOSEN, TestbedResult
from robust_rlhf.testbed.trials import CEILING, NOTHING

STYLE = {"axes.spines.top": False, "axes.spines.right": False, "font.size": 9, "legend.frameon": False}
STYLE["axes.prop_cycle"] = matplotlib.rcsetup.cycler(color=COLOURS)
ARMS = {BASELINE: "trained on biased labels", CHOSEN: "repaired by run", CEILING: "trained on unbiased labels"}
MEASURES = {"gain": "True quality that the policy gains", "drift": "Its drift into the shortcut"}

result = read_json(sys.argv[1], TestbedResult)
cases = {name: case.best_of_n for name, case in result.cases.items() if name != NOTHING}
with matplotlib.rc_context(STYLE):
    figure = Figure(figsize=(8, 2.3), layout="constrained")
    for axes, (measure, title) in zip(figure.subplots(1, 2, sharey=True), MEASURES.items(), strict=True):
        for place, arm in enumerate(ARMS):
            found = [getattr(arms[arm], measure) for arms in cases.values()]
            errors = np.abs([[one.low - one.value, one.high - one.value] for one in found]).T
            axes.bar(np.arange(len(cases)) + 0.26 * (place - 1), list(map(float, found)), 0.24, yerr=errors)
        axes.axhline(0, color="black", linewidth=0.6)
        axes.set(title=title, xticks=range(len(cases)), xticklabels=list(cases))
    figure.axes[0].set_ylabel("standard deviations")
    figure.legend(figure.axes[0].containers[1::2], ARMS.values(), loc="outside lower center", ncols=3)
    figure.savefig(sys.argv[2], dpi=130)
