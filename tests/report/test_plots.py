import base64
import re
from xml.etree import ElementTree

from robust_rlhf.report.plots import Panel, interval_plot, line_plot
from robust_rlhf.stats.intervals import Estimate


def parts(figure, tag):
    return ElementTree.fromstring(base64.b64decode(figure.source.partition(",")[2])).findall(f".//{{*}}{tag}")


def test_a_dot_stands_over_its_value_and_what_was_not_measured_has_none():
    figure = interval_plot(["<b>&\x00", "none"], {"": [Estimate(2.0, 1.0, 3.0), Estimate()]}, "Effect")
    places = {text.text: text.get("x") for text in parts(figure, "text")}
    (dots,) = (path for path in parts(figure, "path") if path.get("stroke-opacity"))
    assert re.findall(r"M([\d.]+),", dots.get("d")) == [places["2"]]
    assert r"<b>&\x00" in places


def test_lines_that_are_flat_empty_or_unknown_can_be_drawn():
    lines = {"flat": ([0, 1], [5.0, 5.0]), "empty": ([], []), "unknown": ([None, 1], [5.0, Estimate()])}
    assert {"5", "● flat", "● unknown"} <= {text.text for text in parts(line_plot([Panel("x", "y", lines)]), "text")}
