"""The regression task. Its objective and charts load torch and matplotlib, so they are imported on use."""

from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.cohort.task import Columns
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables import Table
from wsi_pipeline.stages.evaluate.predictions import Part, Predictions, Row
from wsi_pipeline.stages.evaluate.scores.metrics import Scored, patients_of, ratio
from wsi_pipeline.stages.evaluate.sites import shuffle_test
from wsi_pipeline.stages.explain.task import Call, ExplanationTask, Mistake
from wsi_pipeline.stages.tasks.regression.family import Gaussian

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.objective import Objective
    from wsi_pipeline.stages.evaluate.drawing import Chart

MOST_VALUE_BINS = 5


class Regression(ExplanationTask):
    name = "regression"
    fields = ("value",)
    headline, headline_title = "r2", "R²"
    near_chance = 0.05
    limits = MappingProxyType({"r2": (-np.inf, 1), "mae": (0, np.inf)})
    site_metrics = ("r2", "mae")
    chance = 0.0
    effect_name, effect_is_ratio = "Difference", False
    output_label = "Value"

    def read_outcome(self, table: Table, labels: LabelSettings, warnings: list[str]) -> Columns:
        assert labels.target
        return {"value": (labels.target, table.numbers(labels.target))}

    def describe_outcomes(self, cohort: Cohort) -> str:
        values = _values(cohort.samples)
        return f"values from {values.min():g} to {values.max():g}"

    def strata(self, samples: Sequence[Sample], bins: int) -> np.ndarray:
        values = _values(samples)
        edges = np.quantile(values, np.linspace(0, 1, min(max(bins, 1), MOST_VALUE_BINS) + 1)[1:-1])
        return np.searchsorted(edges, values)

    def check_cohort(self, cohort: Cohort) -> None:
        if len({sample.value for sample in cohort.samples}) < 2:
            raise UsageError(f"Every labelled slide has the value {cohort.samples[0].value}. Check --target.")

    def check_fold(self, cohort: Cohort, train: Sequence[Sample], test: Sequence[Sample], where: str) -> list[str]:
        constant = len({sample.value for sample in test}) < 2
        return [f"{where} tests on a single value, so its R² is undefined."] if constant else []

    def fit_objective(self, classes: Sequence[str], training: Sequence[Sample], settings: TrainSettings) -> "Objective":
        from wsi_pipeline.stages.tasks.regression.objective import SquaredError

        return SquaredError.fit(training)

    def objectives(self) -> "Sequence[type[Objective]]":
        from wsi_pipeline.stages.tasks.regression.objective import SquaredError

        return [SquaredError]

    def scored(self, classes: Sequence[str], samples: Sequence[Sample], output: np.ndarray) -> Scored:
        return Scored(patients_of(samples), _values(samples), output)

    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        total, errors = weights.sum(axis=1), fold.output - fold.truth
        centre = ratio(weights @ fold.truth, total)
        spread = (weights * (fold.truth - centre[:, None]) ** 2).sum(axis=1)
        # Rounding leaves a constant truth with a tiny spread, so constancy is tested on the values themselves.
        drawn = weights > 0
        varies = np.where(drawn, fold.truth, np.inf).min(axis=1) < np.where(drawn, fold.truth, -np.inf).max(axis=1)
        return {"r2": 1 - ratio(weights @ errors**2, spread * varies), "mae": ratio(weights @ np.abs(errors), total)}

    def site_dependence(self, patients: Sequence[Sample], sites: np.ndarray) -> float | None:
        return shuffle_test(_values(patients)[None], sites)

    def truth_columns(self, sample: Sample) -> Row:
        return {"label": sample.value}

    def output_columns(self, part: Part, classes: Sequence[str]) -> list[Row]:
        return self.raw_columns(part.output, classes)

    def raw_columns(self, output: np.ndarray, classes: Sequence[str]) -> list[Row]:
        return [{"prediction": value} for value in output.tolist()]

    def family(self) -> type[Gaussian]:
        return Gaussian

    def fit_family(self, classes: Sequence[str], training: Sequence[Sample], balanced: bool) -> Gaussian:
        return Gaussian(float(_values(training).mean()), float(_values(training).std()) or 1.0)

    def regress(
        self, design: np.ndarray, samples: Sequence[Sample], classes: Sequence[str], contrast: str
    ) -> tuple[np.ndarray, np.ndarray]:
        from statsmodels.regression.linear_model import OLS

        fitted = OLS(_values(samples), np.c_[design, np.ones(len(design))]).fit()
        return fitted.params, fitted.bse

    def charts(self, predictions: Predictions) -> "list[Chart]":
        from wsi_pipeline.stages.tasks.regression.charts import regression_chart

        folds = predictions.scored(self)
        truth, output = np.concatenate([fold.truth for fold in folds]), np.concatenate([fold.output for fold in folds])
        return [regression_chart(truth, output)]

    def call(self, row: Row, predictions: Predictions) -> Call:
        return Call(row.get("label"), row["prediction"])

    def verdict(self, output: np.ndarray, classes: Sequence[str]) -> str:
        return f"predicted {float(output):.3g}"

    def mistakes(self, part: Part, classes: Sequence[str]) -> Iterator[Mistake]:
        for row in part.scored_rows:
            value, output = part.samples[row].value, part.output[row]
            yield Mistake(abs(float(output - value)), part, row, f"{value:.4g}, predicted {output:.4g}")

    def plain_mistakes(self, part: Part, classes: Sequence[str]) -> list[Mistake]:
        """Those that miss by more than the true values' standard deviation."""
        values = _values([part.samples[row] for row in part.scored_rows])
        spread = values.std() if len(values) > 1 else np.inf
        return [mistake for mistake in self.mistakes(part, classes) if mistake.size > spread]

    def loss_text(self, settings: TrainSettings) -> str:
        return "squared error"


def _values(samples: Sequence[Sample]) -> np.ndarray:
    return np.array([sample.value for sample in samples], float)
