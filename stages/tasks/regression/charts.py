"""Predicted against true values."""

import numpy as np

from wsi_pipeline.stages.evaluate.drawing import Chart, figure_of, new_axes


def regression_chart(truth: np.ndarray, predicted: np.ndarray) -> Chart:
    axes = new_axes("predicted_against_true", "Predicted against true", "True", "Predicted")
    axes.axline((float(truth.mean()),) * 2, slope=1, color="0.7", linestyle=":")
    axes.scatter(truth, predicted, 12, alpha=0.6)
    figure_of(axes).rows = [{"true": x, "predicted": y} for x, y in np.c_[truth, predicted].tolist()]
    return figure_of(axes)
