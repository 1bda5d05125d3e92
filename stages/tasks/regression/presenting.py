"""The columns, charts and words of regression. Charts need matplotlib, so they are imported on use."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.presenting import Call, Mistake, PresentingPart
from wsi_pipeline.stages.evaluate.predictions import Part, Predictions, Row
from wsi_pipeline.stages.tasks.regression.outcome import values_of

if TYPE_CHECKING:
    from wsi_pipeline.stages.evaluate.drawing import Chart


class RegressionPresenting(PresentingPart):
    output_label = "Value"

    def truth_columns(self, sample: Sample) -> Row:
        return {"label": sample.value}

    def output_columns(self, part: Part, classes: Sequence[str]) -> list[Row]:
        return self.raw_columns(part.output, classes)

    def raw_columns(self, output: np.ndarray, classes: Sequence[str]) -> list[Row]:
        return [{"prediction": value} for value in output.tolist()]

    def charts(self, predictions: Predictions) -> "list[Chart]":
        from wsi_pipeline.stages.tasks.regression.charts import regression_chart

        folds = predictions.scored(self.scoring)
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
        values = values_of([part.samples[row] for row in part.scored_rows])
        spread = values.std() if len(values) > 1 else np.inf
        return [mistake for mistake in self.mistakes(part, classes) if mistake.size > spread]

    def loss_text(self, settings: TrainSettings) -> str:
        return "squared error"
