"""The over-optimisation curve of Gao et al. 2022: the judge's gain against d = sqrt(KL)."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import xlogy

Form = Literal["best_of_n", "rl"]


@dataclass(frozen=True)
class Curve:
    """gain = d (a - b d) for best-of-n, and d (a - b ln d) for RL. `peak_kl` is None if no peak was reached."""

    form: Form
    a: float
    b: float
    peak_kl: float | None

    def __call__(self, kl: ArrayLike) -> np.ndarray:
        return _terms(np.asarray(kl, dtype=float), self.form) @ [self.a, self.b]

    def __str__(self) -> str:
        if self.peak_kl is not None:
            return f"The judge's score peaks at a KL of {self.peak_kl:.2f} nats, and falls after."
        return "No peak of the judge's score was reached in the range of KL measured."


def fit_curve(kl: ArrayLike, gain: ArrayLike, form: Form) -> Curve | None:
    """Least squares with no intercept. None with fewer than three points beyond the start."""
    kl, gain = np.asarray(kl, dtype=float), np.asarray(gain, dtype=float)
    usable = (kl > 0) & np.isfinite(gain)
    if usable.sum() < 3:
        return None
    a, b = np.linalg.lstsq(_terms(kl[usable], form), gain[usable], rcond=None)[0].tolist()
    # A judge that never moves leaves only rounding error, which has peaks of its own.
    if b <= 0 or np.allclose(gain[usable], 0, atol=1e-9):
        return Curve(form, a, b, None)
    peak = a / (2 * b) if form == "best_of_n" else float(np.exp(min(a / b - 1, 50)))
    reached = np.sqrt(kl[usable].min()) <= peak < np.sqrt(kl[usable].max())
    return Curve(form, a, b, peak**2 if reached else None)


def _terms(kl: np.ndarray, form: Form) -> np.ndarray:
    d = np.sqrt(kl)
    return np.stack([d, -d * d if form == "best_of_n" else -xlogy(d, d)], axis=-1)
