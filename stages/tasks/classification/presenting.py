"""The columns, charts and words of classification. Charts need matplotlib, so they are imported on use."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.presenting import Call, Mistake, PresentingPart
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.predictions import Part, Predictions, Row
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.tasks.classification.scoring import ClassificationScoring, calibration_of
from wsi_pipeline.stages.tasks.classification.working_point import flags

if TYPE_CHECKING:
    from wsi_pipeline.stages.evaluate.drawing import Chart

STRONG_LOG_ODDS = 4.0  # a probability of 0.98
NOTHING_FOUND = re.compile(
    r"(normal|benign|healthy|control|negative|neg|absent|none|non|not|no|false|wild|wildtype|wt|0)([\s_-].*)?", re.I
)


class ClassificationPresenting(PresentingPart):
    scoring: ClassificationScoring
    output_label = "Probability of the top class"
    evidence_unit = "log odds"

    def raw_columns(self, output: np.ndarray, classes: Sequence[str]) -> list[Row]:
        return [{f"p_{name}": value for name, value in zip(classes, row, strict=True)} for row in output.tolist()]

    def truth_columns(self, sample: Sample) -> Row:
        return {"label": sample.label}

    def output_columns(self, part: Part, classes: Sequence[str]) -> list[Row]:
        calibration = calibration_of(part)
        rows: list[Row] = [
            {"prediction": classes[int(self.scoring.calls(raw))]}
            | {f"p_{name}": value for name, value in zip(classes, raw.tolist(), strict=True)}
            | {f"calibrated_{name}": value for name, value in zip(classes, calibrated.round(8).tolist(), strict=True)}
            | {"prediction_set": "|".join(name for name, member in zip(classes, members, strict=True) if member)}
            for raw, calibrated, members in zip(
                part.output, calibration.probabilities(part.output), calibration.sets(part.output), strict=True
            )
        ]
        flagged = flags(part, classes).tolist() if part.extras else []
        return [row | {"flagged": int(flag)} for row, flag in zip(rows, flagged, strict=False)] or rows

    def charts(self, predictions: Predictions) -> "list[Chart]":
        from wsi_pipeline.stages.tasks.classification.charts import class_charts

        folds = predictions.scored(self.scoring)
        pairs = zip(predictions.scored_parts, folds, strict=True)
        calibrated = np.concatenate([calibration_of(part).probabilities(fold.output) for part, fold in pairs])
        return class_charts(
            folds, np.concatenate([self.scoring.calls(fold.output) for fold in folds]), calibrated, predictions.classes
        )

    def comparison_charts(self, models: Mapping[str, Sequence[Scored]], classes: Sequence[str]) -> "list[Chart]":
        from wsi_pipeline.stages.tasks.classification.charts import roc_chart

        ranked = range(len(classes))[len(classes) == 2 :]
        return [roc_chart({model: (folds, ranked) for model, folds in models.items()})]

    def evidence_names(self, classes: Sequence[str]) -> list[str]:
        return list(classes)

    def evidence(self, outputs: np.ndarray, of_average_tile: np.ndarray) -> np.ndarray:
        """The log odds of each class against the mean of the others, so that zero favours none."""
        chances, count = outputs.clip(1e-300), outputs.shape[1]
        return np.log(chances) - np.log(chances @ (1 - np.eye(count)) / (count - 1))

    def strong_evidence(self, predictions: Predictions) -> float:
        return STRONG_LOG_ODDS

    def evidence_to_show(self, output: np.ndarray, classes: Sequence[str], extras: Mapping[str, Any]) -> str:
        """Red should mean a finding, and with two classes the same one on every slide."""
        findings = [name for name in classes if not NOTHING_FOUND.fullmatch(name)] or classes
        if len(classes) == 2:
            return extras.get("positive") or findings[-1]
        return max(findings, key=lambda name: output[classes.index(name)])

    def call(self, row: Row, predictions: Predictions) -> Call:
        chances = {name: row[f"calibrated_{name}"] for name in predictions.classes}
        sure = chances[row["prediction"]]
        # With few validation patients every set holds every class, which alone would make every call doubtful.
        doubtful = row["prediction_set"] != row["prediction"] and sure < predictions.coverage
        return Call(row.get("label"), row["prediction"], sure, doubtful, chances=chances)

    def verdict(self, output: np.ndarray, classes: Sequence[str]) -> str:
        return f"{classes[(call := int(self.scoring.calls(output)))]} (p = {output[call]:.3f})"

    def mistakes(self, part: Part, classes: Sequence[str]) -> Iterator[Mistake]:
        for row in part.scored_rows:
            label, output = part.samples[row].label, part.output[row]
            if classes[call := int(self.scoring.calls(output))] != label:
                yield Mistake(
                    float(output[call]), part, row, f"{label}, called {classes[call]} with p = {output[call]:.3f}"
                )

    def is_wrong(self, row: Row) -> bool:
        return row.get("label") not in (None, row["prediction"])

    def confidence_text(self, scores: Mapping[str, Any], classes: Sequence[str]) -> str:
        error, size = scores["calibration_error"], scores["mean_set_size"]
        text = (
            f"Calibration error is {error['raw']:.3f} raw and {error['calibrated']:.3f} calibrated. "
            f"The {100 * scores['coverage_asked']:g}% prediction sets hold the truth for {scores['coverage']:.1%} "
            f"of patients, with {size:.2f} classes on average."
        )
        if size == len(classes):
            text += " Every set holds every class: there were too few validation patients"
            text += " to promise this coverage with less."
        return text

    def evidence_text(self, evidence: EvidenceSettings, corrected: bool) -> list[str]:
        aim = f"sensitivity {evidence.sensitivity}" if evidence.sensitivity else f"specificity {evidence.specificity}"
        chosen = f"The threshold for {evidence.positive} was set for {aim} on held-out predictions of other patients"
        return [f"{chosen} than those that it was applied to."] * bool(evidence.positive)

    def loss_text(self, settings: TrainSettings) -> str:
        return "class-weighted cross-entropy" if settings.balance == "loss" else "cross-entropy"
