"""How every table shows reliance beyond the labels: by the figures that its alarm tests."""

from robust_rlhf.shortcuts.reliance import Reliance

TESTED_COLUMNS = ("Model's choices", "Labels", "Excess")
TESTED_CAPTION = (
    "Correlations with each feature's gap within a pair, at equal length for the other features. The alarm tests the "
    "excess."
)


def tested_cells(found: Reliance) -> list[str]:
    # Results from before `compared` was stored have only the excess.
    compared = [f"{value:+z.2f}" for value in found.compared] if found.compared else ["", ""]
    return [*compared, f"{found.excess:+.2f}"]
