"""Predicted against true values."""

import numpy as np
from matplotlib.figure import Figure

from wsi_pipeline.stages.evaluate.drawing import figure_of, new_axes


def regression_chart(truth: np.ndarray, predicted: np.ndarray) -> Figure:
    axes = new_axes("Predicted against true", "True", "Predicted")
    axes.axline((float(truth.mean()),) * 2, slope=1, color="0.7", linestyle=":")
    axes.scatter(truth, predicted, 12, alpha=0.6)
    return figure_of(axes)
