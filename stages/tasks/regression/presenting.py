"""The columns, chart and words of a measurement."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.task.presenting import Call, Mistake, PresentingPart
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.confidence.coarse import decimals_for
from wsi_pipeline.stages.evaluate.predictions import Confidence, Part, Predictions, Row
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.tasks.regression.outcome import values_of
from wsi_pipeline.stages.tasks.regression.scoring import calibrated_values

if TYPE_CHECKING:
    from wsi_pipeline.stages.evaluate.drawing import Chart


class RegressionPresenting(PresentingPart):
    output_label = "Value"
    mistake_rule = "A mistake is a prediction that misses by more than the standard deviation of its fold's values."

    def truth_columns(self, sample: Sample) -> Row:
        return {"label": sample.value}

    def raw_columns(self, output: np.ndarray, classes: Sequence[str]) -> list[Row]:
        return [{"prediction": value} for value in output.tolist()]

    def output_columns(self, part: Part, classes: Sequence[str]) -> list[Row]:
        return self.raw_columns(calibrated_values(part.output, part.confidence), classes)

    def charts(self, predictions: Predictions) -> "list[Chart]":
        from wsi_pipeline.stages.evaluate.drawing import figure_of, new_axes

        rows = Scored.pooled(predictions.scored(self.scoring))
        middle = float(rows.truth.mean())
        axes = new_axes("predicted_against_true", "Predicted against true", "True", "Predicted")
        axes.axline((middle, middle), slope=1, color="0.7", linestyle=":")
        axes.scatter(rows.truth, rows.output, 12, alpha=0.6)
        figure_of(axes).rows = [{"true": x, "predicted": y} for x, y in np.c_[rows.truth, rows.output].tolist()]
        return [figure_of(axes)]

    def cohorts_chart(self, cohorts: Mapping[str, Predictions]) -> "Chart":
        from wsi_pipeline.stages.evaluate.drawing import new_axes, with_legend

        axes = new_axes("external_predicted_against_true", "Predicted against true, by cohort", "True", "Predicted")
        dots = {}
        numbers = []
        for name, predictions in cohorts.items():
            rows = Scored.pooled(predictions.scored(self.scoring))
            dots[name] = axes.scatter(rows.truth, rows.output, 12, alpha=0.6)
            numbers += [{"cohort": name, "true": x, "predicted": y} for x, y in np.c_[rows.truth, rows.output].tolist()]
        middle = numbers[0]["true"]
        axes.axline((middle, middle), slope=1, color="0.7", linestyle=":")
        chart = with_legend(axes, dots, "best")
        chart.rows = numbers
        return chart

    def calibration_charts(self, cohorts: Mapping[str, Predictions]) -> "dict[str, Chart]":
        return {name: self.charts(predictions)[0] for name, predictions in cohorts.items()}

    def histogram_values(self, part: Part, classes: Sequence[str]) -> tuple[str, np.ndarray]:
        return self.output_label, calibrated_values(part.output, part.confidence)

    def call(self, row: Row, predictions: Predictions) -> Call:
        return Call(row.get("label"), row["prediction"])

    def verdict(self, output: np.ndarray, classes: Sequence[str], confidence: Confidence) -> str:
        return f"predicted {float(calibrated_values(output, confidence)):.3g}"

    def case_confidence(self, part: Part, row: int, predictions: Predictions, metrics: Mapping[str, Any]) -> list[str]:
        error = metrics.get("mae", {}).get("mean")
        return [] if error is None else [f"On held-out patients, the model missed by {error:.3g} on average."]

    def mistakes(self, part: Part, classes: Sequence[str]) -> Iterator[Mistake]:
        if len(part.scored_rows) < 2:
            return
        scored = part.scored(self.scoring, classes)
        spread = scored.truth.std()
        for row, value, predicted in zip(part.scored_rows, scored.truth, scored.output, strict=True):
            miss = abs(float(predicted - value))
            if miss > spread:
                yield Mistake(miss, part, row, f"{value:.4g}, predicted {predicted:.4g}")

    def describe_target(self, labels: LabelSettings, classes: Sequence[str]) -> str:
        return f"the value of {labels.target}"

    def describe_in_aggregate(self, samples: Sequence[Sample], classes: Sequence[str]) -> str:
        values = values_of(samples)
        decimals = decimals_for(values)
        return f"mean {round(values.mean(), decimals):g}, standard deviation {round(values.std(), decimals):g}"

    def describe_outputs(self, classes: Sequence[str], confidence: Confidence, evidence: EvidenceSettings) -> list[str]:
        return ["prediction is the estimated value, in the unit of the label table. mae is its typical error."]

    def loss_text(self, settings: TrainSettings) -> str:
        return "squared error"
