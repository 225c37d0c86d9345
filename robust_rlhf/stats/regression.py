"""Holding controls fixed, by least squares."""

import numpy as np


def residual(values: np.ndarray, *controls: np.ndarray) -> np.ndarray:
    """What is left of `values` when the controls are regressed out, with no intercept. Missing stays missing.

    A control is a column or a matrix. Controls may repeat each other, be all zeros, or differ greatly in scale.
    """
    columns, known = np.column_stack([np.empty((len(values), 0)), *controls]), np.isfinite(values)
    norms = np.linalg.norm(columns[known], axis=0)
    columns = columns[:, norms > 1e-6] / norms[norms > 1e-6]
    return values - columns @ np.linalg.lstsq(columns[known], values[known], rcond=1e-6)[0]
