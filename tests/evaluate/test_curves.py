"""The numbers that the charts draw, against scikit-learn's."""

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.metrics import precision_recall_curve, roc_curve

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.explain.cohort_map import cohort_maps
from wsi_pipeline.stages.tasks.classification.charts import FALSE_POSITIVE_RATES, mean_roc, precision_recall_chart


@pytest.mark.parametrize("decimals", [0, 1, 6])
def test_curves_with_ties(decimals):
    rng = np.random.default_rng(decimals)
    truth = rng.integers(2, size=50)
    chances = (rng.random(50) * 0.7 + truth * 0.3).round(decimals)
    rows = Scored(output=np.c_[1 - chances, chances], truth=truth, patients=np.arange(50))
    expected = np.interp(FALSE_POSITIVE_RATES, *roc_curve(truth, chances)[:2])
    np.testing.assert_allclose(mean_roc([rows], [1])[1][1:], expected)
    precision, recall, _ = precision_recall_curve(truth, chances)
    drawn = [(row["x"], row["y"]) for row in precision_recall_chart(rows, {1: "b"}).numbers()]
    np.testing.assert_allclose(drawn[1:], np.c_[recall, precision][-2::-1])


def test_the_map_has_the_first_two_principal_components():
    vectors = np.random.default_rng(0).normal(3, np.arange(1, 13), (8, 12))
    (chart,) = cohort_maps(vectors, [Sample(str(i), (), str(i)) for i in range(8)], None)
    drawn = [(row["x"], row["y"]) for row in chart.numbers()]
    np.testing.assert_allclose(np.abs(drawn), np.abs(PCA(2).fit_transform(vectors)))
